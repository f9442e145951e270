"""Fills entries of the prefix pool from the store, early layers first."""

import asyncio
import time
from collections.abc import Callable, Iterator

from kvxferd._core.errors import Failure, Reason
from kvxferd._core.prefix.index import Entry
from kvxferd._core.prefix.store_plan import LayerRange, ObjectFormat
from kvxferd._daemon.prefix.store.client import READ_AREAS, StoreClient
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.deadline import Deadline
from kvxferd._daemon.runtime.helper import HelperError

_REST_SECONDS = 10.0
_GRACE_SECONDS = 0.25  # so that a store which answers nothing counts as down, not as slow


class Fetch:
    """Any number of loads may follow it: each is called when `layers` or `failure` changes."""

    def __init__(self, client: StoreClient, fmt: ObjectFormat, entries: list[Entry]) -> None:
        self.layers = 0  # so many leading ones are in every entry, and have been checked
        self.failure: Failure | None = None
        self.followers: list[Callable[[], None]] = []
        self._client, self._fmt = client, fmt
        self._keys = [entry.key for entry in entries]
        self._store_objects = client.store_objects(fmt, entries)
        self._lacking = dict.fromkeys(fmt.layer_ranges(), len(entries))
        self._unpacking = 0  # batches that are being written to the entries
        self._problem: str | None = None  # becomes the failure once none is

    async def run(self, ended: Callable[[], None]) -> None:
        """Calls `ended` with the last call of the followers, after which nothing writes the
        entries. So they can be freed at once, though reads may outlast that."""
        count, client = len(self._keys), self._client
        reads = ((r, batch) for r in list(self._lacking) for batch in client.batches(count, r.size))
        self.followers.append(lambda: ended() if self.failure or not self._lacking else None)
        seconds = count * self._fmt.object_bytes / client.config.min_read_bytes_per_second
        seconds += client.config.timeout_seconds + _GRACE_SECONDS
        timer = Deadline(seconds, self._give_up)
        try:
            await asyncio.gather(*(self._work(reads) for _ in range(READ_AREAS)))
        finally:
            timer.cancel()
            self.followers.clear()

    async def _work(self, reads: Iterator[tuple[LayerRange, range]]) -> None:
        for read, batch in reads:
            area = await self._client.read_areas.get()
            try:
                if self._problem is not None:
                    return
                await self._bring(read, batch, area)
            except HelperError as error:
                self._fail(f"the cluster store is down: {error}")
            finally:
                self._client.read_areas.put_nowait(area)
            await asyncio.sleep(0)  # or this would take the area back before a fetch that waits

    async def _bring(self, read: LayerRange, batch: range, area: int) -> None:
        client, keys = self._client, self._keys[batch.start : batch.stop]
        prefix = self._fmt.prefix
        async with client.reading:
            if self._problem is not None:
                return
            found = await client.call("read", prefix, keys, area, read.offset, read.size)
        if not found:
            client.counts["missing"] += 1
            self._fail("neither the pool nor the cluster store holds every key")
        elif self._problem is None:
            self._unpacking += 1
            try:
                await self._unpack(read, batch, area)
            finally:
                self._unpacking -= 1
            self._fail_once_idle()

    async def _unpack(self, read: LayerRange, batch: range, area: int) -> None:
        client, prefix, layers = self._client, self._fmt.prefix, read.layers
        damaged = await asyncio.wrap_future(
            client.checkers.submit(
                self._store_objects.unpack, batch.start, batch.stop, layers.start, layers.stop, area
            )
        )
        if damaged is not None:
            client.counts["damaged"] += 1
            key = self._keys[damaged]
            logs.warning("removing a damaged block from the cluster store", name=prefix + key.hex())
            self._fail("a block in the cluster store was damaged")
            await client.call("remove", prefix, [key])
            return
        client.counts["read_bytes"] += len(batch) * read.size
        self._lacking[read] -= len(batch)
        while self._lacking and not self._lacking[first := next(iter(self._lacking))]:
            del self._lacking[first]
            self.layers = first.layers.stop
            self._tell()

    def _give_up(self) -> None:
        if self._problem is None and self._lacking and self._client.helper.up.is_set():
            self._client.rests_until = time.monotonic() + _REST_SECONDS
            detail = "the cluster store is slower than store.min_read_bytes_per_second"
            logs.warning(detail, rest_seconds=_REST_SECONDS)
            self._fail(detail)

    def _fail(self, detail: str) -> None:
        self._problem = self._problem or detail
        self._fail_once_idle()

    def _fail_once_idle(self) -> None:
        if self._problem and self._lacking and not (self._unpacking or self.failure):
            self.failure = Failure(Reason.EVICTED, self._problem)
            self._tell()

    def _tell(self) -> None:
        for follower in self.followers:
            follower()
