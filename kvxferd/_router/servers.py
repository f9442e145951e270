"""The engines behind the router: which are healthy, and how loaded."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import aiohttp
from yarl import URL

from kvxferd._router.errors import RouterError

log = logging.getLogger("kvxferd")

_CHECK_SECONDS = 1.0
_CHECK_TIMEOUT = aiohttp.ClientTimeout(total=5)


@dataclass(eq=False)
class Server:
    role: str
    url: URL
    healthy: bool | None = None
    load: int = 0  # requests under way
    last_turn: int = 0
    engine_id: str | None = None  # from its last reply as prefill

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self.load += 1
        try:
            yield
        finally:
            self.load -= 1

    def set_health(self, problem: str | None) -> None:
        if self.healthy != (problem is None):
            fields = {"role": self.role, "url": str(self.url)}
            if problem is None:
                log.info("a server is up", extra={"fields": fields})
            else:
                log.warning("a server is down", extra={"fields": fields | {"problem": problem}})
        self.healthy = problem is None
        if not self.healthy:
            self.engine_id = None  # it may come back beside another daemon

    async def check(self, session: aiohttp.ClientSession) -> None:
        try:
            async with session.get(self.url / "health", timeout=_CHECK_TIMEOUT) as response:
                await response.read()
                self.set_health(None if response.ok else f"/health gives {response.status}")
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            self.set_health(str(error) or "/health does not answer")

    async def watch(self, session: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            await self.check(session)


class Servers:
    """Those of one role."""

    def __init__(self, role: str, urls: Sequence[URL]) -> None:
        self._role = role
        self.all = [Server(role, url) for url in dict.fromkeys(urls)]
        self._turns = itertools.count(1)

    def healthy(self) -> list[Server]:
        if healthy := [server for server in self.all if server.healthy]:
            return healthy
        raise RouterError(503, f"no {self._role} server is healthy")

    def pick(self) -> Server:
        """The least loaded. Equals take turns."""
        server = min(self.healthy(), key=lambda server: (server.load, server.last_turn))
        server.last_turn = next(self._turns)
        return server
