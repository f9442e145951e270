"""The daemon's process: opens its sockets, runs it, and drains it on SIGTERM."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import threading
import time
from functools import partial
from typing import Any, NamedTuple

import prometheus_client

from kvxferd import _native
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.config.source import ConfigSource
from kvxferd._daemon.daemon import Daemon
from kvxferd._daemon.observe import metrics, probes
from kvxferd._daemon.observe.commands import Commands
from kvxferd._daemon.peers.auth.credentials import Credentials
from kvxferd._daemon.ranks.own_queues import OwnQueues
from kvxferd._daemon.reload import Reloader
from kvxferd._daemon.runtime import affinity, logs, sockets
from kvxferd._daemon.runtime.errors import memory_for
from kvxferd._daemon.runtime.process_signals import handle_for_good
from kvxferd._daemon.runtime.supervisor import Supervisor
from kvxferd._daemon.runtime.tasks import watched
from kvxferd._memory import available_bytes, check_room, host_available_bytes

_CREDENTIALS_SECONDS = 0.25
# A request has some 40 objects, which its end frees. So a burst of 500 needs no collection.
_YOUNG_OBJECTS_MAX = 20_000


class _Listeners(NamedTuple):
    clients: socket.socket
    peers: socket.socket
    metrics: socket.socket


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
    _check_memory(config)
    with contextlib.ExitStack() as stack:
        unix = sockets.listen_unix(config.socket, config.socket_mode, config.socket_group)
        listeners = _Listeners(
            stack.enter_context(unix),
            stack.enter_context(sockets.listen_tcp(config.listen, "listen")),
            stack.enter_context(sockets.listen_tcp(config.metrics.listen, "metrics.listen")),
        )
        affinity.place_memory(config)
        _native.start_unmapper()
        own_queues = stack.enter_context(contextlib.closing(OwnQueues(config.socket)))
        daemon = Daemon(config, sockets.bound_address(listeners.peers), own_queues)
        stack.callback(daemon.workers.stop)
        gc.freeze()  # the collector need not walk the imports again
        gc.set_threshold(_YOUNG_OBJECTS_MAX)
        asyncio.run(_run(daemon, listeners, source, supervisor))


def _check_memory(config: Config) -> None:
    with memory_for("pool.host_bytes"):
        check_room("prefix pool", config.pool.host_bytes, available_bytes())
    with memory_for("staging.shared_bytes"):
        check_room("shared staging", config.staging.shared_bytes, available_bytes())
    with memory_for("staging.ring_bytes"):  # it counts against its engine's cgroup
        check_room("staging ring", config.staging.ring_bytes, host_available_bytes())


async def _run(
    daemon: Daemon, listeners: _Listeners, source: ConfigSource, supervisor: Supervisor
) -> None:
    loop, config = asyncio.get_running_loop(), daemon.config
    stop, reloader = _Stop(), Reloader(daemon, source, supervisor)
    loop.set_exception_handler(stop.on_bug)
    threading.excepthook = partial(_raise_on, loop)
    handlers = dict.fromkeys((signal.SIGTERM, signal.SIGINT), stop.ask)
    handle_for_good(handlers | {signal.SIGHUP: reloader.asked.set})
    for fd in daemon.data_plane.descriptors():
        loop.add_reader(fd, daemon.take_events)
    daemon.tick()
    async with contextlib.AsyncExitStack() as stack:
        if daemon.credentials.methods:
            stack.callback((ended := threading.Event()).set)
            follow = partial(_follow_credentials, daemon.credentials, ended)
            threading.Thread(target=follow, daemon=True).start()
        await daemon.transports.start(stack)
        await daemon.pool.start(config, stack)
        adopt_client = partial(daemon.clients.adopt, on_command=Commands(daemon).serve)
        accepting = [
            watched(sockets.accept_forever(listeners.clients, adopt_client)),
            watched(sockets.accept_forever(listeners.peers, daemon.peers.adopt)),
        ]
        for address in daemon.transports.local_addresses():
            local = stack.enter_context(sockets.listen_abstract(address))
            accepting.append(watched(sockets.accept_forever(local, daemon.peers.adopt)))
        pages = probes.Probes(metrics.registry(daemon), lambda: daemon.state)
        await pages.start(listeners.metrics, stack)
        supervisor.ready()
        stack.callback(watched(daemon.watchdog.watch(supervisor)).cancel)
        stack.callback(watched(reloader.run()).cancel)
        logs.info(
            "ready",
            socket=config.socket,
            listen=str(sockets.bound_address(listeners.peers)),
            advertise=daemon.address,
            authentication=",".join(daemon.credentials.accepted),
            metrics=str(sockets.bound_address(listeners.metrics)),
            kernels="/".join(_native.kernels()),
        )
        await stop.due.wait()
        stop.raise_bug()
        supervisor.stopping()
        await daemon.drain(lambda: stop.at_once)
        for task in accepting:
            task.cancel()
        await asyncio.wait(accepting)
        await daemon.say_goodbye()
        stop.raise_bug()
    logs.info("stopped")


class _Stop:
    """A first signal starts the drain. A second one, or a bug, cuts it short."""

    def __init__(self) -> None:
        self.due = asyncio.Event()
        self.at_once = False
        self._bug: BaseException | None = None

    def ask(self) -> None:
        self.at_once = self.due.is_set()
        self.due.set()

    def on_bug(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """After a fault of our own the tables cannot be trusted. Exiting fails every transfer
        cleanly, and the engines attach to the next daemon."""
        if "handle" in context and "exception" in context:
            self._bug, self.at_once = self._bug or context["exception"], True
            self.due.set()
        loop.default_exception_handler(context)

    def raise_bug(self) -> None:
        if self._bug is not None:
            raise self._bug


def _raise_on(loop: asyncio.AbstractEventLoop, death: threading.ExceptHookArgs) -> None:
    """Makes a thread's fault the daemon's."""

    def fail() -> None:
        raise RuntimeError(f"a thread has died: {death.thread}") from death.exc_value

    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(fail)


def _follow_credentials(credentials: Credentials, ended: threading.Event) -> None:
    """In a thread, since their files may lie on a volume that hangs."""
    while not ended.wait(_CREDENTIALS_SECONDS):
        credentials.tick(time.monotonic())
