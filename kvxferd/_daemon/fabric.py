"""The Mooncake transport's share of the daemon: its staging memory and its two helpers."""

import asyncio
import contextlib
import os
import socket
import time
from typing import Any

from kvxferd import _native
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.runtime.helper import Helper, HelperError
from kvxferd._daemon.runtime.tasks import Tasks
from kvxferd._memory import new_shared
from kvxferd._wire import explain

_CALL_SECONDS = 10.0
_PROBE_SECONDS = 1.0


class Fabric:
    def __init__(self, config: Config, workers: _native.Workers, timeout_seconds: float) -> None:
        """Raises MemoryError."""
        self.protocol = config.mooncake.protocol
        self._workers = workers
        self._seconds, self._stall_seconds = timeout_seconds, config.stall_timeout_seconds
        self._settings = mooncake_settings(config) | {"seconds": timeout_seconds}
        size = config.mooncake.staging_bytes // 2
        self._outbox_fd, memory = new_shared("Mooncake outbox", size)
        self.outbox = _native.Outbox(memory)
        self._inbox_fd, memory = new_shared("Mooncake inbox", size)
        self.inbox = _native.Inbox(memory)
        self.server = Helper("the Mooncake server", "mooncake_engine:Engine", self._start_server)
        self.reader = Helper("the Mooncake reader", "mooncake_engine:Reader", self._start_reader)
        self._tasks = Tasks()
        self._ticked_at = time.monotonic()

    async def start(self) -> None:
        """Raises HelperError."""
        helpers = self.server, self.reader
        for outcome in await asyncio.gather(*(h.start() for h in helpers), return_exceptions=True):
            if outcome is not None:
                await self.close()
                raise outcome
        for helper in helpers:
            helper.keep_running()
        self._tasks.start(self._probe_forever())

    def tick(self) -> None:
        """After twice the times in which a transfer fails, and a sound reader gives up a read."""
        before, self._ticked_at = self._ticked_at, time.monotonic()
        if self._ticked_at - before > self._seconds:
            return  # this daemon was stopped, and has yet to read the answers that came meanwhile
        self.outbox.review(2 * self._stall_seconds)
        if self.inbox.review(2 * self._seconds) and self.reader.up.is_set():
            self.reader.end("it is replaced, so that failed reads give their memory back")

    async def close(self) -> None:
        await self._tasks.cancel()
        await self.server.close()
        await self.reader.close()
        os.close(self._outbox_fd)
        os.close(self._inbox_fd)

    async def _probe_forever(self) -> None:
        """Only peers use the server, so nothing else here would notice that it hangs."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            await self.server.up.wait()
            with contextlib.suppress(HelperError):
                await self.server.call(min(_CALL_SECONDS, self._stall_seconds), "place")

    async def _start_server(self) -> None:
        await self.server.launch(memory_fd=self._outbox_fd, **self._settings)
        self.outbox.served_by(*await self.server.call(_CALL_SECONDS, "place"))

    async def _start_reader(self) -> None:
        try:
            ours, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with ours, its:
                fds = {"memory_fd": self._inbox_fd, "orders_fd": its.fileno()}
                await self.reader.launch(**fds, **self._settings)
                self.inbox.use_reader(self._workers, ours.fileno())
        except OSError as error:
            self.reader.end(explain(error))
            raise HelperError(explain(error)) from None


def mooncake_settings(config: Config) -> dict[str, Any]:
    """Those that the transport and the store have in common."""
    ours, dialled = config.mooncake, config.advertise or config.listen
    # Over RDMA a reader is dialled too, although its daemon may listen on loopback alone.
    unnamed = dialled.is_wildcard or (dialled.is_loopback and ours.protocol == "rdma")
    host = ours.host or (socket.gethostname() if unnamed else dialled.host)
    return {"host": host, "protocol": ours.protocol, "devices": ours.devices}
