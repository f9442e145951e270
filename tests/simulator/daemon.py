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
from kvxferd._daemon import node, server
from kvxferd._daemon.prefix import pool as prefix_pool
from kvxferd._daemon.ranks import dp_groups
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.ranks.calls import Calls
from kvxferd._daemon.ranks.signal_sources import SignalSource
from kvxferd._daemon.runtime import channel, logs, sockets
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
_shared_staging = functools.cache(lambda number: new_ring(_native.RingUse.SHARED_STAGING))
_pool_memory = functools.cache(lambda _: _native.Mapping(sealed_memfd("simulated", POOL_BYTES_MAX)))


def redirect(kernel):
    """For the rest of this process."""
    _threads.use_kernel(kernel)
    replace(node, Metrics=Nothing(), OwnQueues=Nothing())
    replace(channel, socket=Module(socket, socket=partial(Socket, kernel)))
    replace(prefix_pool, os=Module(os, close=Nothing()))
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

    replace(prefix_pool, new_shared=new_pool)
    replace(dp_groups, _new_shared_staging=new_shared_staging)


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
        inner._sends.table.pull = partial(self._note_pull, inner._sends.table.pull)
        self._rank_table = inner._attachments.rank_table
        for fd in self._node.data_plane.descriptors():
            process.add_reader(fd, inner._take_events)
        process.call_later(world.rng.random() * self._node.tick_seconds, inner._tick)
        for where in ((host, 1), f"\0{sockets.LOCAL_PREFIX}{inner._local_socket}"):
            world.network.listeners[where] = process, inner._port.adopt
        for file in world.kernel.held_by(process).values():
            if isinstance(file, DataThread):
                file.start(self._move_bytes)

    def new_steps(self):
        return _native.Steps(self._node.data_plane)

    def attach(self, memory, steps, tell):
        """What the production `Attachment` does with a pool. Returns its calls, and the shared
        staging."""
        rank_desc, inner, config = memory.rank_desc, self._inner, self._node.config
        shared = memory.pool, memory.device_progress, memory.ring, memory.fds
        attached = AttachedRank(self._node, rank_desc, 0, *shared, tell)
        calls = Calls(attached, steps, SignalSource(), inner._sends, inner._receives, self._pool)
        shared_staging = self._rank_table.admit(calls)
        inner._sends.table.attach(rank_desc)
        if attached.staged or config.gate.sends or config.pool.host_bytes:
            turn = partial(self._serve_rank, attached.scheduler)
            Thread(self.process, _threads.watch_doorbell(memory.device_progress), turn).wake()
        return calls, shared_staging

    def detach(self, calls, failure=_ENGINE_LOST):
        if calls is not None and calls.attached.id in self._rank_table.served:
            self._rank_table.dismiss(calls, failure)

    def look_up(self, rank_desc, call, answer):
        self._pool.lookup(rank_desc.model, rank_desc.layout, call, answer)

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
        sends.table.tick(self._world.clock.now + self._node.timeouts.wait_seconds)
        attached_ranks, entries = self._rank_table.attached_ranks(), self.index._by_age
        held = {
            "sends": len(sends.table.sends) + len(sends.holdings),
            "receives": len(receives.table.receives) + len(receives.holdings),
            "meetings": len(sends.table.rendezvous_table),
            "wants": sum(map(sends.table.depends_on, sends.outlets)),
            "handles": sum(len(attached.transfers) for attached in attached_ranks),
            "waiting bytes": sum(r.scheduler.standing().waiting_bytes for r in attached_ranks),
            "ring bytes": sum(sum(r.scheduler.ring_bytes()[:2]) for r in attached_ranks),
            "saves and loads": len(self._pool.jobs),
            "entries in use": sum(bool(entry.users or entry.writing) for entry in entries),
            "bytes of no entry": self.index.used_bytes - sum(e.scope.entry_bytes for e in entries),
        }
        return {what: count for what, count in held.items() if count}

    def spare_connections(self):
        files = self._world.kernel.held_by(self.process).values()
        needed = len(self._inner._receives.links) * (1 + self._node.config.connections_per_peer)
        needed += sum(1 + link._data_connections for link in self._inner._port.links.values())
        needed += sum(link._presence is not None for link in self._inner._links())
        return max(sum(isinstance(file, End) for file in files) - needed, 0)

    def dismantle(self):
        """Native objects hold each other until they are closed."""
        self.process.alive = False
        self.process.enter()
        for calls in list(self._rank_table.served.values()):
            self.detach(calls)
        for link in self._inner._links():
            link.break_off(_ENGINE_LOST)
        self._node.workers.stop()

    def _note_pull(self, take, pull, now):
        self.tags_wanted.add(pull.tag)
        take(pull, now)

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
