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
from kvxferd._daemon import daemon as production
from kvxferd._daemon.clients.calls import Calls
from kvxferd._daemon.prefix import host as host_pool
from kvxferd._daemon.ranks import dp_groups
from kvxferd._daemon.ranks.attached_rank import RankMemory
from kvxferd._daemon.ranks.signal_sources import SignalSource
from kvxferd._daemon.runtime import channel, logs, sockets
from kvxferd._daemon.runtime.tasks import watched
from kvxferd._memory import sealed_memfd
from simulator import _threads
from simulator.kernel import Socket
from simulator.memory import new_ring
from simulator.network import End
from simulator.patching import Module, Nothing, replace
from simulator.process import DataThread, Process, Thread

POOL_BYTES_MAX = 1 << 20
_ENGINE_LOST = Failure(Reason.ENGINE_LOST, "a rank is gone")

# Mapping memory takes longer than a seed, so the n-th of each seed is the same.
_shared_staging = functools.cache(lambda number: new_ring(_native.RingUse.SHARED_STAGING))
_pool_memory = functools.cache(lambda _: _native.Mapping(sealed_memfd("simulated", POOL_BYTES_MAX)))


def redirect(kernel):
    """For the rest of this process."""
    _threads.use_kernel(kernel)
    replace(channel, socket=Module(socket, socket=partial(Socket, kernel)))
    replace(host_pool, os=Module(os, close=Nothing()))
    replace(dp_groups, os=Module(os, close=Nothing()))


def redirect_to(world):
    """For one seed."""
    clock, rng = world.clock, world.rng
    time.monotonic = lambda: clock.now
    secrets.token_hex = lambda size: rng.randbytes(size).hex()
    sockets.dial, sockets.dial_tcp = world.network.dial, world.network.dial_tcp
    logs.debug = logs.info = logs.warning = world.note
    pools, shared_staging = itertools.count(), itertools.count()

    def new_pool(what, size):
        np.frombuffer(memory := _pool_memory(next(pools)), np.uint8)[:size] = 0xDD
        return None, memory

    def new_shared_staging(size):
        _threads.renew_ring(
            ring := _shared_staging(next(shared_staging)), *world.shared_staging_shape
        )
        return ring, ring  # a rank is given the ring itself, in place of its descriptor

    replace(host_pool, new_shared=new_pool)
    replace(dp_groups, _new_shared_staging=new_shared_staging)


