"""The production client, with simulated sockets, queues and threads."""

import functools
import itertools
from collections import deque
from types import SimpleNamespace

import msgspec
import sysv_ipc

import kvxferd
from kvxferd import _native
from kvxferd._client import cache, connection, session, signals
from kvxferd._client.block_tables import CacheShape
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.framing import Ping, Pong
from simulator.clock import Pipe
from simulator.memory import CONTROL_ENTRIES
from simulator.patching import Module, Nothing, replace

_ENGINE_LOST = Failure(Reason.ENGINE_LOST, "a rank is gone")
_ids = itertools.count(1)


def redirect():
    """For the rest of this process."""
    _native.CONTROL_ENTRY_COUNT = CONTROL_ENTRIES
    replace(connection, dial=lambda wire: wire, Wire=lambda wire, grammar: wire, log=Nothing())
    replace(session, Connection=Connection)
    replace(cache, atexit=Nothing())
    replace(signals, sysv_ipc=Module(sysv_ipc, MessageQueue=_open_queue))
    replace(signals, _native=Module(_native, SignalTimer=Nothing))  # the queue delays signals here


def _open_queue(key):
    return SimpleNamespace(id=key, key=key, cuid=0, current_messages=0, remove=lambda: None)


def connect(memory, device, external):
    """An engine that has its cache, and no daemon yet."""
    rank_desc, seat = memory.rank_desc, memory.seat
    session.sealed_memfd = cache.sealed_memfd = lambda name, size: -1
    session._native = SimpleNamespace(
        ControlTable=lambda fd: seat.control_table, CONTROL_TABLE_BYTES=0
    )
    cache._native = SimpleNamespace(
        DeviceProgress=lambda fd: seat.device_progress,
        DEVICE_PROGRESS_BYTES=0,
        Timeline=device.start_timeline,
    )
    engine = kvxferd.connect(
        model=rank_desc.model,
        former_model=rank_desc.former_model,
        rank=rank_desc.rank,
        name=rank_desc.name,
        signals="external" if external else "client",
    )
    engine._session.map(_Cache(memory, device))
    return engine


class _Cache(cache.AttachedCache):
    def __init__(self, memory, device):
        shape = CacheShape(memory.rank_desc, [memory.blocks])
        super().__init__(None, shape, -1, memory.seat.control_table, device)

    def _start_copier(self, device, control_table):
        return device.start_device_copier(control_table, self.progress)


class _Asleep(BaseException):
    """Leaves the loop of the client's thread."""


class Connection(connection.Connection):
    def start(self, owner, hello, fds, wait_seconds):
        self._owner, self._hello, self._fds = owner, hello, fds
        self._timer = None

    def attach(self, wire):
        self._path = wire
        self._attach()
        self.turn()

    def turn(self):
        """One round of its thread."""
        if (wire := self._wire) is None:
            return
        if self._timer is not None:
            self._timer.cancel()
        try:
            detail = self._serve(wire)
        except _Asleep as asleep:
            self._timer = wire.rank.process.call_later(asleep.args[0] + 1e-6, self.turn)
        else:
            self._wire = None
            self._owner.on_lost(detail)
            wire.rank.find_daemon()
        wire.rank.collect()

    def wake(self):
        self._wire.rank.process.wake(self.turn)

    def _greet(self, wire):
        return wire.attached

    def _sleep(self, watched, seconds):
        raise _Asleep(max(seconds, 0))


class Attachment:
    """A rank's wire to one daemon. Each direction keeps its order, and has a delay of its own."""

    unsent_bytes = 0
    socket = Nothing()

    def __init__(self, world, rank, daemon):
        self.rank, self.daemon = rank, daemon
        self.steps = daemon.new_steps()  # which hear signals before the rank has a pool
        self.number, self.queue_id = next(_ids), rank.keyed_queue or next(_ids)
        stall_seconds = world.config.stall_timeout_seconds
        self.attached = messages.Attached(
            messages.CLIENT_VERSIONS[-1], self.number, "", self.queue_id, stall_seconds, 0, 0
        )
        self.closed = False  # by the daemon
        self._calls = self._handlers = None
        self._up, self._down = Pipe(world.clock, world.lag), Pipe(world.clock, world.lag)
        self._inbox = deque()
        self._ended = False

    # For the client.

    def queue(self, message, fds=()):
        if not isinstance(message, messages.Map):  # the client goes on changing its lists
            message = messages.FROM_CLIENT.decoder.decode(msgspec.json.encode(message))
        self._up.put(self.daemon.process.run, self._serve, message)

    def flush(self):
        return True

    def read(self):
        if self._ended and not self._inbox:
            raise EOFError("closed")

    def messages(self):
        while self._inbox:
            self.rank.hear(message := self._inbox.popleft())
            yield message

    # For the daemon.

    def drop(self, failure=_ENGINE_LOST):
        """It hears no cancel, as if the rank had died and another were to take its place."""
        if not self.closed:
            self.daemon.detach(self._calls, failure)
            self.hang_up()

    def hang_up(self):
        self.closed = True
        self._down.put(self.rank.process.run, self._arrive, None)

    def _serve(self, message):
        if self.closed:
            return
        daemon, rank = self.daemon, self.rank
        if isinstance(message, Ping):
            self._tell(Pong())
        elif isinstance(message, messages.Lookup):
            daemon.look_up(rank.memory.rank_desc, message, functools.partial(self._found, message))
        elif isinstance(message, messages.Map):
            self._calls, shared_staging = daemon.attach(rank.memory, self.steps, self._tell)
            self._handlers = self._calls.handlers()
            if shared_staging is not None:
                self._down.put(rank.process.run, self._borrow, shared_staging)
        else:
            rank.witness(daemon, message)
            self._handlers[type(message)](message)

    def _found(self, lookup, found):
        self.rank.witness_answer(self.daemon, lookup, found)
        self._tell(found)

    def _borrow(self, shared_staging):
        if self.rank.attachment is self:
            self.queue(messages.Borrow(self.rank.device.device_copier.borrow(shared_staging)))

    def _tell(self, message):
        self.rank.witness(self.daemon, message)
        if not self.closed:
            self._down.put(self.rank.process.run, self._arrive, message)

    def _arrive(self, message):
        if message is None:
            self._ended = True
        else:
            self._inbox.append(message)
        if self.rank.attachment is self:
            self.rank.connection.turn()
