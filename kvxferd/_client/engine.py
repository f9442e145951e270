"""`connect`, and the calls that an engine's rank makes."""

import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, get_args

from kvxferd._client import pool_tables
from kvxferd._client.block_tables import Blocks
from kvxferd._client.cache import AttachedCache, Cache, allocate
from kvxferd._client.connection import CallBatch
from kvxferd._client.metadata.batch import checked_batch
from kvxferd._client.open_transfers import TransferState
from kvxferd._client.prefix import count_of, key_salt, packed_keys
from kvxferd._client.registered import register
from kvxferd._client.session import Session
from kvxferd._client.step import Step
from kvxferd._client.transfer import Send, Transfer
from kvxferd._client.watch import PoolChange
from kvxferd._core import checks, limits
from kvxferd._core.address import DEFAULT_SOCKET, Address
from kvxferd._core.layout.layout import Layout, stage_layers, version_of
from kvxferd._core.layout.rank import Rank
from kvxferd._core.layout.rank_descriptor import RankDescriptor, guarded_model
from kvxferd._core.prefix.hits import is_plain, key_tokens
from kvxferd._core.protocol import client as messages

_SINGLE_RANK = Rank()


def connect(
    socket: str | os.PathLike[str] = DEFAULT_SOCKET,
    *,
    model: str,
    rank: Rank | None = _SINGLE_RANK,
    name: str = "default",
    signals: str = "client",
    queue_key: int | None = None,
    counter_suffix: str | None = None,
    former_model: str | None = None,
    settings: Mapping[str, str] | None = None,
    announces: bool = False,
    wait_seconds: float = 0,
) -> "Engine":
    """Attaches one rank to the node's daemon.

    Both sides of a transfer must give the same `model`. `name` tells apart two engines of one model
    on a daemon. `signals` says who reports written layers: "client" (`Step.layer_written`),
    "external" (the engine's own code, to the queue that the daemon's config or `queue_key` names)
    or "counters" (the engine's own code, in the shared memory that ends in `counter_suffix`).
    With `rank=None` the connection holds no cache: an engine's scheduler calls `lookup` on it.

    `former_model` pairs it with engines that know the model only by that earlier name. `settings`
    are the engine's own, by its own names: a mismatch says which of them differ. `announces`
    promises that `send` is called as soon as a request arrives, so that a receiver's
    `sender_timeout` may apply.

    Raises DaemonError if no daemon answers within `wait_seconds`, and ValueError if the rank or its
    queue is taken.
    """
    if not isinstance(socket, str | os.PathLike):
        raise ValueError(f"socket must be a path, not {checks.brief(socket)}")
    if not isinstance(rank, Rank | None):
        raise ValueError(f"rank must be a kvxferd.Rank or None, not {checks.brief(rank)}")
    source: Any = signals
    if source not in (known := get_args(messages.SignalKind)):
        raise ValueError(f"signals must be one of {known}, not {checks.brief(signals)}")
    if rank is None and source != "client":
        raise ValueError("a connection without a rank has no signals")
    if queue_key is not None:
        if source != "external":
            raise ValueError('queue_key goes with signals="external"')
        queue_key = checks.integer("queue_key", queue_key, -(1 << 31), (1 << 32) - 1)
    if counter_suffix is None:
        counter_suffix = "{0}.{0}".format(rank.dp * rank.tp_size + rank.tp if rank else 0)
    elif source != "counters":
        raise ValueError('counter_suffix goes with signals="counters"')
    model, name = checks.text("model", model), checks.text("name", name)
    renamed = None
    if former_model is not None:
        model, renamed = checks.text("former_model", former_model), model
    if not isinstance(announces, bool):
        raise ValueError(f"announces must be True or False, not {checks.brief(announces)}")
    described = checks.settings({} if settings is None else settings)
    wait_seconds = checks.seconds("wait_seconds", wait_seconds) or 0.0
    hello = messages.Attach(messages.CLIENT_VERSIONS, model, name, rank, source, queue_key, renamed)
    session = Session(os.fspath(socket), hello, counter_suffix, wait_seconds)
    return Engine(session, hello, described, announces)


