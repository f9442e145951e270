"""The memory through which blocks pass between the pool and a tier's helper process."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvxferd._core.prefix.store_plan import ObjectFormat
from kvxferd._daemon.runtime.errors import memory_for
from kvxferd._memory import new_shared

# It is so many areas of one size. Some of those for reads are checked while the others are filled.
# Those for writes are used as one.
READ_AREAS, _WRITE_AREAS = 4, 2
_AREAS = READ_AREAS + _WRITE_AREAS

T = TypeVar("T")


class Staging:
    def __init__(self, key: str, size: int, alignment: int) -> None:
        """`key` is the config's for `size`. Raises StartError."""
        self.key = key
        with memory_for(key):
            self.fd, self.memory = new_shared("tier staging", size)
        self.area_bytes = size // _AREAS // alignment * alignment
        self.write_area, self.write_bytes = (
            n * self.area_bytes for n in (READ_AREAS, _WRITE_AREAS)
        )
        self.writing = asyncio.Lock()  # for that area
        self.read_areas = asyncio.Queue[int]()
        for index in range(READ_AREAS):
            self.read_areas.put_nowait(index * self.area_bytes)
        self._alignment = alignment
        # The other cores are left to the reads.
        self._threads = ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 2, 1))

    def size_for(self, fmt: ObjectFormat) -> int | None:
        """The size that it would need for such objects, if it is too small."""
        slack = 0 if self._alignment <= 64 else 2 * self._alignment  # a record starts anywhere
        needed = max(-(-fmt.object_bytes // _WRITE_AREAS), fmt.record_bytes_max + slack)
        return _AREAS * (needed + self._alignment) if needed > self.area_bytes else None

    def clear(self, at: int, size: int) -> None:
        memoryview(self.memory)[at : at + size] = bytes(size)

    async def in_thread(self, copy: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._threads.submit(copy))
