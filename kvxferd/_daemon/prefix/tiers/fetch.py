"""Fills entries of the prefix pool from a tier, early layers first."""

import asyncio
import heapq
from collections.abc import Callable
from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.prefix.parts import Cover
from kvxferd._core.prefix.store_plan import ObjectFormat, Stretch
from kvxferd._daemon.prefix.host import Scope
from kvxferd._daemon.prefix.placements import LocalGroup
from kvxferd._daemon.prefix.tiers.base import MissingError, Objects, Tier
from kvxferd._daemon.prefix.turns import key_at
from kvxferd._daemon.runtime.deadline import Deadline
from kvxferd._daemon.runtime.helper import HelperError

_GRACE_SECONDS = 0.25  # so that a tier which answers nothing counts as down, not as slow


class Fetch:
    """Any number of loads may follow it: each is called when `layers` or `failure` changes."""

    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.layers = 0  # so many leading ones are in every entry, and have been checked
        self.failure: Failure | None = None
        self.followers: list[Callable[[], None]] = []
        self._under_way: list[int] = []  # the first layer of each such read
        self._unpacking = 0  # reads that are being written to the entries
        self._problem: str | None = None  # becomes the failure once none is
        self._ended: Callable[[], None] | None = None

    def start(
        self,
        local: LocalGroup,
        scope: Scope,
        cover: Cover,
        keys: bytes,
        places: _native.Places,
        ended: Callable[[], None],
    ) -> None:
        """Calls `ended` after the last call of the followers, when nothing writes the entries any
        more. So they can be freed at once, though reads may outlast that."""
        tier, wanted, self._ended, self._scope = self.tier, [], ended, scope
        for fmt in filter(None, (tier.format_of(local, part) for part in cover)):
            unpack = partial(self._unpack, fmt, keys, tier.store_objects(fmt, scope, keys, places))
            wanted.append(Objects(fmt, keys, fmt.records_of(local.layers), self._abandoned, unpack))
        size = len(places) * sum(each.fmt.bytes_of(each.records) for each in wanted)
        self._reads = heapq.merge(*map(tier.reads, wanted), key=lambda read: read.layer)
        self._next = next(self._reads, None)
        tier.tasks.start(self._run(tier.speed.seconds + size / tier.speed.bytes_per_second))

    def fail(self, detail: str) -> None:
        self._problem = self._problem or detail
        self._fail_once_idle()

    @property
    def _over(self) -> bool:
        return self.failure is not None or self.layers == limits.LAYERS_MAX

    def _abandoned(self) -> bool:
        return self._problem is not None

    async def _run(self, seconds: float) -> None:
        timer = Deadline(seconds + _GRACE_SECONDS, self._give_up)
        try:
            await asyncio.gather(*(self._work() for _ in range(self.tier.staging.reads)))
        finally:
            timer.cancel()

    async def _work(self) -> None:
        areas = self.tier.staging.read_areas
        while self._next is not None and not self._abandoned():
            area = await areas.get()
            try:
                await self._read_next(area)
            except MissingError as error:
                self.fail(str(error))
            except HelperError as error:
                self.fail(f"{self.tier.title} is down: {error}")
            finally:
                areas.put_nowait(area)
            await asyncio.sleep(0)  # or this would take the area back before a fetch that waits

    async def _read_next(self, area: int) -> None:
        if (read := self._next) is None or self._abandoned():
            return
        self._under_way.append(read.layer)
        self._next = next(self._reads, None)
        await read.bring(area)
        if self._scope.native.flushed:  # its key may have new KV by now
            raise MissingError("its model was flushed")
        self._under_way.remove(read.layer)
        layers = min([*self._under_way, self._next.layer if self._next else limits.LAYERS_MAX])
        if layers > self.layers and not self._abandoned():
            self.layers = layers
            self._tell()

    async def _unpack(
        self,
        fmt: ObjectFormat,
        keys: bytes,
        objects: _native.StoreObjects,
        stretches: list[Stretch],
    ) -> None:
        if self._abandoned():
            return
        tier = self.tier
        self._unpacking += 1
        try:
            damaged = await tier.staging.in_thread(partial(objects.unpack, stretches))
        finally:
            self._unpacking -= 1
        if damaged is not None:
            tier.counts["damaged"] += 1
            tier.discard(fmt, key_at(keys, damaged))
            raise MissingError(f"a block in {tier.title} was damaged")
        tier.counts["read_bytes"] += sum(
            (end - first) * fmt.bytes_of(range(*records)) for first, end, *records, _ in stretches
        )
        self._fail_once_idle()

    def _give_up(self) -> None:
        if not (self._abandoned() or self._over) and self.tier.up:
            self.tier.rest(detail := f"{self.tier.title} is slower than {self.tier.speed.key}")
            self.fail(detail)

    def _fail_once_idle(self) -> None:
        if self._problem and not (self._over or self._unpacking):
            self.failure = Failure(Reason.EVICTED, self._problem)
            self._tell()

    def _tell(self) -> None:
        for follower in self.followers:
            follower()
        if self._over:
            self.followers.clear()
            if self._ended is not None:
                ended, self._ended = self._ended, None
                ended()
