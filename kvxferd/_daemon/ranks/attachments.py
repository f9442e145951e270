"""The ranks on this node, one connection to the Unix socket each."""

import contextlib
import os
import secrets
import socket
from collections.abc import Hashable, Iterator

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.pool_map import arrange, segment_sites
from kvxferd._core.layout.rank import Rank
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.framing import (
    Message,
    Ping,
    Pong,
    ProtocolError,
    Refused,
    agree,
    pack_rank_desc,
    unexpected,
    unpack_rank_desc,
)
from kvxferd._core.protocol.operator import Command
from kvxferd._daemon.node import Node
from kvxferd._daemon.observe.operators import Operators
from kvxferd._daemon.prefix.pool import PrefixPool
from kvxferd._daemon.ranks import signal_sources
from kvxferd._daemon.ranks.attached_rank import CALLS_PER_TURN, AttachedRank, populate
from kvxferd._daemon.ranks.calls import Calls
from kvxferd._daemon.ranks.device_copiers import DeviceCopiers
from kvxferd._daemon.ranks.endings import end_in_turns
from kvxferd._daemon.ranks.queue_keys import queue_key, shown
from kvxferd._daemon.ranks.rank_table import RankTable
from kvxferd._daemon.runtime import logs, sockets
from kvxferd._daemon.runtime.affinity import ring_node
from kvxferd._daemon.runtime.channel import Channel
from kvxferd._daemon.runtime.tasks import watched
from kvxferd._daemon.transfers.receives import Receives
from kvxferd._daemon.transfers.sends import Sends
from kvxferd._memory import reopen_read_only, sealed_memfd
from kvxferd._wire import explain


class Attachments:
    def __init__(
        self, node: Node, sends: Sends, receives: Receives, pool: PrefixPool, address: str
    ) -> None:
        self.node = node
        self.sends = sends
        self.receives = receives
        self.address = address
        self.pool = pool
        self.rank_table = RankTable(node, DeviceCopiers(node, sends, receives, pool))
        self.operators = Operators(node, pool, self.rank_table.attached_ranks)
        self.all: set[Attachment] = set()
        self.strangers: dict[Attachment, None] = {}  # those that have not attached, oldest first
        self._claims: dict[Hashable, Attachment] = {}

    def adopt(self, sock: socket.socket) -> None:
        if len(self.strangers) >= limits.GREETINGS_MAX:
            detail = f"a daemon keeps {limits.GREETINGS_MAX} connections that have not attached"
            next(iter(self.strangers)).drop(Failure(Reason.OVERLOADED, detail))
        self.all.add(attachment := Attachment(self, sock))
        self.strangers[attachment] = None

    @contextlib.contextmanager
    def claim(self, thing: Hashable, claimant: "Attachment", problem: str) -> Iterator[None]:
        """Holds a rank, a queue or a counter for one attachment."""
        if thing in self._claims:
            self._claims[thing].catch_up()  # the holder may have died a moment ago
        if thing in self._claims:
            raise ValueError(problem.replace("{holder}", self._claims[thing].title))
        self._claims[thing] = claimant
        try:
            yield
        finally:
            del self._claims[thing]


