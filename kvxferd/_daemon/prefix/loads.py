"""A load: reserves its entries, and has the tiers fill those that memory lacks."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.prefix import hits
from kvxferd._core.prefix.parts import Cover
from kvxferd._daemon.prefix.host import HostPool, Scope
from kvxferd._daemon.prefix.lookups import Blocks, consult
from kvxferd._daemon.prefix.tiers.base import Tier
from kvxferd._daemon.prefix.tiers.fetch import Fetch
from kvxferd._daemon.prefix.turns import Work, keys_in, positions, slices
from kvxferd._daemon.ranks.attached_rank import Transfer

_NO_ROOM = "the pool is saving some of them, or has no room to bring them from {}"


class Load(Transfer):
    direction = "load"

    stream: _native.Inbound | None = None
    reservations: list[_native.Reservation] = msgspec.field(default_factory=list)
    entries: _native.PoolEntries | None = None  # from when they are reserved until it starts
    may_start: bool = False  # the device has finished its earlier work
    fetches: set[Fetch] = msgspec.field(default_factory=set)  # that are filling its entries
    on_end: Callable[[Failure | None], None] = lambda _: None

    @property
    def layers_present(self) -> int:
        """How many of its rank's leading layers the pool has for it."""
        layers = min((fetch.layers for fetch in self.fetches), default=limits.LAYERS_MAX)
        return max(layers - self.record.rank_desc.first_layer, 0)

    @property
    def slowest_tier(self) -> str:
        return min(self.fetches, key=lambda fetch: fetch.layers).tier.name


@dataclass(eq=False, kw_only=True, slots=True)
class LoadedGroup(Blocks):
    scope: Scope
    first: int  # its first block's number in the request
    skipped: int  # blocks of the call that lie before that one
    reservation: _native.Reservation = field(init=False)

    def __post_init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.reservation = _native.Reservation(self.scope.native, self.local.heads, self.first)

    @property
    def lacking(self) -> int | None:
        """The first block that is nowhere."""
        found = [at for place in (hits.ABSENT, hits.BUSY) if (at := self.places.find(place)) >= 0]
        return min(found, default=None)


class Loader:
    def __init__(self, host: HostPool, gained: Callable[[Tier, LoadedGroup, bytes], None]) -> None:
        """`gained` gets the keys that a tier has brought."""
        self._host, self._gained = host, gained
        self._fetches: dict[int, Fetch] = {}  # by the number in the entries that they fill
        self._numbers = itertools.count()

    def reserve(
        self,
        groups: list[LoadedGroup],
        tiers: Sequence[Tier],
        keys: int,
        follow: Callable[[Fetch], None],
    ) -> Work[str | None]:
        """Returns why it cannot be. The caller releases the groups' reservations in any case.
        `follow` gets each fetch that fills some of their entries."""
        yield from self._take(groups, follow)
        if (
            lacking := next((group for group in groups if group.lacking is not None), None)
        ) is None:
            return None
        key = (lacking.skipped + (lacking.lacking or 0)) // lacking.local.group.per_key
        detail = f"the pool does not hold key {key} of these {keys}"
        if not tiers:
            return detail
        if problem := (yield from self._fetch(groups, tiers)):
            return f"{detail}, and {problem}"
        earlier = [group.reservation for group in groups]
        for group in groups:
            group.renew()
        yield from self._take(groups, follow)
        yield from self._host.release(earlier)
        whole = all(group.lacking is None for group in groups)
        return None if whole else f"{detail}, and {_NO_ROOM.format(tiers[-1].title)}"

    def _take(self, groups: list[LoadedGroup], follow: Callable[[Fetch], None]) -> Work[None]:
        for group in groups:
            group.places = bytearray()
            for part in slices(positions(group.keys)):
                places, fetches = self._host.index.read(
                    group.reservation, keys_in(group.keys, part)
                )
                group.places += places
                for number in fetches:
                    follow(self._fetches[number])
                yield len(part)

    def _fetch(self, groups: list[LoadedGroup], tiers: Sequence[Tier]) -> Work[str | None]:
        size = sum(len(group.places) * group.scope.native.entry_bytes for group in groups)
        if size > self._host.index.size or any(hits.BUSY in group.places for group in groups):
            return _NO_ROOM.format(tiers[-1].title)
        for tier in tiers:
            if tier.up and any(hits.ABSENT in group.places for group in groups):
                yield from consult(tier, groups)
        if absent := next((group for group in groups if group.lacking is not None), None):
            return tiers[-1].why_absent(absent.local)
        for group in groups:
            for (tier, cover), spans in group.sources.items():
                if not (yield from self._start(group, tier, cover, spans)):
                    return _NO_ROOM.format(tier.title)
        return None

    def _start(
        self, group: LoadedGroup, tier: Tier, cover: Cover, spans: list[range]
    ) -> Work[bool]:
        """Another load may have begun to bring some meanwhile. Those are left to it."""
        host, local, keys = self._host, group.local, list[bytes]()
        number = 1 + next(self._numbers) % limits.INT32_MAX
        fetch = self._fetches[number] = Fetch(tier)
        filling = _native.Reservation(group.scope.native, local.heads, group.first, number)
        for span in spans:
            filling.keys, asked = span.start, keys_in(group.keys, span)
            keys += [keys_in(group.keys, run) for run in (yield from host.write(filling, asked))]
            if filling.keys < span.stop:
                fetch.fail(_NO_ROOM.format(tier.title))
                break
        if fetch.failure is not None or not keys:
            yield from self._end(number, group, filling)
        else:
            ended = partial(host.turns.start, self._end(number, group, filling))
            fetch.start(local, group.scope, cover, b"".join(keys), filling.places, ended)
        return fetch.failure is None

    def _end(self, number: int, group: LoadedGroup, filling: _native.Reservation) -> Work[None]:
        if (fetch := self._fetches[number]).failure is None:
            gained = partial(self._gained, fetch.tier, group)
            yield from self._host.commit(group.local, filling, gained)
        yield from self._host.release([filling])
        del self._fetches[number]
