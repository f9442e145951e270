"""The router's HTTP server: its routes and limits, its start and its drain."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from kvxferd._core.address import Address
from kvxferd._router.bodies import Body
from kvxferd._router.dispatch import Dispatcher
from kvxferd._router.errors import RouterError
from kvxferd._router.servers import Servers, log

REQUESTS_MAX = 8192
_BODY_SECONDS = 60.0
_CONNECT_SECONDS = 5.0
_KEEP_ALIVE_SECONDS = 4.0  # vLLM closes an idle connection after 5


@dataclass(frozen=True)
class RouterOptions:
    prefill: Sequence[str]
    decode: Sequence[str]
    listen: Address
    body_bytes_max: int
    timeout_seconds: float
    drain_seconds: float


class _Router:
    def __init__(self, options: RouterOptions, session: aiohttp.ClientSession) -> None:
        self._options = options
        self._prefill = Servers("prefill", [URL(url) for url in options.prefill])
        self._decode = Servers("decode", [URL(url) for url in options.decode])
        self.servers = self._prefill.all + self._decode.all
        self._dispatcher = Dispatcher(session, self._prefill, self._decode)
        self._open = 0

    def app(self) -> web.Application:
        app = web.Application(
            middlewares=[self._guard], client_max_size=self._options.body_bytes_max
        )
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_get("/v1/models", self._dispatcher.ask_decode)
        app.router.add_get("/health", self._health)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._open += 1
        try:
            if self._open > REQUESTS_MAX:
                raise RouterError(429, f"the router has {REQUESTS_MAX} requests open")
            return await handler(request)
        except RouterError as error:
            return error.response()
        except web.HTTPException as error:
            routes = "POST /v1/completions, POST /v1/chat/completions and GET /v1/models"
            message = f"{error.reason}: the router serves {routes}"
            return RouterError(error.status, message).response()
        finally:
            self._open -= 1

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._dispatcher.complete(request, Body(await self._read(request)))

    async def _read(self, request: web.Request) -> bytes:
        most = self._options.body_bytes_max
        too_large = RouterError(413, f"the body may have {most} bytes; see --max-body-mib")
        if (request.content_length or 0) > most:
            raise too_large
        try:
            if request.content.is_eof():  # the usual case, which needs no timer
                return await request.read()
            return await asyncio.wait_for(request.read(), _BODY_SECONDS)
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except web.RequestPayloadError:
            raise RouterError(400, "the body's encoding is broken") from None
        except ConnectionError:
            raise RouterError(400, "the connection closed in the middle of the body") from None
        except asyncio.TimeoutError:
            raise RouterError(408, f"the body has not come in {_BODY_SECONDS:g} s") from None

    async def _health(self, _: web.Request) -> web.Response:
        self._prefill.healthy()
        self._decode.healthy()
        return web.Response(text="ok\n")


async def route(options: RouterOptions, stop: asyncio.Event) -> None:
    """Serves until `stop` is set, then drains. Raises OSError if it cannot listen."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(
            sock_connect=_CONNECT_SECONDS, sock_read=options.timeout_seconds
        ),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["Accept-Encoding"],
    ) as session:
        router = _Router(options, session)
        runner = web.AppRunner(
            router.app(),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=options.drain_seconds + 1,
        )
        await runner.setup()
        watchers = []
        try:
            await web.TCPSite(runner, *options.listen, backlog=1024).start()
            await asyncio.gather(*(server.check(session) for server in router.servers))
            watchers = [asyncio.create_task(server.watch(session)) for server in router.servers]
            log.info("ready", extra={"fields": {"listen": Address(*runner.addresses[0][:2])}})
            await stop.wait()
        finally:
            # By itself, aiohttp would wait for its shutdown_timeout twice.
            limit = asyncio.get_running_loop().call_later(options.drain_seconds, _cut_off, runner)
            await runner.cleanup()
            limit.cancel()
            for watcher in watchers:
                watcher.cancel()


def _cut_off(runner: web.AppRunner) -> None:
    """Closing a client's connection cancels its handler, and with that both engines' requests."""
    connections = runner.server.connections if runner.server else []
    if transports := [each.transport for each in connections if each.transport]:
        fields = {"connections": len(transports)}
        log.warning("--drain-seconds has passed: closing what is open", extra={"fields": fields})
    for transport in transports:
        transport.abort()
