"""A model of the client: a rank's connection, its cells, and the one place where transfers end."""

import itertools
from collections import defaultdict, deque
from dataclasses import dataclass, field

from kvxferd._core import messages
from kvxferd._core.errors import Failure, Reason
from simulator.clock import Pipe
from simulator.memory import CELLS

_CANCELLED = Failure(Reason.CANCELLED, "the engine cancelled it")
_DAEMON_LOST = Failure(Reason.DAEMON_LOST, "the daemon is gone")


@dataclass(eq=False)
class Transfer:
    rank: "Rank"
    request: object
    handle: int = 0
    cell: int | None = None
    table: list[int] = field(default_factory=list)
    where: object = None
    open: bool = False
    ended: bool = False
    failure: Failure | None = None
    # Of a send.
    attempt: int = 0
    slot: int | None = None
    computed: int = 0
    blocks_told: int = 0


class Connection:
    """One attachment. Each direction keeps its order, and has a delay of its own."""

    def __init__(self, world, daemon):
        self.daemon = daemon
        self.steps = daemon.new_steps()  # which hear signals before the rank has a pool
        self.calls = None
        self.up, self.down = Pipe(world.clock, world.lag), Pipe(world.clock, world.lag)

    def serve(self, message):
        if self.daemon.serves(self.calls):
            self.calls.serve(message)


class Rank:
    def __init__(self, world, name, memory):
        self.name, self.memory = name, memory
        self.connection = None
        self.open = {}  # by id
        self._world = world
        self._tickets = itertools.count(1)
        self._free_cells = list(range(CELLS))
        self._posted = {}  # those that the daemon knows, by handle
        self._waiting = defaultdict(deque)  # for their id to be free

    def connect(self, daemon):
        self.connection = connection = Connection(self._world, daemon)

        def tell(ended):
            connection.down.put(self._hear, connection, ended)

        def attach():
            if daemon.admits_ranks:
                connection.calls = daemon.attach(self.memory, connection.steps, tell)

        connection.up.put(daemon.process.run, attach)
        if self not in daemon.ranks:
            daemon.ranks.append(self)

    def lose_daemon(self):
        self.connection = None
        for transfer in list(self._posted.values()):
            self._release(transfer, _DAEMON_LOST)

    def reconnect(self):
        """The daemon hears no cancel, as if the rank had died and another had taken its place."""
        if (old := self.connection) is not None:
            old.up.put(old.daemon.process.run, lambda: old.daemon.detach(old.calls))
            self.lose_daemon()
            old.up.put(self._attach_again, old.daemon)

    def _attach_again(self, daemon):
        if daemon.process.alive and daemon.admits_ranks:
            self.connect(daemon)

    def post(self, message):
        connection = self.connection
        connection.up.put(connection.daemon.process.run, connection.serve, message)

    def call(self, transfer):
        self._waiting[transfer.request.id].append(transfer)
        self._call_next(transfer.request.id)

    def cancel(self, transfer):
        if transfer.open and not self._poll(transfer):
            self.post(messages.Cancel(transfer.handle, _CANCELLED))
            self._end(transfer, _CANCELLED)

    def look(self):
        """After each turn of a data thread."""
        if self.memory.has_changed():
            self._allow_writes()
            assert not self.memory.has_changed(), f"{self.name}: a write outside any open receive"

    def _call_next(self, id):
        if id in self.open or not self._waiting[id]:
            return
        transfer = self.open[id] = self._waiting[id].popleft()
        transfer.open = True
        transfer.table, transfer.where = self.memory.take(self._tokens(transfer), self._world.rng)
        if self.connection is None:
            self._end(transfer, _DAEMON_LOST)
            return
        transfer.handle, transfer.cell = next(self._tickets), self._free_cells.pop()
        self._posted[transfer.handle] = transfer
        self.memory.board.open(transfer.cell, transfer.handle)
        self._world.note("call", rank=self.name, request=transfer.request)
        self._begin(transfer)

    def _hear(self, connection, ended):
        if connection is self.connection:
            assert ended.handle in self._posted, f"{self.name}: a transfer ended twice"
            self._release(self._posted[ended.handle], ended.failure)

    def _release(self, transfer, failure):
        del self._posted[transfer.handle]
        if not self._poll(transfer):
            self._end(transfer, failure)
        self._free_cells.append(transfer.cell)

    def _poll(self, transfer):
        if transfer.open and self.memory.board.complete(transfer.cell):
            self._end(transfer, None)
        return transfer.ended

    def _end(self, transfer, failure):
        self._world.note("end", rank=self.name, request=transfer.request, failure=failure)
        transfer.open, transfer.ended, transfer.failure = False, True, failure
        if transfer.cell is not None:
            if failure is not None:  # a success must be fenced without it
                assert self.memory.board.revoke(transfer.cell), f"{self.name}: a pin was left"
            self._finish(transfer)
        self.memory.give_back(transfer.table, transfer.where)
        del self.open[transfer.request.id]
        self._world.open_count -= 1
        self._call_next(transfer.request.id)

    def _allow_writes(self):
        pass

    def _tokens(self, transfer):
        raise NotImplementedError

    def _begin(self, transfer):
        raise NotImplementedError

    def _finish(self, transfer):
        raise NotImplementedError
