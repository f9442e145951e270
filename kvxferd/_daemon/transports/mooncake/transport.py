"""Frames wait in the sender's outbox, from where a helper process of the receiver reads them."""

import asyncio
import contextlib
import os
import socket
import time

from kvxferd import _native
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.config.mooncake import mooncake_settings
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.errors import memory_for
from kvxferd._daemon.runtime.helper import Helper, HelperError
from kvxferd._daemon.runtime.tasks import Tasks
from kvxferd._daemon.transports.base import (
    Abilities,
    Control,
    Endpoint,
    Resources,
    Transport,
    UnavailableError,
)
from kvxferd._memory import new_shared
from kvxferd._wire import explain

_CALL_SECONDS = 10.0
_PROBE_SECONDS = 1.0
_ENGINE = f"{__package__}.transfer_engine"


class MooncakeTransport(Transport):
    title = "Mooncake"
    abilities = Abilities(one_sided=True)

    def __init__(self, name: str, resources: Resources) -> None:
        super().__init__(name, resources)
        config = resources.config
        self.offer = config.mooncake.protocol
        self.why_chosen = f"both daemons have it over {self.offer}"
        self._seconds = resources.heartbeat_seconds
        self._stall_seconds = config.stall_timeout_seconds
        self._settings = mooncake_settings(config) | {"seconds": self._seconds}
        self._server = Helper("the Mooncake server", f"{_ENGINE}:Engine", self._start_server)
        self._reader = Helper("the Mooncake reader", f"{_ENGINE}:Reader", self._start_reader)
        self.helpers = {"server": self._server, "reader": self._reader}
        self._tasks = Tasks()
        self._ticked_at = time.monotonic()

    @staticmethod
    def why_not_automatic(config: Config) -> str | None:
        if not config.mooncake.allow_open_ports:
            return "mooncake.allow_open_ports is false"
        return None if config.mooncake.protocol == "rdma" else "its TCP is slower than ours"

    async def start(self) -> None:
        with memory_for("mooncake.staging_bytes"):
            size = self.resources.config.mooncake.staging_bytes // 2
            self._outbox_fd, outbox = new_shared("Mooncake outbox", size)
            self._inbox_fd, inbox = new_shared("Mooncake inbox", size)
        self._outbox, self._inbox = _native.Outbox(outbox), _native.Inbox(inbox)
        helpers = self.helpers.values()
        for outcome in await asyncio.gather(*(h.start() for h in helpers), return_exceptions=True):
            if outcome is not None:
                await self.close()
                raise UnavailableError(outcome) if isinstance(outcome, HelperError) else outcome
        for helper in helpers:
            helper.keep_running()
        self._tasks.start(self._probe_forever())
        logs.info("Mooncake is ready", protocol=self.offer)

    def tick(self) -> None:
        """Frees the slots that have been held for twice as long as a sound peer or reader needs."""
        before, self._ticked_at = self._ticked_at, time.monotonic()
        if self._ticked_at - before > self._seconds:
            return  # this daemon was stopped, and has yet to read the answers that came meanwhile
        self._outbox.review(2 * self._stall_seconds)
        if self._inbox.review(2 * self._seconds) and self._reader.up.is_set():
            self._reader.end("it is replaced, so that failed reads give their memory back")

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._server.close()
        await self._reader.close()
        os.close(self._outbox_fd)
        os.close(self._inbox_fd)

    def objection(self, offer: str) -> str | None:
        if offer == self.offer:
            return None
        return f"the source has no Mooncake over {self.offer} for this link"

    def open_sending(self, control: Control, offer: str) -> Endpoint:
        return Endpoint(_native.MooncakeTransport(self._outbox, self._inbox))

    open_receiving = open_sending

    async def _probe_forever(self) -> None:
        """Only peers use the server, so nothing else here would notice that it hangs."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            await self._server.up.wait()
            with contextlib.suppress(HelperError):
                await self._server.call(min(_CALL_SECONDS, self._stall_seconds), "place")

    async def _start_server(self) -> None:
        await self._server.launch(memory_fd=self._outbox_fd, **self._settings)
        self._outbox.served_by(*await self._server.call(_CALL_SECONDS, "place"))

    async def _start_reader(self) -> None:
        try:
            ours, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with ours, its:
                fds = {"memory_fd": self._inbox_fd, "requests_fd": its.fileno()}
                await self._reader.launch(**fds, **self._settings)
                self._inbox.use_reader(self.resources.workers, ours.fileno())
        except OSError as error:
            self._reader.end(explain(error))
            raise HelperError(explain(error)) from None
