"""The memory through which blocks pass between the pool and a tier's helper process."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvxferd._core.prefix.store_plan import ObjectFormat
from kvxferd._daemon.runtime.errors import memory_for
from kvxferd._memory import new_shared

T = TypeVar("T")


class Staging:
    """Areas of one size. Some of those for reads are checked while the others are filled. Half as
    many are for writes, and are used as one."""

    def __init__(self, key: str, size: int, alignment: int, reads: int) -> None:
        """`key` is the config's for `size`. Raises StartError."""
        self.key, self.reads, self._writes = key, reads, reads // 2
        with memory_for(key):
            self.fd, self.memory = new_shared("tier staging", size)
        self.area_bytes = size // (reads + self._writes) // alignment * alignment
        self.write_area, self.write_bytes = (n * self.area_bytes for n in (reads, self._writes))
        self.writing = asyncio.Lock()  # for that area
        self.read_areas = asyncio.Queue[int]()
        for index in range(reads):
            self.read_areas.put_nowait(index * self.area_bytes)
        self._alignment = alignment
        # The other cores are left to the reads.
        self._threads = ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 2, 1))

    def size_for(self, fmt: ObjectFormat) -> int | None:
        """The size that it would need for such objects, if it is too small."""
        slack = 0 if self._alignment <= 64 else 2 * self._alignment  # a record starts anywhere
        needed = max(-(-fmt.object_bytes // self._writes), fmt.record_bytes_max + slack)
        size = (self.reads + self._writes) * (needed + self._alignment)
        return size if needed > self.area_bytes else None

    def clear(self, at: int, size: int) -> None:
        memoryview(self.memory)[at : at + size] = bytes(size)

    async def in_thread(self, copy: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._threads.submit(copy))
