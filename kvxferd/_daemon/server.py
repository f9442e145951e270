"""Puts the daemon together, runs it, and drains it on SIGTERM."""

import asyncio
import contextlib
import gc
import resource
import secrets
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

import prometheus_client

from kvxferd import _native
from kvxferd._core.address import Address
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import operator as messages
from kvxferd._core.protocol.authentication import NONE
from kvxferd._core.protocol.framing import Refused
from kvxferd._core.protocol.overview import Cancelled, Description, Details
from kvxferd._core.transfer.lifecycle import Life
from kvxferd._daemon import extras
from kvxferd._daemon.config.source import ConfigSource
from kvxferd._daemon.node import Node
from kvxferd._daemon.observe import listings, probes
from kvxferd._daemon.observe.dp_statistics import dp_ranks
from kvxferd._daemon.observe.metrics import Held, Reading
from kvxferd._daemon.observe.waits import Waits
from kvxferd._daemon.observe.watchdog import Watchdog
from kvxferd._daemon.peers.link import PeerLink
from kvxferd._daemon.peers.sending_link import PeerPort
from kvxferd._daemon.prefix.pool import PrefixPool
from kvxferd._daemon.ranks.attached_rank import Holding
from kvxferd._daemon.ranks.attachments import Attachments
from kvxferd._daemon.reload import Reloader
from kvxferd._daemon.runtime import affinity, logs, sockets
from kvxferd._daemon.runtime.process_signals import handle_for_good
from kvxferd._daemon.runtime.supervisor import Supervisor
from kvxferd._daemon.runtime.tasks import watched
from kvxferd._daemon.transfers.cancels import cancel_matching
from kvxferd._daemon.transfers.receives import Receives
from kvxferd._daemon.transfers.sends import Sends
from kvxferd._memory import available_bytes, check_room, host_available_bytes

_VERSION = version("kvxferd")  # now: the package may be upgraded under a running daemon
_GOODBYE_SECONDS = 1.0
_CREDENTIALS_SECONDS = 0.25
_SHUTDOWN = Failure(Reason.SHUTDOWN, "a daemon is shutting down")
# A complete receive or load ends in success whatever is given here; see ReceiveTable.settle.
_RECEIVE_EVENTS = {
    _native.EventKind.COMPLETE: Reason.PROTOCOL,
    _native.EventKind.DAMAGED: Reason.CHECKSUM,
    _native.EventKind.INVALID: Reason.PROTOCOL,
}
_LINK_EVENTS = {
    _native.EventKind.LINK_CLOSED: Reason.PEER_LOST,
    _native.EventKind.LINK_DAMAGED: Reason.CHECKSUM,
}


def serve(source: ConfigSource) -> None:
    """Returns after a drain. Raises StartError if a socket, memory or an extra cannot be had."""
    config, supervisor = source.load(), Supervisor()
    logs.never_block()
    logs.configure(config.log)
    for name, meant in source.misspelt().items():
        logs.warning("ignored an environment variable", name=name, did_you_mean=meant)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    _, files_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files_max, files_max))
    with sockets.memory_for("pool.host_bytes"):
        check_room("prefix pool", config.pool.host_bytes, available_bytes())
    with sockets.memory_for("staging.shared_bytes"):
        check_room("shared staging", config.staging.shared_bytes, available_bytes())
    with sockets.memory_for(
        "staging.ring_bytes"
    ):  # it counts against its engine's cgroup, not ours
        check_room("staging ring", config.staging.ring_bytes, host_available_bytes())
    with contextlib.ExitStack() as stack:
        engines = stack.enter_context(
            sockets.listen_unix(config.socket, config.socket_mode, config.socket_group)
        )
        peers = stack.enter_context(sockets.listen_tcp(config.listen, "listen"))
        pages = stack.enter_context(sockets.listen_tcp(config.metrics.listen, "metrics.listen"))
        affinity.place_memory(config)
        _native.start_unmapper()
        node = Node(config)
        stack.callback(node.own_queues.close)
        stack.callback(node.workers.stop)
        with sockets.memory_for("pool.host_bytes"):
            pool = PrefixPool(node)
        daemon = _Daemon(node, pool, sockets.bound_address(peers))
        gc.freeze()  # the collector need not walk the imports again
        asyncio.run(daemon.run(engines, peers, pages, source, supervisor))


