"""The daemon's Unix socket. Each rank has one connection to it, on which it attaches and maps its
cache. From then on its messages go to calls.py."""

import contextlib
import os
import secrets
import socket
from collections.abc import Callable, Hashable
from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.cache_map import arrange, segment_sites
from kvxferd._core.layout.rank import Rank
from kvxferd._core.protocol import client, framing
from kvxferd._core.protocol.framing import Handlers, Message, ProtocolError, Refused
from kvxferd._core.protocol.operator import Command
from kvxferd._daemon.clients.calls import Calls
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.config.mooncake import mooncake_settings
from kvxferd._daemon.prefix.pool import PrefixPool
from kvxferd._daemon.ranks.attached_rank import AttachedRank, RankMemory
from kvxferd._daemon.ranks.direct import DirectEnd
from kvxferd._daemon.ranks.own_queues import OwnQueues
from kvxferd._daemon.ranks.queue_keys import local_index, queue_key, shown
from kvxferd._daemon.ranks.rank_table import RankTable
from kvxferd._daemon.ranks.signal_sources import Counters, KeyedQueue, OwnQueue, SignalSource
from kvxferd._daemon.runtime import logs, sockets
from kvxferd._daemon.runtime.affinity import ring_node
from kvxferd._daemon.runtime.channel import Channel
from kvxferd._daemon.runtime.tasks import populate, watched
from kvxferd._daemon.transfers.receives import Receives
from kvxferd._daemon.transfers.sends import Sends
from kvxferd._memory import reopen_read_only
from kvxferd._wire import explain

OnCommand = Callable[[Command, Channel], None]


class ClientPort:
    def __init__(
        self,
        config: Callable[[], Config],
        address: str,
        data_plane: _native.DataPlane,
        own_queues: OwnQueues,
        ranks: RankTable,
        sends: Sends,
        receives: Receives,
        pool: PrefixPool,
    ) -> None:
        self.config, self.address = config, address
        self.data_plane, self.own_queues = data_plane, own_queues
        self.ranks, self.sends, self.receives, self.pool = ranks, sends, receives, pool
        self.attached: dict[ClientConnection, client.Attach] = {}
        self.unattached: dict[ClientConnection, None] = {}  # oldest first
        self.claims: dict[Hashable, ClientConnection] = {}  # on ranks, queues and counters

    def adopt(self, sock: socket.socket, on_command: OnCommand) -> None:
        """A connection that is an operator's, and not a rank's, is served by `on_command`."""
        if len(self.unattached) >= limits.GREETINGS_MAX:
            detail = f"a daemon keeps {limits.GREETINGS_MAX} connections that have not attached"
            next(iter(self.unattached)).drop(Failure(Reason.OVERLOADED, detail))
        self.unattached[ClientConnection(self, sock, on_command)] = None

    def signal_sources(self) -> list[SignalSource]:
        return [connection.signals for connection in self.attached if connection.signals]

    def close(self, failure: Failure) -> None:
        for connection in [*self.attached, *self.unattached]:
            connection.close(failure)