class Attachment:
    def __init__(self, house: Attachments, sock: socket.socket) -> None:
        self.title = "a rank that has not attached"
        self.source: signal_sources.SignalSource | None = None
        self.steps = _native.Steps(house.node.data_plane)
        self.hello: messages.Attach | None = None
        self.calls: Calls | None = None  # once it has a cache
        self._house = house
        self._node = house.node
        self._held = contextlib.ExitStack()
        self._leaving: Failure | None = None  # while its transfers are being ended
        self._closed = False
        self._channel = Channel(sock, messages.FROM_CLIENT, self._greet, self.drop)

    def catch_up(self) -> None:
        """If the rank is gone, all that it held is free on return."""
        self._channel.catch_up()
        if self._leaving is not None:
            self.close(self._leaving)

    def close(self, failure: Failure) -> None:
        """Fences before it closes the socket: the client takes the close as that promise."""
        if self._closed:
            return
        self._closed = True
        if calls := self.calls:
            self.calls = None
            self._house.rank_table.dismiss(calls, failure)
        # `calls` still has the pool mapped, so closing its descriptors frees no page here.
        self._held.close()
        self._channel.close()
        self._house.all.discard(self)
        self._house.strangers.pop(self, None)
        if self.hello is not None:
            logs.info("rank detached", rank=self.title)

    def drop(self, failure: Failure) -> None:
        if failure.reason is not Reason.PEER_LOST:
            logs.warning("dropping a client", rank=self.title, detail=failure.detail)
            self._channel.send(Refused(failure.detail))
        gone = Failure(Reason.ENGINE_LOST, f"{self.title} is gone")
        if self.calls is None or len(self.calls.attached.transfers) <= CALLS_PER_TURN:
            self.close(gone)
            return
        with contextlib.suppress(OSError):
            self._channel.wire.flush()
        self._held.enter_context(self._channel.set_aside())
        self._leaving = gone
        end_in_turns(self.calls, gone, lambda: self.close(gone))

    def _greet(self, hello: Message) -> None:
        if isinstance(hello, messages.Attach):
            self._attach(hello)
        elif isinstance(hello, Command):
            self.title = "an operator's command"
            self._house.operators.serve(hello, self._channel)
        else:
            raise unexpected(hello)

    def _attach(self, hello: messages.Attach) -> None:
        if len(self._house.all) - len(self._house.strangers) >= limits.ENGINE_CONNECTIONS_MAX:
            raise ProtocolError(f"a daemon serves {limits.ENGINE_CONNECTIONS_MAX} ranks")
        self._channel.version = self._version = version = agree(
            messages.CLIENT_VERSIONS, hello.versions
        )
        rank = hello.rank
        who = "the scheduler" if rank is None else f"rank tp={rank.tp} pp={rank.pp} dp={rank.dp}"
        self.title = f"{who} of {hello.model!r} ({hello.name!r})"
        # Random, so that a barrier left in a keyed queue never passes for a later attachment's.
        attachment = 1 + secrets.randbits(46)
        try:
            self._control_table_fd = self._take_fd()
            if rank is not None:
                self._claim(
                    (hello.model, hello.name, rank.tp, rank.pp, rank.dp),
                    "{holder} is taken; give a second engine of this model another name",
                )
                self._control_table = _native.ControlTable(self._control_table_fd)
                self.source = self._listen(hello, rank, attachment)
        except (ValueError, OSError, MemoryError) as error:
            logs.warning("refused a rank", rank=self.title, detail=_cause(error))
            self._channel.send(Refused(_cause(error), isinstance(error, ValueError)))
            self.close(Failure(Reason.ENGINE_LOST, "refused"))
            return
        self.hello, key = hello, self.source.key if self.source else None
        del self._house.strangers[self]
        config = self._node.config
        self._channel.on_message = self._serve
        self._channel.send(
            messages.Attached(
                version,
                attachment,
                self._house.address,
                key,
                config.stall_timeout_seconds,
                config.staging.ring_bytes,
                self._house.pool.index.size,
                None if rank is None else ring_node(config, rank),
            )
        )
        queue = {} if key is None else {"queue_key": shown(key)}
        logs.info("rank attached", rank=self.title, signals=hello.signals, **queue)

    def _listen(
        self, hello: messages.Attach, rank: Rank, attachment: int
    ) -> signal_sources.SignalSource:
        source: signal_sources.SignalSource
        if hello.signals == "client":
            uid = sockets.peer_uid(self._channel.wire.socket)
            source = signal_sources.OwnQueue(
                self.steps, self._control_table, uid, self._node.own_queues
            )
        elif hello.signals == "external":
            key = queue_key(self._node.config.queue, rank, hello.queue_key)
            self._claim(
                key,
                f"queue key {shown(key)} collides with that of {{holder}}; "
                f"give one of them another with queue_key or queue.keys",
            )
            source = signal_sources.KeyedQueue(self.steps, self._control_table, key, attachment)
        else:
            step_fd, layer_fd = self._take_fd(), self._take_fd()
            status = os.fstat(step_fd)
            self._claim(
                (status.st_dev, status.st_ino),
                "these counters collide with those of {holder}; give another counter_suffix",
            )
            source = signal_sources.Counters(self.steps, step_fd, layer_fd)
        self._held.callback(source.close)
        self._house.rank_table.signal_sources.add(source)
        self._held.callback(self._house.rank_table.signal_sources.remove, source)
        if hello.signals == "client":  # or another rank could name this queue, and read it
            self._claim(source.key, "that queue key is the private one of {holder}")
        return source

    def _serve(self, message: Message) -> None:
        assert self.hello is not None
        if isinstance(message, Ping):
            self._channel.send(Pong())
        elif isinstance(message, messages.Lookup):
            model, name = self.hello.model, self.hello.name
            layouts = self._house.rank_table.layouts
            layout = (
                self.calls.attached.rank_desc.layout if self.calls else layouts.get((model, name))
            )
            self._house.pool.lookup(model, layout, message, self._channel.send)
        elif self.calls is not None:
            self.calls.serve(message)
        elif isinstance(message, messages.Map):
            self._map(self.hello, message)
        else:
            raise unexpected(message)

    def _map(self, hello: messages.Attach, call: messages.Map) -> None:
        rank_desc, house = call.rank_desc, self._house
        if (rank_desc.model, rank_desc.name, rank_desc.rank) != (
            hello.model,
            hello.name,
            hello.rank,
        ):
            raise ProtocolError("the pool is that of another rank")
        # Its peers would end the link, which other ranks share.
        unpack_rank_desc(bytes(pack_rank_desc(rank_desc)))
        with contextlib.ExitStack() as fds:
            fds.callback(os.close, memory_fd := self._channel.wire.take_fd())
            try:
                if self._version == 1:  # it has no device progress, so it is always idle
                    device_progress_fd = sealed_memfd(
                        "kvxferd-pulse", _native.DEVICE_PROGRESS_BYTES
                    )
                else:
                    device_progress_fd = self._channel.wire.take_fd()
                fds.callback(os.close, device_progress_fd)
                attached = self._settle(call, memory_fd, _native.DeviceProgress(device_progress_fd))
            except (OSError, RuntimeError, MemoryError) as error:
                logs.warning("cannot map a rank's pool", rank=self.title, detail=_cause(error))
                refusal = f"the daemon cannot map the pool: {_cause(error)}"
                self._channel.send(Refused(refusal))
                return
        assert self.source is not None
        self.calls = Calls(
            attached, self.steps, self.source, house.sends, house.receives, house.pool
        )
        shared_staging_fd = house.rank_table.admit(self.calls)
        house.sends.table.attach(rank_desc)
        house.operators.introduce(attached)
        if shared_staging_fd is None or self._version < 3:
            self._confirm_map(None)
        else:
            house.rank_table.dp_groups.lend(attached, self._confirm_map)

    def _confirm_map(self, shared_staging_fd: int | None) -> None:
        if shared_staging_fd is not None:
            try:
                size = self._node.config.staging.shared_bytes
                self._channel.send(messages.Mapped(size), [shared_staging_fd])
            except OSError as error:
                logs.warning("a rank goes without staging.shared_bytes", detail=explain(error))
            else:
                return
        self._channel.send(messages.Mapped())

    def _settle(
        self, call: messages.Map, memory_fd: int, device_progress: _native.DeviceProgress
    ) -> AttachedRank:
        rank_desc, blocks = call.rank_desc, [call.blocks, *call.more_blocks]
        if len(blocks) != len(rank_desc.layout.groups):
            raise ProtocolError("the pool has other groups than its layout")
        pool_map = arrange(rank_desc, blocks)
        sites, size = segment_sites(rank_desc, pool_map), pool_map.size
        if max(blocks) > limits.POOL_BLOCKS_MAX or size > limits.POOL_BYTES_MAX:
            raise ProtocolError(
                f"a pool has at most {limits.POOL_BLOCKS_MAX} blocks "
                f"and {limits.POOL_BYTES_MAX} bytes"
            )
        ring = None
        if call.ring_bytes is not None:
            use = _native.RingUse.OWN if self._version >= 3 else _native.RingUse.OWN_WITHOUT_REPEATS
            ring = _native.Ring(memory_fd, call.ring_bytes, use)
            pool = _native.Pool(None, self._control_table, blocks, sites)
        elif size > os.fstat(memory_fd).st_size:
            raise ProtocolError("the pool's memory is smaller than its layout")
        else:
            pool = _native.Pool(memory_fd, self._control_table, blocks, sites)
        uid = sockets.peer_uid(self._channel.wire.socket)
        with contextlib.ExitStack() as fds:
            lent: list[int] = []
            for fd in () if ring else (memory_fd, self._control_table_fd):
                lent.append(reopen_read_only(fd))
                fds.callback(os.close, lent[-1])
            attached = AttachedRank(
                self._node, rank_desc, uid, pool, device_progress, ring, lent, self._channel.send
            )
            self._held.enter_context(fds.pop_all())
        self._held.callback(watched(populate(ring or pool)).cancel)
        return attached

    def _claim(self, thing: Hashable, problem: str) -> None:
        self._held.enter_context(self._house.claim(thing, self, problem))

    def _take_fd(self) -> int:
        fd = self._channel.wire.take_fd()
        self._held.callback(os.close, fd)
        return fd


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "the daemon is out of memory"
    return explain(error) if isinstance(error, OSError) else str(error)
