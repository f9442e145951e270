"""The router's HTTP server: its routes and limits, its start and its drain."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from kvxferd._core.address import Address
from kvxferd._router import routes, sglang
from kvxferd._router.bodies import Body
from kvxferd._router.dispatch import Dispatch, Fleet, none_healthy
from kvxferd._router.errors import RouterError
from kvxferd._router.metrics import Metrics
from kvxferd._router.servers import Health, Servers, log

REQUESTS_MAX = 8192
_OWN_ROUTES = "/health", "/metrics"
_BODY_SECONDS = 60.0
_CONNECT_SECONDS = 5.0
_KEEP_ALIVE_SECONDS = 4.0  # an engine closes an idle connection after 5


@dataclass(frozen=True)
class RouterOptions:
    prefill: Sequence[str]
    decode: Sequence[str]
    listen: Address
    body_bytes_max: int
    timeout_seconds: float
    drain_seconds: float
    engine: str = "vllm"  # or "sglang"


class _Router:
    def __init__(self, options: RouterOptions, fleet: Fleet) -> None:
        self._options, self._fleet = options, fleet
        self._open = 0
        self._is_sglang = options.engine == "sglang"

    def app(self) -> web.Application:
        app = web.Application(
            middlewares=[self._guard], client_max_size=self._options.body_bytes_max
        )
        table: list[tuple[str, str, Handler]]
        if self._is_sglang:
            table = [("POST", path, self._generate_in_sglang) for path in routes.SGLANG_GENERATING]
        else:
            table = [("POST", path, self._generate) for path in routes.GENERATING]
            table += [(method, path, self._find_stored) for method, path in routes.STORED.items()]
        for method, paths in (
            routes.SGLANG_PASSED_ON if self._is_sglang else routes.PASSED_ON
        ).items():
            table += [(method, path, self._pass_on) for path in paths]
        table += [("OPTIONS", path, self._pass_on) for path in {path for _, path, _ in table}]
        app.add_routes(web.route(*each) for each in table)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._fleet.metrics.page)
        app.on_response_prepare.append(self._count)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._open += 1
        try:
            if self._open > REQUESTS_MAX and request.path not in _OWN_ROUTES:
                raise RouterError(429, f"the router has {REQUESTS_MAX} requests open")
            return await handler(request)
        except RouterError as error:
            return error.response()
        except web.HTTPException as error:
            engine = "SGLang" if self._is_sglang else "vLLM"
            message = f"{error.reason}: the router serves only {engine}'s inference routes"
            return RouterError(error.status, f"{message}, such as POST /v1/completions").response()
        finally:
            self._open -= 1

    async def _count(self, request: web.Request, response: web.StreamResponse) -> None:
        if request.path not in _OWN_ROUTES:
            resource = request.match_info.route.resource
            route = "other" if resource is None else resource.canonical
            self._fleet.metrics.requests.labels(route, response.status).inc()

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = Body(await self._read(request), routes.GENERATING[request.path])
        dispatch = Dispatch(self._fleet, request, body)
        return await (dispatch.find_stored() if body.continues else dispatch.run())

    async def _generate_in_sglang(self, request: web.Request) -> web.StreamResponse:
        return await sglang.dispatch(self._fleet, request, Body(await self._read(request)))

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        return await Dispatch(self._fleet, request, await self._read(request)).run()

    async def _find_stored(self, request: web.Request) -> web.StreamResponse:
        return await Dispatch(self._fleet, request, b"").find_stored()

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
        if not self._fleet.decode.having(Health.UP):
            raise none_healthy("decode")
        if self._is_sglang and not self._fleet.prefill.having(Health.UP):
            raise none_healthy("prefill")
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
        metrics = Metrics()
        is_vllm = options.engine == "vllm"
        probed = "health" if is_vllm else "ready"  # SGLang's /health generates a token
        prefill = Servers("prefill", options.prefill, metrics, is_vllm, probed)
        decode = Servers("decode", options.decode, metrics, False, probed)
        servers = [(role, server) for role in (prefill, decode) for server in role.all]
        runner = web.AppRunner(
            _Router(options, Fleet(session, prefill, decode, metrics)).app(),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=options.drain_seconds + 1,
        )
        await runner.setup()
        watchers = []
        try:
            await web.TCPSite(runner, *options.listen, backlog=1024).start()
            await asyncio.gather(*(server.probe(session) for _, server in servers))
            watchers = [asyncio.create_task(role.watch(each, session)) for role, each in servers]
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
