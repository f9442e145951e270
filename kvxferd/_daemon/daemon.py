"""Puts the daemon's parts together, and passes the data plane's events and the clock on to them."""

import asyncio
import heapq
import itertools
import socket
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial

from kvxferd import _native
from kvxferd._core.address import Address
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol.authentication import NONE
from kvxferd._core.protocol.framing import Refused
from kvxferd._core.protocol.overview import Description
from kvxferd._core.transfer.lifecycle import Timeouts
from kvxferd._daemon.clients.connections import ClientPort
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.peers.auth.credentials import Credentials
from kvxferd._daemon.peers.link import LinkContext, PeerLink
from kvxferd._daemon.peers.port import PeerPort
from kvxferd._daemon.peers.receiving_link import ReceivingLink
from kvxferd._daemon.prefix.pool import PrefixPool
from kvxferd._daemon.ranks.attached_rank import Transfer
from kvxferd._daemon.ranks.own_queues import OwnQueues
from kvxferd._daemon.ranks.rank_table import RankTable
from kvxferd._daemon.runtime import data_threads, logs
from kvxferd._daemon.runtime.affinity import chosen_cpus, threads_on
from kvxferd._daemon.runtime.watchdog import Watchdog
from kvxferd._daemon.transfers.device_copiers import DeviceCopiers
from kvxferd._daemon.transfers.outcomes import Outcomes
from kvxferd._daemon.transfers.receives import Receives
from kvxferd._daemon.transfers.sends import Sends
from kvxferd._daemon.transports.base import Resources
from kvxferd._daemon.transports.selection import Transports

SHUTDOWN = Failure(Reason.SHUTDOWN, "a daemon is shutting down")
_GOODBYE_SECONDS = 1.0
_Event = _native.EventKind
_BAD_FRAMES = {_Event.DAMAGED: Reason.CHECKSUM, _Event.INVALID: Reason.PROTOCOL}
_BROKEN_LINKS = {_Event.LINK_CLOSED: Reason.PEER_LOST, _Event.LINK_DAMAGED: Reason.CHECKSUM}


