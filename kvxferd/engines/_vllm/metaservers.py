"""Calls back vllm-ascend's layerwise proxy, which calls prefill only once decode has asked it to.

The proxy gives prefill the posted object as its params, once each prompt of a list has posted one.
It answers when prefill has, and never says which server that was. So decode dials them all.
"""

import asyncio
import reprlib
import threading
from collections import OrderedDict, deque
from concurrent.futures import Future
from typing import Any

import aiohttp

from kvxferd.engines._vllm import params, request_ids
from kvxferd.engines._vllm.options import Options

_CALLS_MAX = 512  # each has a connection until its prefill ends
_FAILED_LISTS_MAX = 4096
_TIMEOUT = aiohttp.ClientTimeout(total=3600, connect=5)
_LINGER_SECONDS = 5  # after its request's end, since the other prompts of a list need the call too


def is_asked_for(given: Any) -> bool:
    if not isinstance(given, dict) or given.get("remote_engine_id") is not None:
        return False
    return "metaserver" in given and given.get("do_remote_prefill") is True


class Metaservers:
    """The scheduler's thread calls every public method, and only `close` waits."""

    def __init__(self, options: Options) -> None:
        self._urls = [f"http://{proxy}/v1/metaserver" for proxy in options.layerwise_proxies]
        self._engine_id = params.engine_id(options.layerwise_sources)
        self._calls: dict[str, Future[None]] = {}  # by vLLM's id, for unfinished requests
        self._failures: deque[tuple[str, Future[None]]] = deque()
        self._failed_lists: OrderedDict[str, str] = OrderedDict()  # the cause, by transfer id
        self._open = 0
        self._loop: asyncio.AbstractEventLoop | None = None

    def completed(self, given: dict[str, Any], request_id: str) -> dict[str, Any]:
        """The params that another router would have given. Raises ValueError with the cause."""
        if given["metaserver"] not in self._urls:
            raise ValueError(
                f"metaserver {reprlib.repr(given['metaserver'])} is not a layerwise proxy that "
                f"this server may call. List its host:port in the connector's layerwise_proxies"
            )
        id = _transfer_id(request_id)
        return given | params.for_decode(id, self._engine_id, id)

    def call(self, url: str, request_id: str) -> None:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(
                target=self._loop.run_forever, daemon=True, name="kvxferd"
            )
            self._thread.start()

        def ended(call: Future[None]) -> None:
            if not call.cancelled() and call.exception():
                self._failures.append((request_id, call))

        cause = self._failed_lists.get(_transfer_id(request_id))
        post = self._post(url, request_id) if cause is None else _fail(cause)
        call = asyncio.run_coroutine_threadsafe(post, self._loop)
        self._calls[request_id] = call
        call.add_done_callback(ended)

    def take_failures(self) -> list[tuple[str, str]]:
        """The unfinished requests whose calls have failed, each with the cause. The proxy waits for
        every prompt of a list, so they fail together."""
        causes: dict[str, str] = {}
        while self._failures:
            request_id, call = self._failures.popleft()
            if self._calls.get(request_id) is call:
                causes[_transfer_id(request_id)] = str(error := call.exception()) or repr(error)
        if not causes:
            return []
        self._failed_lists.update(causes)
        while len(self._failed_lists) > _FAILED_LISTS_MAX:
            self._failed_lists.popitem(last=False)
        found = [(id, causes[_transfer_id(id)]) for id in self._calls if _transfer_id(id) in causes]
        for request_id, _ in found:
            self._calls.pop(request_id).cancel()
        return found

    def forget(self, request_id: str) -> None:
        if (call := self._calls.pop(request_id, None)) and not call.done() and self._loop:
            self._loop.call_soon_threadsafe(self._loop.call_later, _LINGER_SECONDS, call.cancel)

    def close(self) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            asyncio.run_coroutine_threadsafe(_stop(), loop)
            self._thread.join(5)
            if not loop.is_running():
                loop.close()

    async def _post(self, url: str, request_id: str) -> None:
        if self._open >= _CALLS_MAX:
            raise ConnectionError(f"{_CALLS_MAX} calls are open already")
        id = _transfer_id(request_id)
        body = {
            "request_id": request_ids.external(request_id),
            "do_remote_decode": True,
            "do_remote_prefill": False,
            "transfer_id": id,
            "list_id": id,
        }
        self._open += 1
        try:
            async with aiohttp.request(
                "POST", url, json=body, allow_redirects=False, timeout=_TIMEOUT
            ) as response:
                if response.status != 200:
                    raise ConnectionError(f"it answered {response.status}")
        finally:
            self._open -= 1


def _transfer_id(request_id: str) -> str:
    """The proxy makes its own ids unique. The prompts of a list may be on different DP ranks."""
    return params.digest(request_ids.of_prompts(request_id) or request_ids.external(request_id))


async def _fail(cause: str) -> None:
    raise ConnectionError(cause)


async def _stop() -> None:
    calls = asyncio.all_tasks() - {asyncio.current_task()}
    for call in calls:
        call.cancel()
    await asyncio.gather(*calls, return_exceptions=True)
    asyncio.get_running_loop().stop()