class Engine:
    """One rank's connection; `connect` makes one. A context manager, and thread-safe.

    Only `allocate`, `register`, `lookup`, `locate`, `close` and a transfer's waits ever wait for
    the daemon. If it dies, open transfers fail and the connection comes back by itself. A transfer
    is ordered after what its caller has queued on the current stream.
    """

    def __init__(
        self,
        session: Session,
        hello: messages.Attach,
        settings: tuple[tuple[str, str], ...],
        announces: bool,
    ) -> None:
        self._session = session
        self._transfers = session.transfers
        self._hello = hello
        self._settings = settings
        self._announces = announces
        self._salt = key_salt(hello)
        self._labels = itertools.count(1)  # of saves and loads
        self._batch = CallBatch(self._transfers.connection, session.lock)

    @property
    def address(self) -> str:
        """What a receiver passes as `source` to reach this rank's daemon."""
        return self._session.address

    @property
    def has_prefix_pool(self) -> bool:
        """Whether the daemon has a prefix pool. Without one, no prompt needs its keys computed."""
        return self._session.has_prefix_pool

    @property
    def has_direct_path(self) -> bool:
        """Whether the daemon has `direct.library`, which only a registered cache can use."""
        return self._session.direct_settings is not None

    def allocate(
        self, layout: Layout, blocks: int | Mapping[str, int], *, layers: range | None = None
    ) -> Cache:
        """Makes the rank's KV cache, zeroed, in host memory that the daemon reads and writes.

        `blocks` is one count for every group, or {group: count}. `layers` are those of this
        pipeline stage, by default an even share. Raises MemoryError if the host or the cgroup has
        too little left.
        """
        cache = allocate(self._rank_desc(layout, layers), blocks, self._transfers.control_table)
        self._session.map(cache)
        return cache.view

    def register(
        self, layout: Layout, tensors: Sequence[Mapping[str, Any]], *, layers: range | None = None
    ) -> Cache:
        """Takes the engine's own tensors as the rank's KV cache: `[{"k": ..., "v": ...}, ...]`.

        They may be on any one device, and be views at any offset and stride. Their KV passes
        through a ring of pinned memory. Raises MemoryError if the host or the cgroup lacks room.
        """
        session, rank_desc = self._session, self._rank_desc(layout, layers)
        ring = session.ring_bytes, session.ring_node
        session.map(cache := register(rank_desc, tensors, self._transfers.control_table, *ring))
        return cache.view

    def send(
        self,
        id: str,
        *,
        blocks: Blocks,
        tokens: int,
        slot: int | None = None,
        written: int = 0,
        tag: bytes | str | int | None = None,
        timeout: float | None = None,
        inputs: Mapping[str, bytes] | None = None,
    ) -> Send:
        """Offers a request's first `tokens` tokens to the engine that receives `id`.

        `slot` is the request's label in later steps, and `written` counts the tokens that are final
        in every layer already. Without a slot, all of them are. `inputs` are hashes of what else
        made the KV, such as pictures, by name. Like `tag`, each must equal the receiver's.
        """
        cache, transfers = self._cache(), self._transfers
        id, clean_tag, hashes = checks.text("id", id), checks.tag(tag), checks.inputs(inputs)
        timeout = checks.seconds("timeout", timeout)
        tokens = checks.integer("tokens", tokens, 0, limits.INT32_MAX)
        written = checks.integer("written", written, 0, tokens)
        if slot is not None:
            slot = checks.integer("slot", slot, 0, limits.INT32_MAX)
        elif written in (0, tokens):
            written = tokens
        else:
            raise ValueError(f"only {written} of {tokens} tokens are written, so it needs a slot")
        shape = cache.shape
        tables = shape.added_to_send(blocks, shape.empty_tables(), tokens)
        shape.check_covers(tables, written, tokens, id)
        state = TransferState("send", id, shape, timeout, tables, tokens, slot)
        send, after = Send(transfers, state), cache.record_progress()
        with transfers.lock:
            if transfers.open_request(state, send):
                if slot is not None and written < tokens:
                    transfers.take_slot(state, slot)
                call = id, tables[0], tokens, written, clean_tag, timeout, after
                message = messages.Send(state.handle, state.entry, *call, [], tables[1:], hashes)
                transfers.post_read(state, message)
        return send

    def receive(
        self,
        id: str,
        *,
        source: str | Sequence[str],
        blocks: Blocks,
        tokens: int,
        have: int = 0,
        tag: bytes | str | int | None = None,
        timeout: float | None = None,
        inputs: Mapping[str, bytes] | None = None,
        sender_timeout: float | None = None,
        wants_payload: bool = False,
    ) -> Transfer:
        """Fetches tokens [have, tokens) of a request from the daemon, or daemons, at `source`.

        `blocks` is the request's whole table. Its first `have` tokens are left alone. With
        `sender_timeout`, it fails if by then an engine that announces has not called `send`.
        With `wants_payload`, it succeeds only once the sender's payload has come too.
        """
        cache, transfers = self._cache(), self._transfers
        id, clean_tag, hashes = checks.text("id", id), checks.tag(tag), checks.inputs(inputs)
        sender_timeout = checks.seconds("sender_timeout", sender_timeout)
        timeout = checks.seconds("timeout", timeout)
        if not isinstance(wants_payload, bool):
            wrong = checks.brief(wants_payload)
            raise ValueError(f"wants_payload must be True or False, not {wrong}")
        sources = parse_sources(source)
        tokens = checks.integer("tokens", tokens, 0, limits.INT32_MAX)
        have = checks.integer("have", have, 0, tokens)
        table, *others = cache.shape.for_receive(blocks, have, tokens)
        state = TransferState("receive", id, cache.shape, timeout, [])
        state.wants_payload = wants_payload
        into, after = Transfer(transfers, state), cache.record_progress()
        with transfers.lock:
            if transfers.open_request(state, into):
                call = id, sources, table, tokens, have, clean_tag, timeout, after, others, hashes
                message = messages.Receive(state.handle, state.entry, *call, sender_timeout)
                message.wants_payload = wants_payload
                transfers.connection.post(message)
                if wants_payload:
                    transfers.daemon_carries_payloads(state)
        return into

    def save(
        self,
        keys: Sequence[bytes],
        *,
        blocks: Blocks,
        first_block: int = 0,
        slot: int | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Copies full blocks into the daemon's prefix pool, each under a hash of its whole prefix.

        `keys[0]` is key number `first_block` of its request. With a `slot`, each layer goes as
        the steps of that slot write it. Without one, the blocks are final already. A group that
        is left out, and a None in a window's or a state's table, is not saved.
        """
        cache, transfers = self._cache(), self._transfers
        packed, timeout = packed_keys(keys, self._salt), checks.seconds("timeout", timeout)
        shape, count = cache.shape, count_of(packed)
        first_block = pool_tables.checked_first_block(shape, count, first_block)
        tables, spans = pool_tables.tables_to_save(shape, count, blocks)
        if slot is not None:
            slot = checks.integer("slot", slot, 0, limits.INT32_MAX)
        id, tokens = f"save-{next(self._labels)}", count * key_tokens(shape.layout)
        state = TransferState("save", id, shape, timeout, tables, tokens, slot)
        state.first_block = first_block
        pairs = zip(shape.groups, spans, strict=True)
        state.ends_with_state = any(g.state and own and own[-1][1] == count for g, own in pairs)
        save, after = Transfer(transfers, state), cache.record_progress()
        with transfers.lock:
            more = () if self._is_plain_for_pool(shape.layout) else (tables[1:], spans)
            if transfers.open(state, save, empty=not any(tables)):
                if slot is not None:
                    transfers.take_slot(state, slot)
                call = packed, tables[0], first_block, slot, timeout, after
                transfers.post_read(
                    state, messages.Save(state.handle, state.entry, *call, [], *more)
                )
        return save

    def lookup(self, keys: Sequence[bytes]) -> int:
        """The most leading keys at whose end the prefix pool lets every cache group resume; 0 if
        the daemon gives no quick answer.

        They may still be evicted before a `load`.
        """
        return self.locate(keys)[0]

    def locate(self, keys: Sequence[bytes]) -> tuple[int, int]:
        """What `lookup` gives, and what it would give with this node's memory alone.

        A load of only those keeps its blocks once its first layer has come. A longer one needs
        the disk or the cluster store, and may fail in any layer.
        """
        tiers = self.lookup_tiers(keys)
        return sum(tiers.values()), tiers["host"]

    def lookup_tiers(self, keys: Sequence[bytes]) -> dict[str, int]:
        """What `lookup` gives, as the keys that "host", "disk" and "store" add to it in turn."""
        self._check_open()
        found = self._session.lookups.ask(packed_keys(keys, self._salt))
        return dict(zip(("host", "disk", "store"), found, strict=True))

    def watch(self, keys: Sequence[bytes]) -> None:
        """Has `pool_changes` tell where this node holds these blocks, now and as that changes."""
        self._check_open()
        packed, connection = packed_keys(keys, self._salt), self._transfers.connection
        self._session.watch.name(keys, packed)
        with self._transfers.lock:
            if packed and connection.up and connection.version >= 5:
                connection.post(messages.Watch(packed))

    def pool_changes(self, timeout: float = 0) -> list[PoolChange]:
        """What has become of watched blocks since the last call, in order. It waits for news up to
        `timeout` seconds."""
        return self._session.watch.changes(checks.seconds("timeout", timeout) or 0.0)

    def load(
        self,
        keys: Sequence[bytes],
        *,
        blocks: Blocks,
        first_block: int = 0,
        timeout: float | None = None,
    ) -> Transfer:
        """Fills each block with what the prefix pool holds under its key, layer by layer.

        Of a sliding window it fills only the last, and of a state only that at the last key. Call
        `wait_layer` before attention reads a layer. If the pool lacks a key, the load fails as
        `evicted` before it writes anything.
        """
        cache, transfers = self._cache(), self._transfers
        packed, timeout = packed_keys(keys, self._salt), checks.seconds("timeout", timeout)
        shape, count = cache.shape, count_of(packed)
        first_block = pool_tables.checked_first_block(shape, count, first_block)
        tables = pool_tables.tables_to_load(shape, count, first_block, blocks)
        state = TransferState("load", f"load-{next(self._labels)}", shape, timeout, tables)
        state.first_block = first_block
        load, after = Transfer(transfers, state), cache.record_progress()
        with transfers.lock:
            self._is_plain_for_pool(shape.layout)
            transfers.open_load(state, load, packed, after)
        return load

    def step(
        self,
        chunks: Iterable[tuple[int, int, int]] | None = None,
        metadata: object = None,
        *,
        slots: Sequence[int | None] | None = None,
    ) -> Step:
        """A forward pass over these (slot, tokens cached, tokens new). Use it in a `with`.

        `metadata` is an `AttentionMetadataView`, or has its attributes. Beside chunks, only its DP
        fields count. With `slots` instead, one for each sequence or None, it also gives the chunks
        and the sends' block tables. No call waits for a device.
        """
        cache = self._cache()
        dp_size, block_size = cache.shape.rank_desc.rank.dp_size, cache.shape.main_group.block_size
        batch = checked_batch(chunks, metadata, slots, dp_size, block_size)
        return Step(self._session, cache, batch)

    def batch(self) -> AbstractContextManager[None]:
        """The calls that this thread makes in the `with` block may reach the daemon together.

        That saves waking it for each. They go when the block ends or a call waits, at the latest.
        """
        return self._batch

    def finished(self) -> list[Transfer]:
        """The transfers that ended since the last call, each exactly once."""
        with self._transfers.lock:
            return self._transfers.take_finished()

    def close(self) -> None:
        """Cancels what is open and frees the rank. The cache's tensors stay usable."""
        self._session.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._session.closed:
            raise RuntimeError("the connection is closed")

    def _is_plain_for_pool(self, layout: Layout) -> bool:
        """Raises ValueError if it is not, and the daemon takes no other. Needs the lock."""
        connection = self._transfers.connection
        if not is_plain(layout) and connection.up and connection.version < 5:
            raise ValueError(
                "this daemon's prefix pool takes layouts of one group, without a window or a "
                "state, and with no dcp_size: upgrade it"
            )
        return is_plain(layout)

    def _rank_desc(self, layout: Layout, layers: range | None) -> RankDescriptor:
        hello = self._hello
        if not isinstance(layout, Layout):
            raise ValueError(f"layout must be a kvxferd.Layout, not {checks.brief(layout)}")
        if hello.rank is None:
            raise RuntimeError("a connection without a rank holds no cache")
        held = stage_layers(layout, hello.rank, layers)
        self._session.check_can_map()
        model, renamed = hello.wire_model, hello.renamed_model
        if version_of(layout) > 1:
            model, renamed = guarded_model(hello.model), hello.model
        more = renamed, self._settings, self._announces
        return RankDescriptor(model, hello.name, hello.rank, layout, held[0], len(held), *more)

    def _cache(self) -> AttachedCache:
        cache = self._session.cache
        self._check_open()
        if self._hello.rank is None:
            raise RuntimeError("a connection without a rank can only call lookup()")
        if cache is None:
            raise RuntimeError("this rank has no cache yet: call allocate() or register() first")
        return cache


def parse_sources(source: str | Sequence[str]) -> list[str]:
    """The different addresses in a `source` for `Engine.receive`, or the ValueError that it raises.

    It needs no connection, so an engine's front end or scheduler can refuse a bad request early.
    """
    texts = source if isinstance(source, (list, tuple)) else [source]
    if not 1 <= len(texts) <= limits.SOURCES_MAX:
        raise ValueError(f"source must list 1 to {limits.SOURCES_MAX} addresses, not {len(texts)}")
    try:
        if isinstance(source, str):
            return [_address(source)]
        found = [_address(t) if isinstance(t, str) else str(Address.parse(t)) for t in texts]
        return list(dict.fromkeys(found))
    except ValueError as error:
        raise ValueError(f"source: {error}") from None


@functools.lru_cache(maxsize=limits.PEERS_MAX)
def _address(text: str) -> str:
    return str(Address.parse_dialable(text))
