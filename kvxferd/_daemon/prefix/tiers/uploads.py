"""Copies the pool's blocks to a tier, in the background.

No entry is ever held for that, so a slow tier takes no room from saves. If the pool evicts a block
before it has been copied, the tier goes without.
"""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from kvxferd._core import limits
from kvxferd._core.prefix.store_plan import ObjectFormat
from kvxferd._daemon.prefix.host import HostPool, Scope
from kvxferd._daemon.prefix.placements import LocalGroup
from kvxferd._daemon.prefix.tiers.base import Tier
from kvxferd._daemon.prefix.turns import KEY_BYTES, key_at, keys_in, positions
from kvxferd._daemon.runtime.helper import HelperError

_ROUND_OFFERS = 128
_RETRY_SECONDS = 0.5


class Offer(NamedTuple):
    """A slice of one save's or load's blocks."""

    local: LocalGroup
    scope: Scope
    keys: bytes
    with_ancestors: bool  # the tier may have lost those, and without them these are no hit

    @property
    def blocks(self) -> int:
        return len(self.keys) // KEY_BYTES


class Uploads:
    def __init__(self, tier: Tier, host: HostPool) -> None:
        self.waiting = 0  # blocks
        self._tier, self._index = tier, host.index
        self._offers = OrderedDict[Offer, None]()
        self._has_work = asyncio.Event()

    def offer(self, offer: Offer) -> None:
        if offer.local.parts and offer not in self._offers:
            self._offers[offer] = None
            self.waiting += offer.blocks
            self._has_work.set()
        while (
            self.waiting > self._tier.waiting_max or len(self._offers) > limits.UPLOADS_WAITING_MAX
        ):
            self._tier.counts["dropped"] += (oldest := next(iter(self._offers))).blocks
            self._forget(oldest)

    async def run(self) -> None:
        while True:
            while not self._offers:
                self._has_work.clear()
                await self._has_work.wait()
            await self._tier.until_writable()
            offers = list(self._oldest())
            try:
                again = await self._upload(offers)
            except HelperError:
                again = True  # they wait for its return
            await asyncio.sleep(_RETRY_SECONDS if again else 0)
            for offer in () if again else offers:
                self._forget(offer)
                self._offer_ancestors(offer)

    def _oldest(self) -> Iterator[Offer]:
        first, blocks = next(iter(self._offers)), 0
        for offer in itertools.islice(self._offers, _ROUND_OFFERS):
            if offer[:2] == first[:2] and blocks + offer.blocks <= limits.KEYS_PER_TURN:
                blocks += offer.blocks
                yield offer

    def _forget(self, offer: Offer) -> None:
        if offer in self._offers:
            del self._offers[offer]
            self.waiting -= offer.blocks

    def _offer_ancestors(self, offer: Offer) -> None:
        if offer.with_ancestors:
            first = key_at(offer.keys, 0)
            if keys := self._index.ancestors(offer.scope.native, first, limits.KEYS_PER_TURN):
                self.offer(offer._replace(keys=keys))

    async def _upload(self, offers: list[Offer]) -> bool:
        """Returns whether to try them again."""
        tier, (local, scope, *_), again = self._tier, offers[0], False
        for fmt in filter(None, (tier.format_of(local, part) for part in local.parts)):
            keys = b"".join(offer.keys for offer in offers)
            held = await tier.holds(fmt, keys)
            lacking = {key_at(keys, at) for at, there in enumerate(held) if not there}
            batches = [_take(offer.keys, lacking) for offer in offers]
            for call in self._calls(fmt, batches):
                async with tier.staging.writing:
                    if packed := await self._pack(fmt, local, scope, call):
                        again |= await tier.write(fmt, packed)
        return again

    def _calls(self, fmt: ObjectFormat, batches: list[bytes]) -> Iterator[list[bytes]]:
        alignment, size = self._tier.batch_alignment, fmt.object_bytes
        most = self._tier.write_bytes_max(fmt) // alignment * alignment
        call, room, step = list[bytes](), most, max(most // size, 1)
        for keys in batches:
            for at in positions(keys)[::step]:
                piece = positions(keys)[at : at + step]
                needed = -(-len(piece) * size // alignment) * alignment
                if call and needed > room:
                    yield call
                    call, room = [], most
                call.append(keys_in(keys, piece))
                room -= needed
        if call:
            yield call

    async def _pack(
        self, fmt: ObjectFormat, local: LocalGroup, scope: Scope, batches: list[bytes]
    ) -> list[bytes]:
        """Returns the batches as they lie in the write area: without what has been evicted."""
        tier, keys = self._tier, b"".join(batches)
        while True:
            snapshot = self._index.snapshot(scope.native, keys, local.heads)
            if snapshot.keys != keys:
                tier.counts["dropped"] += (len(keys) - len(snapshot.keys)) // KEY_BYTES
                keys = snapshot.keys
                left = {key_at(keys, at) for at in positions(keys)}
                batches = [kept for batch in batches if (kept := _take(batch, left))]
            if not keys:
                return []
            stretches = tier.arrange(fmt, [len(batch) // KEY_BYTES for batch in batches])
            objects = tier.store_objects(fmt, scope, keys, snapshot.places)
            await tier.staging.in_thread(partial(objects.pack, stretches))
            if self._index.unchanged(snapshot) and not scope.native.flushed:
                return batches


def _take(keys: bytes, wanted: set[bytes]) -> bytes:
    """Those of the keys that are wanted, which they then no longer are."""
    taken = [key for at in positions(keys) if (key := key_at(keys, at)) in wanted]
    wanted.difference_update(taken)
    return b"".join(dict.fromkeys(taken))
