"""/metrics, /healthz and /readyz. The event loop serves them, so an answer shows that it runs."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

_REQUEST_BYTES_MAX = 16 << 10
_CONNECTIONS_MAX = 64
_REQUEST_SECONDS = 10.0
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_GIVING_WAY_SECONDS = 0.01
_SAMPLES_PER_TURN = 4


class _Samples(list[Sample]):
    """Gives way between samples as they are written out, up to that time."""

    until = 0.0

    def __iter__(self) -> Iterator[Sample]:
        for index, sample in enumerate(super().__iter__()):
            if index % _SAMPLES_PER_TURN == 0 and time.monotonic() < self.until:
                os.sched_yield()
            yield sample


class _GivingWay(Collector):
    """A page takes milliseconds of a core, and an engine that wakes on that core would wait for
    all of them. So it gives way often, until the event loop has waited too long."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        until = time.monotonic() + _GIVING_WAY_SECONDS
        for family in self._registry.collect():
            family.samples = samples = _Samples(family.samples)
            samples.until = until
            yield family


class Probes:
    def __init__(self, registry: CollectorRegistry, state: Callable[[], str]) -> None:
        """`state` is ready, draining or wedged."""
        self._metrics = _GivingWay(registry)
        self._state = state
        self._open: dict[asyncio.StreamWriter, None] = {}

    async def start(self, listener: socket.socket, stack: contextlib.AsyncExitStack) -> None:
        stack.callback(self._close)
        server = await asyncio.start_server(self._serve, sock=listener, limit=_REQUEST_BYTES_MAX)
        stack.callback(server.close)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answers one request and closes."""
        if len(self._open) >= _CONNECTIONS_MAX:
            oldest = next(iter(self._open))  # idle callers must not lock a probe out
            del self._open[oldest]
            oldest.close()
        self._open[writer] = None
        try:
            with contextlib.suppress(
                OSError, EOFError, asyncio.LimitOverrunError, asyncio.TimeoutError
            ):
                head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _REQUEST_SECONDS)
                writer.write(self._respond(head))
        finally:
            self._open.pop(writer, None)
            writer.close()

    def _close(self) -> None:
        for writer in self._open:
            writer.close()

    def _respond(self, head: bytes) -> bytes:
        method, _, rest = head.partition(b" ")
        status, body = self._page(method, rest.partition(b" ")[0].partition(b"?")[0])
        header = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {_CONTENT_TYPE}\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return header.encode() + (b"" if method == b"HEAD" else body)

    def _page(self, method: bytes, path: bytes) -> tuple[HTTPStatus, bytes]:
        if method not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b"use GET\n"
        if path == b"/metrics":
            return HTTPStatus.OK, generate_latest(self._metrics)
        if path in (b"/healthz", b"/readyz"):
            state = self._state()
            if state == "wedged" or (state, path) == ("draining", b"/readyz"):
                return HTTPStatus.SERVICE_UNAVAILABLE, f"{state}\n".encode()
            return HTTPStatus.OK, b"ok\n"
        return HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n"
