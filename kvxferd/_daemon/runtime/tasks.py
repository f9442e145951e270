"""Background work whose faults count as the daemon's own."""

import asyncio
import concurrent.futures
import contextlib
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from kvxferd import _native

_POPULATE_BYTES = 32 << 20

T = TypeVar("T")


def watched(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task whose exception ends the daemon. The caller must keep it."""
    task = asyncio.create_task(work)
    task.add_done_callback(_raise_its_fault)
    return task


def _raise_its_fault(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        task.result()  # raised from a callback, it reaches the loop's handler


async def in_thread(work: Callable[[], T]) -> T:
    """For files, which may hang. The daemon's exit would wait for `asyncio.to_thread`."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:  # noqa: BLE001 - the caller gets it
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._running.add(task := watched(work))
        task.add_done_callback(self._running.remove)

    async def cancel(self) -> None:
        while self._running:  # before Python 3.12, `wait_for` may swallow a cancel
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running, timeout=0.1)


async def populate(memory: _native.KvCache | _native.Ring | _native.Share) -> None:
    """Fills in the page tables in the background, so that first transfers take no page faults."""
    loop = asyncio.get_running_loop()
    known = weakref.ref(memory)  # the executor keeps a call for which it could start no thread

    def fill_in(offset: int) -> None:
        if found := known():
            found.populate(offset, _POPULATE_BYTES)

    with contextlib.suppress(RuntimeError):  # that costs only speed
        for offset in range(0, memory.size, _POPULATE_BYTES):
            await loop.run_in_executor(None, fill_in, offset)
