"""Limits on a wait for another process, which a pause of this one does not use up.

The clock goes on while a process is stopped, and afterwards its timers fire before its sockets are
read. So a plain timer would blame the other for an answer that came in time.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_STEPS = 8

T = TypeVar("T")


class Deadline:
    """Counts its time in steps, and a late step as two at most."""

    def __init__(self, seconds: float, expire: Callable[[], object]) -> None:
        self.passed = False
        self._loop = asyncio.get_running_loop()
        self._left, self._step_seconds = seconds, seconds / _STEPS
        self._expire = expire
        self._wait()

    @property
    def seconds_left(self) -> float:
        return self._left - min(self._loop.time() - self._since, 2 * self._step_seconds)

    def cancel(self) -> None:
        self._timer.cancel()

    def _wait(self) -> None:
        self._since = self._loop.time()
        if self._left > self._step_seconds / 100:
            self._timer = self._loop.call_later(min(self._left, self._step_seconds), self._step)
        else:  # as a timer, so that the loop reads its sockets once more
            self._timer = self._loop.call_later(0, self._pass)

    def _step(self) -> None:
        self._left = self.seconds_left
        self._wait()

    def _pass(self) -> None:
        self.passed = True
        self._expire()


async def within(
    seconds: float, work: Coroutine[Any, Any, T], discard: Callable[[T], object] = lambda _: None
) -> T:
    """As `asyncio.wait_for`. If the caller is cancelled just as the work ends, `discard` gets the
    result."""
    task = asyncio.create_task(work)
    deadline = Deadline(seconds, task.cancel)
    try:
        return await task
    except asyncio.CancelledError:
        if task.done() and not task.cancelled() and task.exception() is None:
            discard(task.result())
        if deadline.passed:
            raise asyncio.TimeoutError from None
        raise
    finally:
        deadline.cancel()