class Daemon:
    """One life of a daemon, until it is killed."""

    def __init__(self, world, host, config, record):
        self.host = host
        self.attachments = []
        self.record = record
        self.tags_wanted = {}  # when a receiver last called for each
        self.admits_ranks = True
        self.process = process = Process(world.kernel, world.lag)
        self._world = world
        process.enter()
        self._inner = inner = production.Daemon(config, Address(host, 1), Nothing())
        self.pool, self.index = inner.pool, inner.pool.host.index
        if config.pool.disk_path:
            self._starting = watched(inner.pool.start(config, Nothing()))
        self._calls = {}
        inner.sends.table.pull = partial(self._note_pull, inner.sends.table.pull)
        for fd in self._inner.data_plane.descriptors():
            process.add_reader(fd, inner.take_events)
        process.call_later(world.rng.random() * self._inner.tick_seconds, inner.tick)
        for where in ((host, 1), *inner.transports.local_addresses()):
            world.network.listeners[where] = process, inner.peers.adopt
        for file in world.kernel.held_by(process).values():
            if isinstance(file, DataThread):
                file.start(self._move_bytes)

    def new_steps(self):
        return _native.Steps(self._inner.data_plane)

    def attach(self, memory, steps, tell):
        """What the production connection does with a pool. Returns its calls and shared staging."""
        inner, config = self._inner, self._inner.config
        shared = RankMemory(memory.pool, memory.device_progress, memory.ring, memory.fds)
        attached = inner.ranks.create(memory.rank_desc, 0, shared, tell)
        calls = Calls(attached, SignalSource(steps), inner.sends, inner.receives, inner.pool)
        self._calls[calls] = None
        inner.ranks.add(attached)
        group = inner.ranks.dp_groups._group_of(attached)
        if attached.staged or config.gate.sends or config.pool.host_bytes:
            turn = partial(self._serve_rank, attached.thread)
            Thread(self.process, _threads.watch_doorbell(memory.device_progress), turn).wake()
        return calls, group and group.staging_fd

    def detach(self, calls, failure=_ENGINE_LOST):
        if calls in self._calls:
            del self._calls[calls]
            calls.close(failure)
            self._inner.ranks.remove(calls.attached)

    def look_up(self, rank_desc, call, answer):
        self.pool.serve(self.pool.placements.named(rank_desc.model, rank_desc.name), call, answer)

    async def flush(self, model):
        flushed = self.record.flush(model)
        if not (await self.pool.flush(model)).problems:
            flushed.clear()

    async def shut_down(self):
        """What the server does after SIGTERM."""
        await self._inner.drain(lambda: False)
        self.admits_ranks = False
        for attachment in self.attachments:
            attachment.drop(production.SHUTDOWN)
        self._world.network.stop_listening(self.process)
        await self._inner.say_goodbye()

    def leftovers(self):
        """What it still holds, once every transfer has ended and kept outcomes have expired."""
        self.process.enter()
        sends, receives = self._inner.sends, self._inner.receives
        for _ in range(2):  # the first passes for one after a pause
            sends.table.tick(self._world.clock.now + self._inner.config.wait_timeout_seconds)
        attached_ranks = list(self._inner.ranks)
        scopes = [scope.native for scope in self.pool.host._scopes.values()]
        held = {
            "sends": len(sends.table.sends) + len(sends.transfers),
            "receives": len(receives.table.receives) + len(receives.transfers),
            "rendezvous": len(sends.table.rendezvous),
            "pulls": sum(map(sends.table.depends_on, sends.links)),
            "handles": sum(len(attached.transfers) for attached in attached_ranks),
            "outbound streams": sum(len(attached.outbound) for attached in attached_ranks),
            "waiting bytes": sum(r.thread.statistics().waiting_bytes for r in attached_ranks),
            "ring bytes": sum(sum(r.thread.ring_bytes()[:2]) for r in attached_ranks),
            "saves and loads": len(self._inner.pool.transfers),
            "entries in use": self.index.uses,
            "bytes of no entry": self.index.used_bytes
            - sum(s.entries * s.entry_bytes for s in scopes),
            "fetches": len(self.pool._loader._fetches),
        }
        return {what: count for what, count in held.items() if count}

    def spare_connections(self):
        files = self._world.kernel.held_by(self.process).values()
        needed = len(self._inner.receives.links) * (
            1 + self._inner.link_context.connections_per_peer()
        )
        needed += sum(1 + link._data_connections for link in self._inner.sends.links.values())
        needed += sum(link._presence is not None for link in self._inner.links().values())
        return max(sum(isinstance(file, End) for file in files) - needed, 0)

    def dismantle(self):
        """Native objects hold each other until they are closed."""
        self.process.alive = False
        self.process.enter()
        for calls in list(self._calls):
            self.detach(calls)
        for link in self._inner.links().values():
            link.break_off(_ENGINE_LOST)
        self._inner.workers.stop()

    def may_have_forgotten(self, moment):
        return self.process.time() >= moment + self._world.config.wait_timeout_seconds

    def _note_pull(self, take, pull, now):
        self.tags_wanted[pull.tag] = now
        take(pull, now)

    def _move_bytes(self, epoll, ready):
        busy = _threads.data_turn(self._inner.workers, epoll, ready)
        self._look()
        return busy

    def _serve_rank(self, thread):
        due = _threads.rank_turn(thread)
        if due == 0:  # it has copied
            self._look()
        return due

    def _look(self):
        for attachment in self.attachments:
            if attachment.rank.memory.ring is None:
                attachment.rank.look()
