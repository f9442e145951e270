"""Answers `GET /query`, with which routers that call both sides at once learn the engines' ids."""

import asyncio
import socket
import threading

from aiohttp import web

from kvxferd._core.address import Address


class Bootstrap:
    def __init__(self, listen: str, dp_ranks: range, engine_id: str) -> None:
        address = Address.parse(listen)
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            listener = socket.create_server(address, family=family)
        except OSError as error:
            raise ValueError(f'kvxferd: cannot listen on "bootstrap", {address}: {error}') from None
        self._page = {str(rank): {"engine_id": engine_id, "worker_addr": {}} for rank in dp_ranks}
        self._closed = threading.Event()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, args=[listener], daemon=True, name="kvxferd").start()

    def close(self) -> None:
        if not self._closed.is_set():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._closed.wait(5)

    def _run(self, listener: socket.socket) -> None:
        app = web.Application()
        app.router.add_get("/query", self._query)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        self._loop.run_until_complete(runner.setup())
        self._loop.run_until_complete(web.SockSite(runner, listener).start())
        self._loop.run_forever()
        self._loop.run_until_complete(runner.cleanup())
        self._closed.set()
        self._loop.close()

    async def _query(self, _: web.Request) -> web.Response:
        return web.json_response(self._page)