class _Daemon:
    def __init__(self, node: Node, pool: PrefixPool, bound: Address) -> None:
        config = node.config
        self._node = node
        self._address = config.advertise or (
            Address(socket.gethostname(), bound.port) if bound.is_wildcard else bound
        )
        self._local_socket = secrets.token_hex(16) if config.transport in ("auto", "shm") else None
        self._pool = pool
        self._sends = Sends(node)
        self._receives = Receives(node)
        self._port = PeerPort(node, self._sends, self._local_socket)
        self._attachments = Attachments(node, self._sends, self._receives, pool, str(self._address))
        self._stops_asked = 0
        self._crash: BaseException | None = None
        self._watchdog = Watchdog(node.workers, self._attachments.rank_table.attached_ranks)
        self._reloader = Reloader(node, self._attachments.rank_table.attached_ranks)
        self._attachments.operators.details = self._details
        self._attachments.operators.cancel = self._cancel
        self._port.describe = self._describe
        node.metrics.watch(self._reading)

    async def run(
        self,
        engines: socket.socket,
        peers: socket.socket,
        pages: socket.socket,
        source: ConfigSource,
        supervisor: Supervisor,
    ) -> None:
        loop, node, config = asyncio.get_running_loop(), self._node, self._node.config
        self._stop, reload = asyncio.Event(), asyncio.Event()
        loop.set_exception_handler(self._on_bug)
        threading.excepthook = partial(_raise_on, loop)
        handlers = dict.fromkeys((signal.SIGTERM, signal.SIGINT), self._ask_to_stop)
        handle_for_good(handlers | {signal.SIGHUP: reload.set})
        for fd in node.data_plane.descriptors():
            loop.add_reader(fd, self._take_events)
        self._tick()
        async with contextlib.AsyncExitStack() as stack:
            if node.credentials.methods:
                stack.callback((ended := threading.Event()).set)
                threading.Thread(target=self._follow_credentials, args=[ended], daemon=True).start()
            await extras.start(node, self._pool, stack)
            doors = [(engines, self._attachments.adopt), (peers, self._port.adopt)]
            if self._local_socket is not None:
                local = stack.enter_context(sockets.listen_abstract(self._local_socket))
                doors.append((local, self._port.adopt))
            accepting = [watched(sockets.accept_forever(*door)) for door in doors]
            site = probes.Probes(node.metrics.registry, self._state)
            stack.callback(site.close)
            http = await asyncio.start_server(
                site.serve, sock=pages, limit=probes.REQUEST_BYTES_MAX
            )
            stack.callback(http.close)
            supervisor.ready()
            stack.callback(watched(self._watchdog.watch(supervisor)).cancel)
            stack.callback(watched(self._reload_on(reload, source, supervisor)).cancel)
            logs.info(
                "ready",
                socket=config.socket,
                listen=str(sockets.bound_address(peers)),
                advertise=str(self._address),
                authentication=",".join(node.credentials.accepted),
                metrics=str(sockets.bound_address(pages)),
                kernels="/".join(_native.kernels()),
            )
            await self._stop.wait()
            if self._crash is not None:
                raise self._crash
            supervisor.stopping()
            await self._drain()
            for task in accepting:
                task.cancel()
            await asyncio.wait(accepting)
            await self._say_goodbye()
            if self._crash is not None:
                raise self._crash
        logs.info("stopped")

    def _ask_to_stop(self) -> None:
        self._stops_asked += 1
        self._stop.set()

    async def _reload_on(
        self, asked: asyncio.Event, source: ConfigSource, supervisor: Supervisor
    ) -> None:
        while await asked.wait() and not self._stops_asked:
            asked.clear()
            supervisor.reloading()
            await self._reloader.reload(source)
            if not self._stops_asked:
                supervisor.ready(self._reloader.problem)

    def _follow_credentials(self, ended: threading.Event) -> None:
        """In a thread, since their files may lie on a volume that hangs."""
        while not ended.wait(_CREDENTIALS_SECONDS):
            self._node.credentials.tick(time.monotonic())

    def _state(self) -> str:
        return "wedged" if self._watchdog.wedged else "draining" if self._stops_asked else "ready"

    def _on_bug(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """After a fault of our own the tables cannot be trusted. Exiting fails every transfer
        cleanly, and the engines attach to the next daemon."""
        if "handle" in context and "exception" in context:
            self._crash = self._crash or context["exception"]
            self._stop.set()
        loop.default_exception_handler(context)

    async def _drain(self) -> None:
        """Lets open transfers finish, until the time is up or a second signal comes."""
        sends, receives, pool = self._sends.table, self._receives.table, self._pool
        logs.info("draining", transfers=len(sends.sends) + len(receives.receives) + len(pool.jobs))
        pool.refuse_new(_SHUTDOWN)
        sends.refuse_new(_SHUTDOWN)
        receives.refuse_new(_SHUTDOWN)
        await _until(
            lambda: (
                self._stops_asked > 1
                or self._crash is not None
                or not (sends.sends or receives.receives or pool.busy)
            ),
            self._node.config.drain_timeout_seconds,
        )
        sends.fail_all(_SHUTDOWN, time.monotonic())
        receives.fail_all(_SHUTDOWN)
        pool.fail_all(_SHUTDOWN)

    async def _say_goodbye(self) -> None:
        """Closing outright could discard a last acknowledgement that a peer has yet to read."""
        for attachment in list(self._attachments.all):
            attachment.close(_SHUTDOWN)
        for link in self._links():
            link.finish(_SHUTDOWN)
        await _until(lambda: not self._links(), _GOODBYE_SECONDS)
        for link in self._links():
            link.break_off(_SHUTDOWN)

    def _links(self) -> list[PeerLink]:
        return [*self._port.links.values(), *self._receives.links.values()]

    def _take_events(self) -> None:
        for kind, subject, detail in self._node.data_plane.take_events():
            if kind in _RECEIVE_EVENTS:
                failure = Failure(_RECEIVE_EVENTS[kind], detail)
                self._receives.table.settle(subject, failure)
                self._pool.end(subject, failure)
            elif kind == _native.EventKind.SAVED:
                self._pool.saved(subject)
            elif kind == _native.EventKind.PASSED:
                if calls := self._attachments.rank_table.served.get(subject):
                    calls.attached.catch_up()
            elif link := self._port.links.get(subject) or self._receives.links.get(subject):
                link.data_connection_failed(Failure(_LINK_EVENTS[kind], detail))

    def _tick(self) -> None:
        asyncio.get_running_loop().call_later(self._node.tick_seconds, self._tick)
        now = time.monotonic()
        self._attachments.rank_table.tick()
        self._pool.tick(now)
        if self._node.fabric is not None:
            self._node.fabric.tick()
        self._sends.table.tick(now)
        self._receives.table.tick(now)
        for link in self._links():
            link.tick(now)

    def _waits(self) -> Waits:
        links, gated = {link.id: link for link in self._links()}, self._node.config.gate.loads
        return Waits(self._sends, self._receives, self._pool, links, gated)

    async def _cancel(self, call: messages.CancelMatching, uid: int) -> Cancelled:
        served = self._attachments.rank_table.served
        return await cancel_matching(call, uid, self._waits(), served, str(self._address))

    def _describe(self, method: str) -> Description | Refused:
        if method == NONE and self._node.credentials.methods:
            return Refused("it describes its engines only to peers that authenticate")
        rank_descs = listings.rank_descs(self._attachments.rank_table.attached_ranks())
        return Description(str(self._address), rank_descs, self._node.outcomes.failures())

    def _details(self, uid: int) -> Details:
        waits = self._waits()
        transfers = waits.oldest(uid)
        return Details(
            version=_VERSION,
            address=str(self._address),
            state=self._state(),
            reload_problem=self._reloader.problem,
            ranks=listings.ranks(self._attachments.all),
            peers=listings.peers(self._links()),
            transfers=transfers,
            transfers_omitted=len(waits) - len(transfers),
            pool=listings.pool(self._pool.index),
            failures=self._node.outcomes.failures(),
            descriptors=listings.descriptors(),
        )

    def _reading(self) -> Reading:
        sends, receives, rank_table = self._sends, self._receives, self._attachments.rank_table
        attached = [(a.hello, a.source, a.steps) for a in self._attachments.all]
        ranks = [(hello, source, steps) for hello, source, steps in attached if hello and source]
        peers = Counter(("send", link.transport or "") for link in self._port.links.values())
        peers.update(("receive", link.transport or "") for link in receives.links.values())
        return Reading(
            stats=self._node.data_plane.stats(),
            held={
                "send": _held(sends.table.sends, sends.holdings),
                "receive": _held(receives.table.receives, receives.holdings),
                **{
                    direction: _held({id: job.life for id, job in jobs.items()}, jobs)
                    for direction, jobs in self._pool.jobs_by_direction().items()
                },
            },
            peers=peers,
            ranks=len(ranks),
            ranks_in_doubt=sum(h.signals == "external" and s.in_doubt() for h, _, s in ranks),
            wedged_threads=self._watchdog.wedged,
            reload_failed=self._reloader.problem is not None,
            queue_depth=max((source.depth() for _, source, _ in ranks), default=0),
            rings=[r.scheduler.ring_bytes() for r in rank_table.attached_ranks()],
            index=self._pool.index,
            tier=self._pool.tier,
            fabric=self._node.fabric,
            dp_ranks=dp_ranks(rank_table.attached_ranks()),
            dp_moved_before=rank_table.moved_before,
        )


def _raise_on(loop: asyncio.AbstractEventLoop, death: threading.ExceptHookArgs) -> None:
    """Makes a thread's fault the daemon's."""

    def fail() -> None:
        raise RuntimeError(f"a thread has died: {death.thread}") from death.exc_value

    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(fail)


def _held(lives: Mapping[int, Life], holdings: Mapping[int, Holding]) -> Held:
    oldest = next(iter(lives.values()), None)
    age = time.monotonic() - oldest.opened_at if oldest else 0.0
    return Held(len(lives), sum(held.blocks for held in holdings.values()), age)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
