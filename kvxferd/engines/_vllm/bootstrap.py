"""Answers `GET /query`, with which routers that call both sides at once learn the engines' ids."""

import asyncio
import threading
from concurrent.futures import Future

from aiohttp import web
from vllm.logger import init_logger

from kvxferd.engines._vllm.options import host_and_port

log = init_logger("vllm.kvxferd")


class Bootstrap:
    def __init__(self, listen: str, dp_ranks: range, engine_id: str) -> None:
        self._address = listen
        self._page = {str(rank): {"engine_id": engine_id, "worker_addr": {}} for rank in dp_ranks}
        self._listening: Future[None] = Future()
        self._closing: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, daemon=True, name="kvxferd")
        self._thread.start()
        try:
            self._listening.result()
        except OSError as error:
            raise ValueError(f'kvxferd: cannot listen on "bootstrap", {listen}: {error}') from None

    def close(self) -> None:
        if not self._closing.done():
            self._closing.set_result(None)
        self._thread.join(5)

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except BaseException as error:
            if self._listening.done():
                log.exception('The "bootstrap" server on %s has stopped', self._address)
            else:
                self._listening.set_exception(error)

    async def _serve(self) -> None:
        app = web.Application()
        app.router.add_get("/query", self._query)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, *host_and_port(self._address)).start()
            self._closing.set_running_or_notify_cancel()
            self._listening.set_result(None)
            await asyncio.wrap_future(self._closing)
        finally:
            await runner.cleanup()

    async def _query(self, _: web.Request) -> web.Response:
        return web.json_response(self._page)
