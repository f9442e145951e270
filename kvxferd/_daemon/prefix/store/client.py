"""The daemon's way to the store: its helper, and the staging memory that the two share."""

import asyncio
import functools
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvxferd import _native
from kvxferd._core.layout.layout import Layout
from kvxferd._core.prefix.entry_plan import can_be_pooled, whole_entry_plan
from kvxferd._core.prefix.index import Entry
from kvxferd._core.prefix.store_plan import ObjectFormat, object_format
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.config.mooncake import mooncake_settings
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.helper import Helper, HelperError
from kvxferd._memory import new_shared

# The staging memory is so many areas of one size. Half of those for reads are checked while the
# others are filled. Those for writes are used as one.
READ_AREAS, _WRITE_AREAS = 4, 2
_AREAS = READ_AREAS + _WRITE_AREAS
_CALL_BYTES, _CALL_OBJECTS = 16 << 20, 256  # it moves no more, unless one object has more


class StoreClient:
    def __init__(self, config: Config, pool_memory: _native.Mapping) -> None:
        """Raises MemoryError."""
        self.config = config.store
        target, self._settings = _back_end(config)
        self.helper = Helper("the cluster store", target, self._start)
        self.counts = Counter[str]()  # for the metrics
        self.rests_until = 0.0  # after a slow read, lookups leave it out
        self._pool_memory = pool_memory
        self._fd, self._staging = new_shared("store staging", self.config.staging_bytes)
        self._area_bytes = self.config.staging_bytes // _AREAS // 64 * 64
        self.write_area = READ_AREAS * self._area_bytes
        self.read_areas = asyncio.Queue[int]()
        for index in range(READ_AREAS):
            self.read_areas.put_nowait(index * self._area_bytes)
        self.reading = asyncio.Semaphore(READ_AREAS // 2)
        # The other cores are left to the reads.
        self.checkers = ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 2, 1))

    def format_of(self, model: str, layout: Layout) -> ObjectFormat | None:
        """None if its blocks cannot go to the store."""
        fmt = object_format(self.config.namespace, model, layout)
        if (needed := _area_bytes_for(fmt)) > self._area_bytes:
            _warn_of_size(model, _AREAS * (needed + 64))
            return None
        return fmt if can_be_pooled(layout) else None

    def batches(self, count: int, size: int) -> list[range]:
        """Divides so many ranges of that size among calls."""
        step = max(min(min(_CALL_BYTES, self._area_bytes) // size, _CALL_OBJECTS), 1)
        return [range(count)[at : at + step] for at in range(0, count, step)]

    def store_objects(self, fmt: ObjectFormat, entries: Sequence[Entry]) -> _native.StoreObjects:
        scope, places = entries[0].scope, [entry.runs for entry in entries]
        plan = whole_entry_plan(scope.name[1], scope.tp_size)
        in_pool = _native.PoolEntries(self._pool_memory, places, *plan)
        names = fmt.record_names(entry.key for entry in entries)
        return _native.StoreObjects(in_pool, names, self._staging)

    async def call(self, method: str, prefix: str, keys: Sequence[bytes], *more: int) -> Any:
        """See kvxferd/_helpers/store.py. Raises HelperError, at once while the store is down."""
        if not self.helper.up.is_set():
            raise HelperError(self.helper.problem)
        seconds = self.config.timeout_seconds
        return await self.helper.call(seconds, method, prefix, b"".join(keys).hex(), *more)

    async def _start(self) -> None:
        seconds = self.config.timeout_seconds
        await self.helper.launch(memory_fd=self._fd, seconds=seconds, **self._settings)


@functools.lru_cache(maxsize=256)
def _area_bytes_for(fmt: ObjectFormat) -> int:
    return max(-(-fmt.object_bytes // _WRITE_AREAS), *(read.size for read in fmt.layer_ranges()))


def _back_end(config: Config) -> tuple[str, dict[str, Any]]:
    """For each `store.kind`: the class that its helper process runs, and that one's arguments."""
    store = config.store
    match store.kind:
        case "mooncake":
            own = {"master": str(store.master), "metadata_server": store.metadata_server}
            return "kvxferd._helpers.mooncake_store:MooncakeStore", own | mooncake_settings(config)
        case "memcache":
            settings = {"config_file": store.config_file, "device_id": store.device_id}
            return "kvxferd._helpers.memcache_store:MemcacheStore", settings
    raise AssertionError(store.kind)


@functools.lru_cache(maxsize=256)
def _warn_of_size(model: str, needed: int) -> None:
    fix = f"raise store.staging_bytes to {needed}"
    logs.warning("blocks are too large for the cluster store", model=model, fix=fix)