class Daemon:
    def __init__(self, config: Config, bound: Address, own_queues: OwnQueues) -> None:
        """Raises StartError. Otherwise the caller must stop `workers` in the end."""
        self.config = config  # a reload replaces it
        self.reload_problem: str | None = None
        self.draining = False
        own = Address(socket.gethostname(), bound.port) if bound.is_wildcard else bound
        self.address = str(config.advertise or own)
        self.credentials = Credentials(config)

        ids = itertools.count(1)  # of transfers, links and attached ranks; none is used twice
        timeouts = Timeouts(config.stall_timeout_seconds, config.wait_timeout_seconds)
        heartbeat = min(config.heartbeat_timeout_seconds, timeouts.stall_seconds)
        self.tick_seconds = min(min(timeouts) / 10, heartbeat / 20, 0.25)
        cpus = chosen_cpus(config)
        self.outcomes = Outcomes()
        self.pool = PrefixPool(
            config.pool.host_bytes, ids, timeouts, self.outcomes, self.take_events
        )
        self.data_plane = _native.DataPlane(*_rates(config), config.dp.sizing == "auto")
        self._cpus, self._cpu_count = cpus, data_threads.usable_cpus(cpus)
        with threads_on(cpus):
            self.workers = _native.Workers(data_threads.data_threads(config, 0, self._cpu_count))
        self.ranks = RankTable(config, self.data_plane, cpus, ids, self._grow_workers)
        self.transports = Transports(
            Resources(
                config, self.data_plane, self.workers, heartbeat, ids, self.ranks.by_id.values
            )
        )
        self.link_context = links = LinkContext(
            ids=ids,
            config=lambda: self.config,
            credentials=self.credentials,
            transports=self.transports,
            data_plane=self.data_plane,
            workers=self.workers,
            connections_per_peer=self._connections_per_peer,
            heartbeat_seconds=heartbeat,
            stall_seconds=timeouts.stall_seconds,
            tick_seconds=self.tick_seconds,
        )

        self.sends = Sends(ids, timeouts, self.outcomes, self.ranks)
        self.receives = Receives(ids, timeouts, self.outcomes, partial(ReceivingLink, links))
        self.receives.allow(config.allowed_sources)
        self.peers = PeerPort(links, self.sends, self._describe)
        parts = self.ranks, self.sends, self.receives, self.pool
        self.clients = ClientPort(
            lambda: self.config, self.address, self.data_plane, own_queues, *parts
        )
        self.watchdog = Watchdog(self._poke_threads)
        self._copiers = DeviceCopiers(self.receives, timeouts.stall_seconds, heartbeat)

    @property
    def state(self) -> str:
        return "wedged" if self.watchdog.wedged else "draining" if self.draining else "ready"

    def links(self) -> dict[int, PeerLink]:
        return {**self.sends.links, **self.receives.links}

    def transfers(self) -> Iterator[Transfer]:
        """Those that are open now, oldest first."""
        tables = self.sends.transfers, self.receives.transfers, self.pool.transfers
        lists: list[list[Transfer]] = [list(table.values()) for table in tables]
        return heapq.merge(*lists, key=lambda transfer: transfer.record.opened_at)

    def transfer_count(self) -> int:
        return len(self.sends.transfers) + len(self.receives.transfers) + len(self.pool.transfers)

    def take_events(self) -> None:
        """Call it when a descriptor of the data plane is readable."""
        completed, others = self.data_plane.take_events()
        for id in completed:
            if id in self.receives.transfers:
                self.receives.table.complete(id)
            else:
                self.pool.end(id, None)
        for kind, id, detail in others:
            if kind == _Event.SAVED:
                self.pool.saved(id)
            elif kind == _Event.PASSED:
                if attached := self.ranks.by_id.get(id):
                    attached.catch_up()
                    self._copiers.ask_again_if_resumed(attached)
            elif kind == _Event.ROUTE_FAILED:
                self.transports.route_failed(id, detail)
            elif kind in _BAD_FRAMES:
                if transfer := self.receives.transfers.get(id) or self.pool.transfers.get(id):
                    transfer.cancel(Failure(_BAD_FRAMES[kind], detail))
            elif link := self.sends.links.get(id) or self.receives.links.get(id):
                link.data_connection_failed(Failure(_BROKEN_LINKS[kind], detail))

    def tick(self) -> None:
        """Checks every deadline, now and again after each `tick_seconds`."""
        asyncio.get_running_loop().call_later(self.tick_seconds, self.tick)
        now = time.monotonic()
        self.outcomes.tick(now)
        self.ranks.dp_groups.tick()
        for source in self.clients.signal_sources():
            source.tick()
        for attached in self.ranks:
            if attached.staged and attached.transfers:
                self._copiers.check(attached, now)
        self.pool.tick(now)
        self.transports.tick()
        self.sends.table.tick(now)
        self.receives.table.tick(now)
        for link in self.links().values():
            link.tick(now)

    def reconfigure(self, config: Config) -> None:
        """Only the keys that a reload may change can differ."""
        self.config = config
        self.data_plane.set_rates(*_rates(config))
        self.ranks.set_gate(config.gate)
        for link in self.links().values():
            link.reconfigure()
        self.receives.allow(config.allowed_sources)

    async def drain(self, cut_short: Callable[[], bool]) -> None:
        """Refuses new transfers and lets open ones finish, until the time is up."""
        sends, receives, pool = self.sends.table, self.receives.table, self.pool
        self.draining = True
        logs.info("draining", transfers=self.transfer_count())
        sends.refusal = receives.refusal = pool.refusal = SHUTDOWN
        await _until(
            lambda: cut_short() or not (sends.sends or receives.receives or pool.busy),
            self.config.drain_timeout_seconds,
        )
        sends.fail_all(SHUTDOWN, time.monotonic())
        for transfer in self.transfers():
            transfer.cancel(SHUTDOWN)

    async def say_goodbye(self) -> None:
        """Closing outright could discard a last acknowledgement that a peer has yet to read."""
        self.clients.close(SHUTDOWN)
        for link in self.links().values():
            link.finish(SHUTDOWN)
        await _until(lambda: not self.links(), _GOODBYE_SECONDS)
        for link in self.links().values():
            link.break_off(SHUTDOWN)

    def _describe(self, method: str) -> Description | Refused:
        """For a peer's `kvxferd doctor`, which has authenticated by that method."""
        if method == NONE and self.credentials.methods:
            return Refused("it describes its engines only to peers that authenticate")
        return Description(self.address, self.ranks.engines(), self.outcomes.failures())

    def _grow_workers(self, ranks: int) -> None:
        """Threads stay when ranks leave. One that has no work costs nothing."""
        try:
            with threads_on(self._cpus):
                self.workers.grow(data_threads.data_threads(self.config, ranks, self._cpu_count))
        except (OSError, RuntimeError) as error:
            logs.warning("going on with fewer data threads", count=len(self.workers), detail=error)

    def _connections_per_peer(self) -> int:
        ranks = len(self.ranks.by_id)
        return data_threads.connections_per_peer(self.config, ranks, len(self.workers))

    def _poke_threads(self) -> dict[Hashable, int]:
        rounds: dict[Hashable, int] = {("data", i): n for i, n in enumerate(self.workers.poke())}
        return rounds | {("rank", attached.id): attached.thread.poke() for attached in self.ranks}


def _rates(config: Config) -> tuple[int, int]:
    return config.send_rate_bytes_per_second, config.pool.load_rate_bytes_per_second


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
