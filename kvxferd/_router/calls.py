"""One call to one engine. Cancelling it closes its connection, which aborts the request there."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping

import aiohttp
from aiohttp import web

from kvxferd._router.errors import RouterError
from kvxferd._router.servers import Server

_NOT_PASSED_ON = {
    *("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect"),
    *("proxy-authorization", "proxy-connection", "host", "date", "server", "accept-encoding"),
    *("content-length", "content-encoding", "x-data-parallel-rank"),
}


class NoAnswerError(RouterError):
    """The connection failed before any answer, so another try may do."""


def passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _NOT_PASSED_ON]


class Call:
    """Counts as the server's load from when it is made until `close`."""

    def __init__(
        self, session: aiohttp.ClientSession, server: Server, request: web.Request, body: bytes
    ) -> None:
        self.server = server
        self._response: aiohttp.ClientResponse | None = None
        self._open = contextlib.ExitStack()
        self._open.enter_context(server.working())
        # The whole answer, or the first event of a stream.
        self.answer = asyncio.create_task(self._request(session, request, body))
        self.answer.add_done_callback(lambda task: task.cancelled() or task.exception())

    @property
    def ok(self) -> bool:
        return self._response is not None and self._response.status == 200

    def close(self) -> None:
        self.answer.cancel()
        self._open.close()

    async def relay(self, request: web.Request) -> web.StreamResponse:
        """Gives the client this engine's answer, whatever its status."""
        data, response = await self.answer, self._response
        assert response is not None
        status, headers = response.status, passed_on(response.headers)
        if not _streams(response):
            return web.Response(status=status, headers=headers, body=data)
        stream = web.StreamResponse(status=status, headers=headers)
        with contextlib.suppress(ConnectionError):  # the client's
            await stream.prepare(request)
            try:
                while data:
                    await stream.write(data)
                    with self._failures():
                        data = await response.content.readany()
            except RouterError as error:
                await stream.write(b"\n\ndata: " + error.json() + b"\n\n")
        return stream

    async def _request(
        self, session: aiohttp.ClientSession, request: web.Request, body: bytes
    ) -> bytes:
        url = self.server.url / request.path.lstrip("/")
        headers = [pair for pair in passed_on(request.headers) if pair[0].lower() != "content-type"]
        headers.append(("Content-Type", "application/json"))
        with self._failures():
            self._response = response = await session.request(
                request.method, url, data=body or None, headers=headers, allow_redirects=False
            )
            self._open.callback(response.release)  # which closes it, unless it was read to its end
            return await (response.content.readany() if _streams(response) else response.read())

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        role = self.server.role
        try:
            yield
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            self.server.set_health(str(error))
            raise NoAnswerError(502, f"the {role} server cannot be reached") from None
        except asyncio.TimeoutError:
            raise RouterError(504, f"the {role} server has been silent for too long") from None
        except aiohttp.ClientError:
            kind = NoAnswerError if self._response is None else RouterError
            raise kind(502, f"the {role} server broke off") from None


def _streams(response: aiohttp.ClientResponse) -> bool:
    return response.content_type == "text/event-stream"
