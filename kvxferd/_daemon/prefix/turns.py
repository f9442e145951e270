"""Work on the pool's indexes, in slices, so that a long list of keys never holds up the event loop.

Such work is a generator. After each slice it yields about how many keys that took, or else a future
to wait for. Work on a few keys is over before `start` returns.
"""

import asyncio
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from kvxferd._core import limits

T = TypeVar("T")
Work = Generator["int | asyncio.Future[Any]", None, T]

KEY_BYTES = limits.KEY_DIGEST_BYTES


def slices(span: range) -> Iterator[range]:
    step = limits.KEYS_PER_TURN
    return (span[at : at + step] for at in range(0, len(span), step))


def keys_in(keys: bytes, span: range) -> bytes:
    return keys[span.start * KEY_BYTES : span.stop * KEY_BYTES]


def key_at(keys: bytes, position: int) -> bytes:
    return keys[position * KEY_BYTES : (position + 1) * KEY_BYTES]


def positions(keys: bytes) -> range:
    return range(len(keys) // KEY_BYTES)


class Turns:
    def __init__(self) -> None:
        self._waiting: deque[Work[None]] = deque()
        self._due = False

    def start(self, work: Work[None]) -> None:
        done = 0
        for step in work:
            if not isinstance(step, int):
                step.add_done_callback(lambda _: self.start(work))
                return
            if (done := done + step) >= limits.KEYS_PER_TURN:
                self._waiting.append(work)
                self._schedule()
                return

    async def finish(self, work: Work[T]) -> T:
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def reported() -> Work[None]:
            result = yield from work
            if not outcome.cancelled():
                outcome.set_result(result)

        self.start(reported())
        return await outcome

    def _schedule(self) -> None:
        """One slice to a turn of the loop, however many wait."""
        if self._waiting and not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._turn)

    def _turn(self) -> None:
        self._due = False
        self.start(self._waiting.popleft())
        self._schedule()
