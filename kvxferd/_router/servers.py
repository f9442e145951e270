"""The engines behind the router: their health, by probes and by answers, and their load."""

import asyncio
import contextlib
import enum
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import aiohttp
from yarl import URL

from kvxferd._core.address import Address
from kvxferd._router.metrics import Metrics

log = logging.getLogger("kvxferd")

_PROBE_SECONDS = 1.0
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
_SLOW_PROBES_MAX = 2
_AVOID_SECONDS = 2.0


class Health(enum.Enum):
    UP = "up"
    SILENT = "silent"  # it may only be slow
    DOWN = "down"


class Server:
    def __init__(self, role: str, url: URL, metrics: Metrics, probed: str) -> None:
        self.role, self.url, self._probed = role, url, probed
        self.health: Health | None = None
        self.load = 0  # requests under way
        self.last_turn = 0
        self.engine_id: str | None = None  # from its last reply as prefill
        self.sends_lists = False  # likewise: whether it sends the KV of every prompt of a list
        self.daemon: Address | None = None  # of SGLang's prefill, from its /server_info
        self.slow_probes = 0  # since it last sent anything
        self.avoided_until: float | None = None  # set from a failure until the next success
        self.unanswered: set[Callable[[], None]] = set()  # each gives up one call
        self._metrics = metrics
        self._labels = {"role": role, "server": str(url.with_user(None))}
        metrics.up.labels(**self._labels).set_function(lambda: self.health is Health.UP)
        metrics.load.labels(**self._labels).set_function(lambda: self.load)

    @property
    def is_suspect(self) -> bool:
        return self.avoided_until is not None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self.load += 1
        try:
            yield
        finally:
            self.load -= 1

    def failed(self, reason: str, problem: str) -> None:
        self._metrics.failures.labels(reason=reason, **self._labels).inc()
        self._log(logging.WARNING, "a call has failed", reason=reason, problem=problem)
        self.suspect()

    def suspect(self) -> None:
        self.avoided_until = time.monotonic() + _AVOID_SECONDS
        self.forget()

    def forget(self) -> None:
        """It may come back beside another daemon."""
        self.engine_id = self.daemon = None

    def succeeded(self) -> None:
        self.avoided_until = None

    def set_health(self, health: Health, problem: str = "") -> None:
        if health is not Health.UP:
            self.forget()
            if health is not self.health:
                self._log(logging.WARNING, f"a server is {health.value}", problem=problem)
        elif health is not self.health:
            self._log(logging.INFO, "a server is up")
            self.succeeded()
        self.health = health

    async def probe(self, session: aiohttp.ClientSession) -> None:
        try:
            async with session.get(self.url / self._probed, timeout=_PROBE_TIMEOUT) as response:
                await response.read()
        except asyncio.TimeoutError:
            self.slow_probes += 1
            if self.slow_probes >= _SLOW_PROBES_MAX:
                self.set_health(Health.SILENT, f"/{self._probed} does not answer")
        except aiohttp.ClientError as error:
            self.set_health(Health.DOWN, str(error))
        else:
            self.slow_probes = 0
            health = Health.UP if response.ok else Health.DOWN
            self.set_health(health, f"/{self._probed} gives {response.status}")

    def _log(self, level: int, message: str, **fields: str) -> None:
        named = {"role": self.role, "url": self._labels["server"]}
        log.log(level, message, extra={"fields": named | fields})


class Servers:
    """Those of one role. A request can do without an `optional` role.

    `probed` is the path that tells whether a server is up.
    """

    def __init__(
        self, role: str, urls: Sequence[str], metrics: Metrics, optional: bool, probed: str
    ) -> None:
        self.all = [Server(role, url, metrics, probed) for url in dict.fromkeys(map(URL, urls))]
        self._optional = optional
        self._turns = itertools.count(1)

    def having(self, health: Health) -> list[Server]:
        return [server for server in self.all if server.health is health]

    def pick(self, tried: Counter[Server], may_test: bool = True) -> Server | None:
        """The least loaded of those that have failed least. Equals take turns.

        With `may_test`, a suspect counts as any other server once its time is up.
        """
        now, servers = time.monotonic(), self.having(Health.UP)

        def is_avoided(server: Server) -> bool:
            return server.avoided_until is not None and (now < server.avoided_until or not may_test)

        if not (servers or self._optional):
            servers = self.having(Health.SILENT)
        if not servers:
            return None
        server = min(servers, key=lambda s: (tried[s], is_avoided(s), s.load, s.last_turn))
        server.last_turn = next(self._turns)
        if server.is_suspect:  # one request at a time finds out whether it works
            server.avoided_until = now + _AVOID_SECONDS
        return server

    async def watch(self, server: Server, session: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            await server.probe(session)
            if server.health is not Health.UP and (self._optional or self.having(Health.UP)):
                for give_up in list(server.unanswered):
                    give_up()
