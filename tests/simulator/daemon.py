"""The production daemon, put together without its listeners, files and metrics."""

import secrets
import socket
import time
from functools import partial

from kvxferd import _native
from kvxferd._core.address import Address
from kvxferd._core.errors import Failure, Reason
from kvxferd._daemon import channel, logs, node, server, sockets
from kvxferd._daemon.calls import Calls
from kvxferd._daemon.prefix_pool import PrefixPool
from kvxferd._daemon.resident import Resident
from kvxferd._daemon.signal_sources import SignalSource
from simulator import _threads
from simulator.kernel import Socket
from simulator.network import End
from simulator.process import DataThread, Process, RankThread

_ENGINE_LOST = Failure(Reason.ENGINE_LOST, "a rank is gone")


class _Nothing:
    def __getattr__(self, name):
        return self

    def __call__(self, *arguments):
        return self


class _Module:
    """A module, but for some of its names."""

    def __init__(self, module, **replaced):
        vars(self).update(vars(module), **replaced)


def redirect(kernel):
    """For the rest of this process."""
    _threads.use_kernel(kernel)
    node.Metrics = node.OwnQueues = _Nothing()
    channel.socket = _Module(socket, socket=partial(Socket, kernel))


def redirect_to(world):
    """For one seed."""
    clock, rng = world.clock, world.rng
    time.monotonic = lambda: clock.now
    secrets.token_hex = lambda size: rng.randbytes(size).hex()
    sockets.dial, sockets.dial_tcp = world.network.dial, world.network.dial_tcp
    logs.debug = logs.info = logs.warning = world.note


class Daemon:
    """One life of a daemon, until it is killed."""

    def __init__(self, world, host, config):
        self.host = host
        self.ranks = []
        self.admits_ranks = True
        self.process = process = Process(world.kernel, world.lag)
        self._world = world
        process.enter()
        self._node = node.Node(config)
        self._inner = inner = server._Daemon(self._node, PrefixPool(self._node), Address(host, 1))
        self._roster = inner._attachments.roster
        for fd in self._node.hub.descriptors():
            process.add_reader(fd, inner._take_events)
        process.call_later(world.rng.random() * self._node.tick_seconds, inner._tick)
        for where in ((host, 1), f"\0{sockets.LOCAL_PREFIX}{inner._local_socket}"):
            world.network.listeners[where] = process, inner._port.adopt
        for file in world.kernel.held_by(process).values():
            if isinstance(file, DataThread):
                file.start(self._move_bytes)

    def new_steps(self):
        return _native.Steps(self._node.hub)

    def attach(self, memory, steps, tell):
        """What `Attachment` does for a mapped rank."""
        party, inner = memory.party, self._inner
        resident = Resident(self._node, party, 0, memory.pool, memory.pulse, None, memory.fds, tell)
        calls = Calls(resident, steps, SignalSource(), inner._sends, inner._receives, inner._pool)
        self._roster.admit(calls)
        inner._sends.table.attach(party)
        if self._node.config.gate.sends:
            thread = RankThread(self.process, resident.scheduler)
            self._world.kernel.sleepers[_threads.watch_doorbell(memory.pulse)] = thread.wake
        return calls

    def serves(self, calls):
        return calls is not None and calls.resident.id in self._roster.served

    def detach(self, calls, failure=_ENGINE_LOST):
        if self.serves(calls):
            self._roster.dismiss(calls, failure)

    async def shut_down(self):
        """What `_Daemon.run` does after SIGTERM."""
        await self._inner._drain()
        self.admits_ranks = False
        for calls in list(self._roster.served.values()):
            self.detach(calls, server._SHUTDOWN)
        for rank in self.ranks:
            rank.lose_daemon()
        self._world.network.stop_listening(self.process)
        await self._inner._say_goodbye()

    def leftovers(self):
        """What it still holds, once every transfer has ended and kept outcomes have expired."""
        self.process.enter()
        sends, receives = self._inner._sends, self._inner._receives
        sends.table.tick(self._world.clock.now + self._node.patience.wait_seconds)
        residents = self._roster.residents()
        held = {
            "sends": len(sends.table.sends) + len(sends.holdings),
            "receives": len(receives.table.receives) + len(receives.holdings),
            "meetings": len(sends.table.meetings),
            "wants": sum(map(sends.table.depends_on, sends.outlets)),
            "handles": sum(len(resident.transfers) for resident in residents),
            "waiting bytes": sum(r.scheduler.standing().waiting_bytes for r in residents),
        }
        return {what: count for what, count in held.items() if count}

    def spare_connections(self):
        files = self._world.kernel.held_by(self.process).values()
        needed = len(self._inner._receives.links) * (1 + self._node.config.connections_per_peer)
        needed += sum(1 + link._lanes for link in self._inner._port.links.values())
        return max(sum(isinstance(file, End) for file in files) - needed, 0)

    def dismantle(self):
        """Native objects hold each other until they are closed."""
        self.process.alive = False
        self.process.enter()
        for calls in list(self._roster.served.values()):
            self.detach(calls)
        for link in self._inner._links():
            link.break_off(_ENGINE_LOST)
        self._node.workers.stop()

    def _move_bytes(self, epoll, ready):
        busy = _threads.data_turn(self._node.workers, epoll, ready)
        for rank in self.ranks:
            rank.look()
        return busy
