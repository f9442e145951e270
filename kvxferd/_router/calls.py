"""One call to one engine. Cancelling it closes its connection, which aborts the request there."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping

import aiohttp
from aiohttp import web

from kvxferd._router import answers
from kvxferd._router.bodies import Body
from kvxferd._router.errors import RouterError
from kvxferd._router.servers import Health, Server

_NOT_PASSED_ON = {
    *("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect"),
    *("proxy-authorization", "proxy-connection", "host", "date", "server", "accept-encoding"),
    *("content-length", "content-encoding", "x-data-parallel-rank"),
}
_PROBLEM_BYTES_MAX = 300


class ServerError(RouterError):
    """A server has failed before the client has seen anything, so another try may do."""

    def __init__(self, server: Server, reason: str, what: str, problem: str = "") -> None:
        super().__init__(502, f"the {server.role} server {what}")
        self.server, self.reason = server, reason
        self.answer: web.Response | None = None  # the server's own
        server.failed(reason, problem or what)

    def response(self) -> web.Response:
        return super().response() if self.answer is None else self.answer


def passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _NOT_PASSED_ON]


class Call:
    """Counts as the server's load from when it is made until `close`."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        server: Server,
        request: web.Request,
        payload: aiohttp.BytesPayload | None,
        body: Body | None = None,
        path: str | None = None,
    ) -> None:
        """With a `path`, it gets that in place of what the request asks for."""
        self._server, self._request, self._body = server, request, body
        self._path = path
        self._response: aiohttp.ClientResponse | None = None
        self._partial_event = bytearray()
        self._open = contextlib.ExitStack()
        self._open.enter_context(server.working())
        # The whole answer, or a stream as far as its first token.
        self.answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self.answer.add_done_callback(self._answered)
        self._task = asyncio.create_task(self._run(session, payload))
        server.unanswered.add(self._give_up)

    @property
    def status(self) -> int | None:
        """None unless `answer` has a result."""
        done = self.answer.done() and not self.answer.cancelled() and not self.answer.exception()
        return self._response.status if done and self._response is not None else None

    def close(self) -> None:
        self.answer.cancel()
        self._task.cancel()
        self._open.close()

    async def relay(
        self, cached_tokens: Callable[[], Awaitable[int]] | None = None
    ) -> web.StreamResponse:
        """Gives the client this engine's answer, with that count in its usage."""
        data, response = await self.answer, self._response
        assert response is not None
        if response.status == 200:
            self._server.succeeded()

        async def counted(data: bytes, put: Callable[[bytes, int], bytes]) -> bytes:
            if cached_tokens and answers.CACHED_TOKENS.search(data):
                return put(data, cached) if (cached := await cached_tokens()) else data
            return data

        if not _streams(response):
            return _whole(response, await counted(data, answers.with_cached_tokens))
        stream = web.StreamResponse(status=response.status, headers=passed_on(response.headers))
        with contextlib.suppress(ConnectionError):  # the client's
            await stream.prepare(self._request)
            try:
                while data:
                    await stream.write(await counted(data, answers.events_with_cached_tokens))
                    with self._failures():
                        data = await self._events(response)
                    self._refuse_recomputed(data)
                    if (problem := _problem(response, data)) is not None:
                        self._server.failed("error", problem[:_PROBLEM_BYTES_MAX])
            except RouterError as error:
                named = b"event: error\n" if self._request.path == "/v1/messages" else b""
                await stream.write(named + b"data: " + error.json() + answers.EVENT_END)
        return stream

    async def _run(
        self, session: aiohttp.ClientSession, payload: aiohttp.BytesPayload | None
    ) -> None:
        try:
            data = await self._ask(session, payload)
        except Exception as error:  # noqa: BLE001
            if not self.answer.done():
                self.answer.set_exception(error)
        else:
            if not self.answer.done():
                self.answer.set_result(data)

    async def _ask(
        self, session: aiohttp.ClientSession, payload: aiohttp.BytesPayload | None
    ) -> bytes:
        request = self._request
        url = (self._server.url / request.path.lstrip("/")).with_query(request.query)
        method = request.method
        if self._path is not None:
            method, url = "GET", self._server.url / self._path
        headers = [pair for pair in passed_on(request.headers) if pair[0].lower() != "content-type"]
        with self._failures():
            self._response = response = await session.request(
                method, url, data=payload, headers=headers, allow_redirects=False
            )
            self._open.callback(response.release)  # which closes it, unless it was read to its end
            self._server.slow_probes = 0
            data = await (self._first_events(response) if _streams(response) else response.read())
        self._refuse_recomputed(data)
        if (problem := _problem(response, data)) is not None:
            reason = "busy" if response.status in (429, 503) else "error"
            error = ServerError(self._server, reason, "has failed", problem[:_PROBLEM_BYTES_MAX])
            error.answer = _whole(response, data)
            raise error
        return data

    async def _first_events(self, response: aiohttp.ClientResponse) -> bytes:
        held = events = await self._events(response)
        if self._body and self._body.in_background:  # its client needs the id at once, to cancel it
            return held
        while events and answers.only_opens(events):
            held += (events := await self._events(response))
        return held

    async def _events(self, response: aiohttp.ClientResponse) -> bytes:
        """The next whole events, or what is left at the stream's end."""
        unread, end = self._partial_event, -1
        while end < 0 and (data := await response.content.readany()):
            self._server.slow_probes = 0
            unread += data
            end = unread.rfind(answers.EVENT_END, max(0, len(unread) - len(data) - 1))
        events = bytes(unread if end < 0 else unread[: end + len(answers.EVENT_END)])
        del unread[: len(events)]
        return events

    def _refuse_recomputed(self, data: bytes) -> None:
        if answers.RECOMPUTED.search(data) and self._body and not self._body.stops_at_recomputed:
            raise ServerError(self._server, "recomputed", "ran out of blocks and ended the request")

    def _give_up(self) -> None:
        if not self.answer.done():
            self.answer.set_exception(ServerError(self._server, "down", "went down"))

    def _answered(self, answer: asyncio.Future[bytes]) -> None:
        self._server.unanswered.discard(self._give_up)
        if not answer.cancelled():
            answer.exception()  # so that asyncio does not log one that nobody awaits

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        server = self._server
        try:
            yield
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            server.set_health(Health.DOWN, str(error))
            raise ServerError(server, "unreachable", "cannot be reached", str(error)) from None
        except asyncio.TimeoutError:  # the operator's own limit, so there is no other try
            server.failed("timeout", "--timeout-seconds has passed")
            raise RouterError(
                504, f"the {server.role} server has been silent for too long"
            ) from None
        except aiohttp.ClientError as error:
            raise ServerError(server, "broke_off", "broke off", str(error)) from None


def _streams(response: aiohttp.ClientResponse) -> bool:
    return response.content_type == "text/event-stream"


def _whole(response: aiohttp.ClientResponse, data: bytes) -> web.Response:
    return web.Response(status=response.status, headers=passed_on(response.headers), body=data)


def _problem(response: aiohttp.ClientResponse, data: bytes) -> str | None:
    """What went wrong, if another server might have done better."""
    if response.status == 429 or (response.status >= 500 and response.status != 501):
        return f"{response.status} {data[:_PROBLEM_BYTES_MAX].decode(errors='replace')}"
    if answers.ABORTED.search(data):
        return "the engine aborted the request"
    return answers.stream_error(data) if _streams(response) else None
