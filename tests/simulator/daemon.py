"""The production daemon, put together without its listeners, files and metrics."""

import functools
import itertools
import os
import secrets
import socket
import time
from functools import partial

import numpy as np

from kvxferd import _native
from kvxferd._core.address import Address
from kvxferd._core.errors import Failure, Reason
from kvxferd._daemon import channel, crews, logs, node, prefix_pool, server, sockets
from kvxferd._daemon.calls import Calls
from kvxferd._daemon.resident import Resident
from kvxferd._daemon.signal_sources import SignalSource
from kvxferd._memory import sealed_memfd
from simulator import _threads
from simulator.kernel import Socket
from simulator.memory import new_ring
from simulator.network import End
from simulator.patching import Module, Nothing, replace
from simulator.pool import Record
from simulator.process import DataThread, Process, Thread

POOL_BYTES_MAX = 1 << 20
_ENGINE_LOST = Failure(Reason.ENGINE_LOST, "a rank is gone")

# Mapping memory takes longer than a seed, so the n-th of each seed is the same.
_commons = functools.cache(lambda number: new_ring(_native.RingUse.COMMONS))
_pool_memory = functools.cache(lambda _: _native.Mapping(sealed_memfd("simulated", POOL_BYTES_MAX)))


def redirect(kernel):
    """For the rest of this process."""
    _threads.use_kernel(kernel)
    replace(node, Metrics=Nothing(), OwnQueues=Nothing())
    replace(channel, socket=Module(socket, socket=partial(Socket, kernel)))
    replace(prefix_pool, os=Module(os, close=Nothing()))
    replace(crews, os=Module(os, close=Nothing()))


def redirect_to(world):
    """For one seed."""
    clock, rng = world.clock, world.rng
    time.monotonic = lambda: clock.now
    secrets.token_hex = lambda size: rng.randbytes(size).hex()
    sockets.dial, sockets.dial_tcp = world.network.dial, world.network.dial_tcp
    logs.debug = logs.info = logs.warning = world.note
    pools, commons = itertools.count(), itertools.count()

    def new_pool(what, size):
        np.frombuffer(memory := _pool_memory(next(pools)), np.uint8)[:size] = 0xDD
        return None, memory

    def new_commons(size):
        _threads.renew_ring(ring := _commons(next(commons)), *world.commons_shape)
        return ring, ring  # a rank is given the ring itself, in place of its descriptor

    replace(prefix_pool, new_shared=new_pool)
    replace(crews, _new_commons=new_commons)


class Daemon:
    """One life of a daemon, until it is killed."""

    def __init__(self, world, host, config):
        self.host = host
        self.attachments = []
        self.record = Record()
        self.tags_wanted = set()
        self.admits_ranks = True
        self.process = process = Process(world.kernel, world.lag)
        self._world = world
        process.enter()
        self._node = node.Node(config)
        self._pool = prefix_pool.PrefixPool(self._node)
        self.index = self._pool.index
        self._inner = inner = server._Daemon(self._node, self._pool, Address(host, 1))
        inner._sends.table.want = partial(self._note_want, inner._sends.table.want)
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
        """What the production `Attachment` does with a pool. Returns its calls, and the commons."""
        party, inner, config = memory.party, self._inner, self._node.config
        shared = memory.pool, memory.pulse, memory.ring, memory.fds
        resident = Resident(self._node, party, 0, *shared, tell)
        calls = Calls(resident, steps, SignalSource(), inner._sends, inner._receives, self._pool)
        commons = self._roster.admit(calls)
        inner._sends.table.attach(party)
        if resident.staged or config.gate.sends or config.pool.host_bytes:
            turn = partial(self._serve_rank, resident.scheduler)
            Thread(self.process, _threads.watch_doorbell(memory.pulse), turn).wake()
        return calls, commons

    def detach(self, calls, failure=_ENGINE_LOST):
        if calls is not None and calls.resident.id in self._roster.served:
            self._roster.dismiss(calls, failure)

    def look_up(self, party, call, answer):
        self._pool.lookup(party.model, party.layout, call, answer)

    def flush(self, model):
        self.index.flush(model)
        self.record.flush(model)

    async def shut_down(self):
        """What `_Daemon.run` does after SIGTERM."""
        await self._inner._drain()
        self.admits_ranks = False
        for attachment in self.attachments:
            attachment.drop(server._SHUTDOWN)
        self._world.network.stop_listening(self.process)
        await self._inner._say_goodbye()

    def leftovers(self):
        """What it still holds, once every transfer has ended and kept outcomes have expired."""
        self.process.enter()
        sends, receives = self._inner._sends, self._inner._receives
        sends.table.tick(self._world.clock.now + self._node.patience.wait_seconds)
        residents, entries = self._roster.residents(), self.index._by_age
        held = {
            "sends": len(sends.table.sends) + len(sends.holdings),
            "receives": len(receives.table.receives) + len(receives.holdings),
            "meetings": len(sends.table.meetings),
            "wants": sum(map(sends.table.depends_on, sends.outlets)),
            "handles": sum(len(resident.transfers) for resident in residents),
            "waiting bytes": sum(r.scheduler.standing().waiting_bytes for r in residents),
            "ring bytes": sum(sum(r.scheduler.ring_bytes()[:2]) for r in residents),
            "saves and loads": len(self._pool.jobs),
            "entries in use": sum(bool(entry.users or entry.writing) for entry in entries),
            "bytes of no entry": self.index.used_bytes - sum(e.scope.entry_bytes for e in entries),
        }
        return {what: count for what, count in held.items() if count}

    def spare_connections(self):
        files = self._world.kernel.held_by(self.process).values()
        needed = len(self._inner._receives.links) * (1 + self._node.config.connections_per_peer)
        needed += sum(1 + link._lanes for link in self._inner._port.links.values())
        needed += sum(link._presence is not None for link in self._inner._links())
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

    def _note_want(self, take, want, now):
        self.tags_wanted.add(want.tag)
        take(want, now)

    def _move_bytes(self, epoll, ready):
        busy = _threads.data_turn(self._node.workers, epoll, ready)
        self._look()
        return busy

    def _serve_rank(self, scheduler):
        due = _threads.rank_turn(scheduler)
        if due == 0:  # it has copied
            self._look()
        return due

    def _look(self):
        for attachment in self.attachments:
            if attachment.rank.memory.ring is None:
                attachment.rank.look()
