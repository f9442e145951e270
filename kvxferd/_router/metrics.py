"""The router's Prometheus metrics; docs/router.md explains each."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge
from prometheus_client import generate_latest as render


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        server = "role", "server"
        self.requests = self._counter("requests", "Requests answered", "route", "status")
        self.tries = self._counter("tries", "Tries of requests, by who was called", "flow")
        self.failures = self._counter("failures", "Calls that failed", *server, "reason")
        self.up = self._gauge("server_up", "1 while the server's /health answers", *server)
        self.load = self._gauge("server_requests", "Calls that are open", *server)

    async def page(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=render(self._registry), headers=headers)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"kvxferd_router_{name}", text, labels, registry=self._registry)

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"kvxferd_router_{name}", text, labels, registry=self._registry)