class ClientConnection:
    def __init__(self, port: ClientPort, sock: socket.socket, on_command: OnCommand) -> None:
        self.title = "a rank that has not attached"
        self.signals: SignalSource | None = None  # once it has attached, unless it only looks up
        self.calls: Calls | None = None  # once it has a cache
        self._port, self._on_command = port, on_command
        self._held = contextlib.ExitStack()
        self._leaving: Failure | None = None  # while its transfers are being ended
        self._closed = False
        self._channel = Channel(sock, client.FROM_CLIENT, self._greet, self.drop)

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
            calls.close(failure)
            self._port.ranks.remove(calls.attached)
        # `calls` still has the cache mapped, so closing its descriptors frees no page here.
        self._held.close()
        self._port.pool.host.watchers.remove(self._channel.send)
        self._channel.close()
        self._port.unattached.pop(self, None)
        if self._port.attached.pop(self, None):
            logs.info("rank detached", rank=self.title)

    def drop(self, failure: Failure) -> None:
        if failure.reason is not Reason.PEER_LOST:
            logs.warning("dropping a client", rank=self.title, detail=failure.detail)
            self._channel.send(Refused(failure.detail))
        gone = Failure(Reason.ENGINE_LOST, f"{self.title} is gone")
        if self.calls is None or len(self.calls.attached.transfers) <= limits.TRANSFERS_PER_TURN:
            self.close(gone)
            return
        with contextlib.suppress(OSError):
            self._channel.wire.flush()
        self._held.enter_context(self._channel.set_aside())
        self._leaving = gone
        self.calls.attached.cancel_in_turns(gone, lambda: self.close(gone))

    def _greet(self, hello: Message) -> None:
        if isinstance(hello, client.Attach):
            self._attach(hello)
        elif isinstance(hello, Command):
            self.title = "an operator's command"
            self._on_command(hello, self._channel)
        else:
            raise framing.unexpected(hello)

    def _attach(self, hello: client.Attach) -> None:
        port, config, rank = self._port, self._port.config(), hello.rank
        if len(port.attached) >= limits.ENGINE_CONNECTIONS_MAX:
            raise ProtocolError(f"a daemon serves {limits.ENGINE_CONNECTIONS_MAX} ranks")
        self._version = version = framing.agree(client.CLIENT_VERSIONS, hello.versions)
        who = "the scheduler" if rank is None else f"rank tp={rank.tp} pp={rank.pp} dp={rank.dp}"
        self.title = f"{who} of {hello.model!r} ({hello.name!r})"
        # Random, so that a barrier left in a keyed queue never passes for a later attachment's.
        attachment = 1 + secrets.randbits(46)
        try:
            self._control_table_fd = self._take_fd(self._held)
            if rank is not None:
                self._claim(
                    (hello.model, hello.name, rank.tp, rank.pp, rank.dp),
                    "{holder} is taken; give a second engine of this model another name",
                )
                self._control_table = _native.ControlTable(self._control_table_fd)
                self.signals = self._listen(hello, rank, attachment)
        except (ValueError, OSError, MemoryError) as error:
            logs.warning("refused a rank", rank=self.title, detail=_cause(error))
            self._channel.send(Refused(_cause(error), isinstance(error, ValueError)))
            self.close(Failure(Reason.ENGINE_LOST, "refused"))
            return
        del port.unattached[self]
        port.attached[self] = hello
        key = self.signals.key if self.signals else None
        self._channel.handle(self._handlers_without_cache(hello), otherwise=framing.reject)
        self._channel.send(
            client.Attached(
                version,
                attachment,
                port.address,
                key,
                config.stall_timeout_seconds,
                config.staging.ring_bytes,
                port.pool.host.index.size,
                None if rank is None else ring_node(config, local_index(config.queue, rank)),
                _direct_settings(config) if version >= 5 else None,
            )
        )
        queue = {} if key is None else {"queue_key": shown(key)}
        logs.info("rank attached", rank=self.title, signals=hello.signals, **queue)

    def _listen(self, hello: client.Attach, rank: Rank, attachment: int) -> SignalSource:
        source: SignalSource
        steps, cpus = _native.Steps(self._port.data_plane), self._port.ranks.cpus
        if hello.signals == "client":
            uid = sockets.peer_uid(self._channel.wire.socket)
            source = OwnQueue(steps, self._control_table, uid, self._port.own_queues, cpus)
        elif hello.signals == "external":
            key = queue_key(self._port.config().queue, rank, hello.queue_key)
            self._claim(
                key,
                f"queue key {shown(key)} collides with that of {{holder}}; "
                f"give one of them another with queue_key or queue.keys",
            )
            source = KeyedQueue(steps, self._control_table, key, attachment, cpus)
        else:
            step_fd, layer_fd = self._take_fd(self._held), self._take_fd(self._held)
            status = os.fstat(step_fd)
            self._claim(
                (status.st_dev, status.st_ino),
                "these counters collide with those of {holder}; give another counter_suffix",
            )
            source = Counters(steps, step_fd, layer_fd)
        self._held.callback(source.close)
        if hello.signals == "client":  # or another rank could name this queue, and read it
            self._claim(source.key, "that queue key is the private one of {holder}")
        return source

    def _handlers_without_cache(self, hello: client.Attach) -> Handlers:
        return {
            framing.Ping: lambda _: self._channel.send(framing.Pong()),
            client.Lookup: partial(self._ask_pool, hello),
            client.Watch: partial(self._ask_pool, hello),
            client.Map: partial(self._map, hello),
        }

    def _ask_pool(self, hello: client.Attach, call: client.Lookup | client.Watch) -> None:
        pool = self._port.pool
        pool.serve(pool.placements.named(hello.model, hello.name), call, self._channel.send)

    def _use_direct_ring(self, message: client.DirectRing) -> None:
        assert self.calls is not None
        attached = self.calls.attached
        with contextlib.ExitStack() as fds:
            attached.thread.use_direct_ring(
                _native.DirectRing(self._take_fd(fds), message.ring_bytes)
            )
        attached.direct = DirectEnd(message.offer, attached.tell)
        logs.info("a rank has the direct path", rank=self.title, library=message.offer.library)

    def _map(self, hello: client.Attach, call: client.Map) -> None:
        desc, port = call.rank_desc, self._port
        if (desc.model, desc.name, desc.rank) != (hello.model, hello.name, hello.rank):
            raise ProtocolError("the cache is that of another rank")
        # If its peers could not read it, they would end the link, which other ranks share.
        call.rank_desc = framing.as_peers_read_it(desc)
        with contextlib.ExitStack() as fds:
            memory_fd = self._take_fd(fds)
            try:
                attached = self._map_memory(call, memory_fd, self._take_fd(fds))
            except (OSError, RuntimeError, MemoryError) as error:
                logs.warning("cannot map a rank's cache", rank=self.title, detail=_cause(error))
                self._channel.send(Refused(f"the daemon cannot map the cache: {_cause(error)}"))
                return
        assert self.signals is not None
        self.calls = Calls(attached, self.signals, port.sends, port.receives, port.pool)
        direct: Handlers = {client.DirectRing: self._use_direct_ring} if attached.staged else {}
        self._channel.handle({**self.calls.handlers(), **direct}, otherwise=framing.reject)
        if self._version >= 5 and not port.pool.host.index.size:
            attached.thread.do_without_attention()
        port.ranks.add(attached)
        port.ranks.dp_groups.share_staging(attached, self._confirm_map)

    def _map_memory(self, call: client.Map, memory_fd: int, progress_fd: int) -> AttachedRank:
        progress = _native.DeviceProgress(progress_fd)
        desc, blocks = call.rank_desc, [call.blocks, *call.more_blocks]
        if len(blocks) != len(desc.layout.groups):
            raise ProtocolError("the cache has other groups than its layout")
        cache_map = arrange(desc, blocks)
        if max(blocks) > limits.CACHE_BLOCKS_MAX or cache_map.size > limits.CACHE_BYTES_MAX:
            most = f"{limits.CACHE_BLOCKS_MAX} blocks and {limits.CACHE_BYTES_MAX} bytes"
            raise ProtocolError(f"a cache has at most {most}")
        ring = None
        if call.ring_bytes is not None:
            ring = _native.Ring(memory_fd, call.ring_bytes, _native.RingUse.OWN)
        elif cache_map.size > os.fstat(memory_fd).st_size:
            raise ProtocolError("the cache's memory is smaller than its layout")
        sites = segment_sites(desc, cache_map)
        cache = _native.KvCache(None if ring else memory_fd, self._control_table, blocks, sites)
        uid = sockets.peer_uid(self._channel.wire.socket)
        memory = RankMemory(cache, progress, ring, [])
        with contextlib.ExitStack() as fds:
            for fd in () if ring else (memory_fd, self._control_table_fd):
                memory.read_only_fds.append(read_only := reopen_read_only(fd))
                fds.callback(os.close, read_only)
            attached = self._port.ranks.create(desc, uid, memory, self._channel.send)
            self._held.enter_context(fds.pop_all())
        self._held.callback(watched(populate(ring or cache)).cancel)
        return attached

    def _confirm_map(self, staging_fd: int | None) -> None:
        if staging_fd is not None:
            try:
                size = self._port.config().staging.shared_bytes
                self._channel.send_with(client.Mapped(size), [staging_fd])
                return
            except OSError as error:
                logs.warning("a rank goes without staging.shared_bytes", detail=explain(error))
        self._channel.send(client.Mapped())

    def _claim(self, thing: Hashable, problem: str) -> None:
        """Holds it until this connection closes. Raises ValueError if another does."""
        claims = self._port.claims
        if thing in claims:
            claims[thing].catch_up()  # the holder may have died a moment ago
        if thing in claims:
            raise ValueError(problem.replace("{holder}", claims[thing].title))
        claims[thing] = self
        self._held.callback(claims.pop, thing)

    def _take_fd(self, owner: contextlib.ExitStack) -> int:
        owner.callback(os.close, fd := self._channel.wire.take_fd())
        return fd


def _direct_settings(config: Config) -> client.DirectSettings | None:
    """A read is given up early enough for its transfer to go on staged, and not fail as stalled."""
    if config.direct.library == "none":
        return None
    seconds = min(config.heartbeat_timeout_seconds, config.stall_timeout_seconds) / 2
    direct = config.direct
    return client.DirectSettings(
        direct.library, direct.ring_bytes, seconds, **mooncake_settings(config)
    )


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "the daemon is out of memory"
    return explain(error) if isinstance(error, OSError) else str(error)
