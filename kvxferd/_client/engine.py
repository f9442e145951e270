"""`connect`, and the calls that an engine's rank makes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

from kvxferd._client import tables
from kvxferd._client.cache import Cache
from kvxferd._client.device_threads import DeviceThreads
from kvxferd._client.metadata.batch import checked_batch
from kvxferd._client.prefix import Load, Save, checked_blocks, key_salt, packed_keys
from kvxferd._client.readers import Send
from kvxferd._client.registered import Registered
from kvxferd._client.session import Session
from kvxferd._client.step import Step
from kvxferd._client.transfer import Transfer
from kvxferd._core import checks, limits
from kvxferd._core.address import DEFAULT_SOCKET, Address
from kvxferd._core.layout.layout import Layout, main_group, stage_layers
from kvxferd._core.layout.rank import Rank
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol import client as messages

_SINGLE_RANK = Rank()
_VERSIONS = tuple(version for version in messages.CLIENT_VERSIONS if version >= 3)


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
    if source not in (known := get_args(messages.SignalSource)):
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
    hello = messages.Attach(_VERSIONS, model, name, rank, source, queue_key, renamed)
    session = Session(os.fspath(socket), hello, counter_suffix, wait_seconds)
    return Engine(session, hello, described, announces)


class Engine:
    """One rank's connection; `connect` makes one. A context manager, and thread-safe.

    Only `allocate`, `register`, `lookup`, `close` and a transfer's waits ever wait for the daemon.
    If it dies, open transfers fail and the connection comes back by itself. A transfer is ordered
    after what its caller has queued on the current stream.
    """

    def __init__(
        self,
        session: Session,
        hello: messages.Attach,
        settings: tuple[tuple[str, str], ...] = (),
        announces: bool = False,
    ) -> None:
        self._session = session
        self._open_transfers = session.open_transfers
        self._hello = hello
        self._settings = settings
        self._announces = announces
        self._salt = key_salt(hello)

    @property
    def address(self) -> str:
        """What a receiver passes as `source` to reach this rank's daemon."""
        return self._session.address

    def allocate(
        self, layout: Layout, blocks: int | Mapping[str, int], *, layers: range | None = None
    ) -> Cache:
        """Makes the rank's KV pool, zeroed, in host memory that the daemon reads and writes.

        `blocks` is one count for every group, or {group: count}. `layers` are those of this
        pipeline stage, by default an even share. Raises MemoryError if the host or the cgroup has
        too little left.
        """
        cache = Cache(self._rank_desc(layout, layers), blocks)
        self._session.map(cache)
        return cache

    def register(
        self, layout: Layout, tensors: Sequence[Mapping[str, Any]], *, layers: range | None = None
    ) -> Cache:
        """Takes the engine's own tensors as the rank's KV pool: `[{"k": ..., "v": ...}, ...]`.

        They may be on any one device, and be views at any offset and stride. Their KV passes
        through a ring of pinned memory. Raises MemoryError if the host or the cgroup lacks room.
        """
        ring = self._session.ring_bytes, self._session.ring_node
        cache = Registered(self._rank_desc(layout, layers), tensors, *ring)
        self._session.map(cache)
        return cache

    def send(
        self,
        id: str,
        *,
        blocks: tables.Blocks,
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
        cache, device_threads = self._held()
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
        open_transfers = self._open_transfers
        send = Send(open_transfers, id, cache, timeout, blocks, slot, tokens)
        send._check_covers(written)
        after = device_threads.mark()
        with open_transfers.lock:
            open_transfers.check_id(id)
            if slot is not None:
                open_transfers.check_slot(slot)
            if open_transfers.open_request(send):
                if slot is not None and written < tokens:
                    send._take_slot(slot)
                table, *others = send._tables
                call = (
                    id,
                    table,
                    tokens,
                    written,
                    clean_tag,
                    timeout,
                    after,
                    send._begin(),
                    others,
                    hashes,
                )
                open_transfers.connection.post(
                    messages.Send(send._handle, send._control_entry, *call)
                )
                send._fail_with_loads()
        return send

    def receive(
        self,
        id: str,
        *,
        source: str | Sequence[str],
        blocks: tables.Blocks,
        tokens: int,
        have: int = 0,
        tag: bytes | str | int | None = None,
        timeout: float | None = None,
        inputs: Mapping[str, bytes] | None = None,
        sender_timeout: float | None = None,
    ) -> Transfer:
        """Fetches tokens [have, tokens) of a request from the daemon, or daemons, at `source`.

        `blocks` is the request's whole table. Its first `have` tokens are left alone. With
        `sender_timeout`, it fails if by then an engine that announces has not called `send`.
        """
        cache, device_threads = self._held()
        id, clean_tag, hashes = checks.text("id", id), checks.tag(tag), checks.inputs(inputs)
        sender_timeout = checks.seconds("sender_timeout", sender_timeout)
        timeout = checks.seconds("timeout", timeout)
        sources = _checked_sources(source)
        tokens = checks.integer("tokens", tokens, 0, limits.INT32_MAX)
        have = checks.integer("have", have, 0, tokens)
        table, *others = tables.for_receive(blocks, cache, have, tokens)
        open_transfers = self._open_transfers
        into = Transfer(open_transfers, id, cache.layers, timeout)
        after = device_threads.mark()
        with open_transfers.lock:
            open_transfers.check_id(id)
            if open_transfers.open_request(into):
                call = (id, sources, table, tokens, have, clean_tag, timeout, after, others)
                message = messages.Receive(
                    into._handle, into._control_entry, *call, hashes, sender_timeout
                )
                open_transfers.connection.post(message)
        return into

    def save(
        self,
        keys: Sequence[bytes],
        *,
        blocks: Sequence[int],
        first_block: int = 0,
        slot: int | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Copies full blocks into the daemon's prefix pool, each under a hash of its whole prefix.

        `blocks[0]` is block number `first_block` of its request. With a `slot`, each layer goes as
        the steps of that slot write it. Without one, the blocks are final already.
        """
        cache, device_threads = self._held()
        packed, timeout = packed_keys(keys, self._salt), checks.seconds("timeout", timeout)
        table, first_block = checked_blocks(packed, blocks, first_block, cache)
        if slot is not None:
            slot = checks.integer("slot", slot, 0, limits.INT32_MAX)
        open_transfers, after = self._open_transfers, device_threads.mark()
        with open_transfers.lock:
            save = Save(open_transfers, cache, timeout, table, first_block, slot)
            if open_transfers.open(save, empty=not table):
                if slot is not None:
                    open_transfers.saves.setdefault(slot, []).append(save)
                    if slot in open_transfers.slots:
                        open_transfers.slots[slot]._saves.append(save)
                call = (packed, table, first_block, slot, timeout, after, save._begin())
                open_transfers.connection.post(
                    messages.Save(save._handle, save._control_entry, *call)
                )
                save._fail_with_loads()
        return save

    def lookup(self, keys: Sequence[bytes]) -> int:
        """How many leading keys the prefix pool holds whole; 0 if the daemon gives no quick answer.

        They may still be evicted before a `load`.
        """
        return self._lookup(keys)[0]

    def _lookup(self, keys: Sequence[bytes]) -> tuple[int, int]:
        """The hits, and how many leading ones are on this node. A load of more than those may fail
        in any layer."""
        self._check_open()
        return self._session.lookups.ask(packed_keys(keys, self._salt))

    def load(
        self,
        keys: Sequence[bytes],
        *,
        blocks: Sequence[int],
        first_block: int = 0,
        timeout: float | None = None,
    ) -> Transfer:
        """Fills each block with what the prefix pool holds under its key, layer by layer.

        Call `wait_layer` before attention reads a layer. If the pool lacks a key, the load fails as
        `evicted` before it writes anything.
        """
        cache, device_threads = self._held()
        packed, timeout = packed_keys(keys, self._salt), checks.seconds("timeout", timeout)
        table, first_block = checked_blocks(packed, blocks, first_block, cache)
        open_transfers, after = self._open_transfers, device_threads.mark()
        with open_transfers.lock:
            for other in open_transfers.pending_loads.loads_of(table):
                if not open_transfers.poll(other):
                    raise ValueError(f"some of these blocks are still being filled, by {other.id}")
            load = Load(open_transfers, cache, timeout, table)
            open_transfers.pending_loads.add(load, table)
            readers = open_transfers.pending_loads.readers_of(table)
            if open_transfers.open(load, empty=not table):
                for reader in readers:
                    open_transfers.control_table.expect_load(reader._control_entry)
                call = (packed, table, timeout, after, [reader._handle for reader in readers])
                open_transfers.connection.post(
                    messages.Load(load._handle, load._control_entry, *call, first_block)
                )
            for reader in readers:
                reader._follow([load])
                reader._fail_with_loads()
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
        cache, device_threads = self._held()
        dp_size, block_size = cache._rank_desc.rank.dp_size, main_group(cache.layout).block_size
        batch = checked_batch(chunks, metadata, slots, dp_size, block_size)
        session = self._session
        return Step(
            self._open_transfers,
            session.signals,
            device_threads,
            session.handover,
            cache.layers,
            batch,
        )

    def finished(self) -> list[Transfer]:
        """The transfers that ended since the last call, each exactly once."""
        with self._open_transfers.lock:
            return self._open_transfers.take_finished()

    def close(self) -> None:
        """Cancels what is open and frees the rank. The cache's tensors stay usable."""
        self._session.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _has_prefix_pool(self) -> bool:
        return self._session.has_prefix_pool

    def _check_open(self) -> None:
        if self._session.closed:
            raise RuntimeError("the connection is closed")

    def _rank_desc(self, layout: Layout, layers: range | None) -> RankDescriptor:
        hello = self._hello
        if not isinstance(layout, Layout):
            raise ValueError(f"layout must be a kvxferd.Layout, not {checks.brief(layout)}")
        if hello.rank is None:
            raise RuntimeError("a connection without a rank holds no cache")
        held = stage_layers(layout, hello.rank, layers)
        self._session.check_can_map()
        more = hello.renamed_model, self._settings, self._announces
        return RankDescriptor(
            hello.wire_model, hello.name, hello.rank, layout, held[0], len(held), *more
        )

    def _held(self) -> tuple[Cache, DeviceThreads]:
        cache, device_threads = self._session.cache, self._session.device_threads
        self._check_open()
        if self._hello.rank is None:
            raise RuntimeError("a connection without a rank can only call lookup()")
        if cache is None or device_threads is None:
            raise RuntimeError("this rank has no cache yet: call allocate() or register() first")
        return cache, device_threads


def _checked_sources(source: Any) -> list[str]:
    texts = source if isinstance(source, list | tuple) else [source]
    if not 1 <= len(texts) <= limits.SOURCES_MAX:
        raise ValueError(f"source must list 1 to {limits.SOURCES_MAX} addresses, not {len(texts)}")
    try:
        return list(dict.fromkeys(str(Address.parse_dialable(text)) for text in texts))
    except ValueError as error:
        raise ValueError(f"source: {error}") from None
