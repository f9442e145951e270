"""`connect`, and the calls that an engine's rank makes."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from kvxferd._client.cache import Cache
from kvxferd._client.session import Session
from kvxferd._client.step import Step
from kvxferd._client.transfer import Send, Transfer
from kvxferd._core import checks, limits, messages
from kvxferd._core.address import Address
from kvxferd._core.layout import Layout, Rank, blocks_for, stage_layers
from kvxferd._core.party import Party

_SINGLE_RANK = Rank()


def connect(
    socket: str | os.PathLike[str] = "/run/kvxferd/kvxferd.sock",
    *,
    model: str,
    rank: Rank = _SINGLE_RANK,
    name: str = "default",
    signals: str = "client",
    queue_key: int | None = None,
    counter_suffix: str | None = None,
) -> "Engine":
    """Attaches one rank to the node's daemon.

    Both sides of a transfer must give the same `model`. `name` tells apart two engines of one model
    on a daemon. `signals` says who reports written layers: "client" (`Step.layer_written`),
    "external" (the engine's own code, to the queue that the daemon's config or `queue_key` names)
    or "counters" (the engine's own code, in the shared memory that ends in `counter_suffix`).

    Raises DaemonError if no daemon answers, and ValueError if the rank or its queue is taken.
    """
    if not isinstance(socket, str | os.PathLike):
        raise ValueError(f"socket must be a path, not {checks.brief(socket)}")
    if not isinstance(rank, Rank):
        raise ValueError(f"rank must be a kvxferd.Rank, not {checks.brief(rank)}")
    source: Any = signals
    if source not in (known := get_args(messages.SignalSource)):
        raise ValueError(f"signals must be one of {known}, not {checks.brief(signals)}")
    if queue_key is not None:
        if source != "external":
            raise ValueError('queue_key goes with signals="external"')
        queue_key = checks.integer("queue_key", queue_key, -(1 << 31), (1 << 32) - 1)
    if counter_suffix is None:
        counter_suffix = "{0}.{0}".format(rank.dp * rank.tp_size + rank.tp)
    elif source != "counters":
        raise ValueError('counter_suffix goes with signals="counters"')
    model, name = checks.text("model", model), checks.text("name", name)
    hello = messages.Attach(messages.CLIENT_VERSIONS, model, name, rank, source, queue_key)
    return Engine(Session(os.fspath(socket), hello, counter_suffix), hello)


class Engine:
    """One rank's connection; `connect` makes one. A context manager, and thread-safe.

    Only `allocate`, `close` and a transfer's waits ever wait for the daemon. If it dies, open
    transfers fail and the connection comes back by itself.
    """

    def __init__(self, session: Session, hello: messages.Attach) -> None:
        self._session = session
        self._ledger = session.ledger
        self._hello = hello

    @property
    def address(self) -> str:
        """What a receiver passes as `source` to reach this rank's daemon."""
        return self._session.address

    def allocate(self, layout: Layout, blocks: int, *, layers: range | None = None) -> Cache:
        """Makes the rank's KV pool, zeroed, in host memory that the daemon reads and writes.

        `layers` are those of this pipeline stage, by default an even share. Raises MemoryError if
        the host or the cgroup has too little left.
        """
        if not isinstance(layout, Layout):
            raise ValueError(f"layout must be a kvxferd.Layout, not {checks.brief(layout)}")
        blocks = checks.integer("blocks", blocks, 1, limits.POOL_BLOCKS_MAX)
        hello = self._hello
        held = stage_layers(layout, hello.rank, layers)
        self._session.check_can_map()
        cache = Cache(
            Party(hello.model, hello.name, hello.rank, layout, held[0], len(held)), blocks
        )
        self._session.map(cache)
        return cache

    def send(
        self,
        id: str,
        *,
        blocks: Sequence[int],
        tokens: int,
        slot: int | None = None,
        written: int = 0,
        tag: bytes | str | int | None = None,
        timeout: float | None = None,
    ) -> Send:
        """Offers a request's first `tokens` tokens to the engine that receives `id`.

        `slot` is the request's label in later steps, and `written` counts the tokens that are final
        in every layer already. Without a slot, all of them are.
        """
        cache = self._cache()
        id, clean_tag = checks.text("id", id), checks.tag(tag)
        timeout = checks.seconds("timeout", timeout)
        table = checks.block_table(blocks, cache.blocks)
        tokens = checks.integer("tokens", tokens, 0, limits.INT32_MAX)
        written = checks.integer("written", written, 0, tokens)
        if slot is not None:
            slot = checks.integer("slot", slot, 0, limits.INT32_MAX)
        elif written in (0, tokens):
            written = tokens
        else:
            raise ValueError(f"only {written} of {tokens} tokens are written, so it needs a slot")
        ledger = self._ledger
        send = Send(ledger, id, cache, timeout, tokens=tokens, table_blocks=len(table), slot=slot)
        send._check_covers(written)
        with ledger.lock:
            ledger.check_id(id)
            if slot is not None:
                ledger.check_slot(slot)
            if ledger.open(send):
                if slot is not None and written < tokens:
                    ledger.slots[slot] = send
                ledger.connection.post(
                    messages.Send(
                        send._handle, send._cell, id, table, tokens, written, clean_tag, timeout
                    )
                )
        return send

    def receive(
        self,
        id: str,
        *,
        source: str | Sequence[str],
        blocks: Sequence[int],
        tokens: int,
        have: int = 0,
        tag: bytes | str | int | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Fetches tokens [have, tokens) of a request from the daemon, or daemons, at `source`.

        `blocks` is the request's whole table. Its first `have` tokens are left alone.
        """
        cache = self._cache()
        id, clean_tag = checks.text("id", id), checks.tag(tag)
        timeout = checks.seconds("timeout", timeout)
        sources = _checked_sources(source)
        tokens = checks.integer("tokens", tokens, 0, limits.INT32_MAX)
        have = checks.integer("have", have, 0, tokens)
        table = _checked_destination(checks.block_table(blocks, cache.blocks), cache, have, tokens)
        ledger = self._ledger
        into = Transfer(ledger, id, cache.layers, timeout)
        with ledger.lock:
            ledger.check_id(id)
            if ledger.open(into):
                ledger.connection.post(
                    messages.Receive(
                        into._handle,
                        into._cell,
                        id,
                        sources,
                        table,
                        tokens,
                        have,
                        clean_tag,
                        timeout,
                    )
                )
        return into

    def step(self, chunks: Iterable[tuple[int, int, int]], metadata: None = None) -> Step:
        """A forward pass over these (slot, tokens cached, tokens new). Use it in a `with`."""
        if metadata is not None:
            raise ValueError("metadata must be None: transfers are sized from the chunks")
        return Step(self._ledger, self._session.signals, self._cache().layers, chunks)

    def finished(self) -> list[Transfer]:
        """The transfers that ended since the last call, each exactly once."""
        with self._ledger.lock:
            return self._ledger.take_finished()

    def close(self) -> None:
        """Cancels what is open and frees the rank. The cache's tensors stay usable."""
        self._session.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _cache(self) -> Cache:
        cache = self._session.cache
        if self._session.closed:
            raise RuntimeError("the connection is closed")
        if cache is None:
            raise RuntimeError("this rank has no cache yet: call allocate() first")
        return cache


def _checked_sources(source: Any) -> list[str]:
    texts = source if isinstance(source, list | tuple) else [source]
    if not 1 <= len(texts) <= limits.SOURCES_MAX:
        raise ValueError(f"source must list 1 to {limits.SOURCES_MAX} addresses, not {len(texts)}")
    try:
        return list(dict.fromkeys(str(Address.parse_dialable(text)) for text in texts))
    except ValueError as error:
        raise ValueError(f"source: {error}") from None


def _checked_destination(table: list[int], cache: Cache, have: int, tokens: int) -> list[int]:
    needed = blocks_for(cache.layout, tokens)
    if len(table) < needed:
        raise ValueError(
            f"the block table is too short: {tokens} tokens need {needed} blocks, "
            f"and it has {len(table)}"
        )
    first = have // cache.layout.block_size if have < tokens else needed
    written = set(table[first:needed])
    if len(written) < needed - first or not written.isdisjoint(table[:first]):
        raise ValueError("a block that is to be written stands twice in the block table")
    return table[:needed]
