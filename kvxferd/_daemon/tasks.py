"""Background work whose faults count as the daemon's own."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)

    async def cancel(self) -> None:
        while self._running:  # before Python 3.12, `wait_for` may swallow a cancel
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running, timeout=0.1)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        if not task.cancelled():
            task.result()  # raised from a callback, it reaches the loop's handler
