"""Finds where a call's blocks are: in memory, on the disk or in the store."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvxferd._core.prefix import hits
from kvxferd._core.prefix.parts import Cover, cover_from
from kvxferd._core.protocol import client
from kvxferd._daemon.prefix.host import HostPool
from kvxferd._daemon.prefix.placements import LocalGroup, Placement
from kvxferd._daemon.prefix.tiers.base import Tier
from kvxferd._daemon.prefix.tiers.disk import DiskTier
from kvxferd._daemon.prefix.turns import KEY_BYTES, Work, key_at, keys_in, positions, slices
from kvxferd._daemon.prefix.watchers import Tell


@dataclass(eq=False)
class Blocks:
    """Those of one group in one call."""

    local: LocalGroup
    keys: bytes
    places: bytearray = field(default_factory=bytearray)  # as in hits.py
    # The tier that has some, and in which parts. The nearest tier comes first.
    sources: dict[tuple[Tier, Cover], list[range]] = field(default_factory=dict)


class Hits(NamedTuple):
    """The longest hit with each tier and those before it, in keys."""

    host: int = 0
    disk: int = 0
    store: int = 0


def look_up(host: HostPool, tiers: Sequence[Tier], placement: Placement, keys: bytes) -> Work[Hits]:
    count = min(len(keys) // KEY_BYTES, hits.keys_max(placement.layout))
    groups = [Blocks(g, g.block_keys(keys_in(keys, range(count)))) for g in placement.groups]
    scope = host.scope(placement.groups[0]).native
    for blocks in groups:
        blocks.places = yield from host.find(blocks.local, blocks.keys, blocks.local.group.chained)
    places = [(blocks.local.group, blocks.places) for blocks in groups]
    in_memory = yield from hits.longest_hit(places, count, hits.HERE)
    found = {"host": in_memory, "disk": in_memory}
    # A load passes through memory, so a tier adds no more than that has room for.
    room = hits.keys_that_fit(placement.layout, [g for g, _ in places], count, host.index.size)
    best = in_memory
    for tier in tiers:
        if tier.answers_lookups and (best < room or tier.is_local):
            yield from consult(tier, groups, room)
        if best < room:
            best = max(best, (yield from hits.longest_hit(places, room, tier.place)))
        found[tier.name] = best
    for blocks in groups:
        local = blocks.local
        if not local.group.chained:
            yield from host.find(local, keys_in(blocks.keys, local.group.needed(0, best)), True)
        elif 0 < best < count:
            end = best * local.group.per_key
            host.hint((local.label, key_at(blocks.keys, end)), key_at(blocks.keys, end - 1))
    return Hits() if scope.flushed else Hits(in_memory, found["disk"], best)


def consult(tier: Tier, groups: Sequence[Blocks], lookup_keys: int | None = None) -> Work[None]:
    """Marks the absent blocks that the tier has. A lookup gives how many of its keys count."""
    asked = []
    for blocks in groups:
        local, end = blocks.local, len(blocks.places)
        if lookup_keys is not None:
            end = lookup_keys * local.group.per_key
        span = tier.worth_asking(blocks.places, end)
        if not span or not (formats := tier.formats(local)):
            continue
        parts = tuple(fmt.part for fmt in formats)
        if lookup_keys is None and not tier.is_local and _cover(local, parts) == parts:
            _mark(blocks, tier, parts, range(span.start, end))  # its reads will tell soon enough
        else:
            asked.append((blocks, span, formats))
    questions = [(fmt, keys_in(b.keys, span)) for b, span, formats in asked for fmt in formats]
    answers = iter((yield from tier.find(questions, lookup_keys is not None)) if asked else ())
    for blocks, span, formats in asked:
        flags, parts = list(itertools.islice(answers, len(formats))), tuple(f.part for f in formats)
        for piece in slices(range(len(span))):
            at = span.start + piece.start
            rows = zip(*(each[piece.start : piece.stop] for each in flags), strict=True)
            for row, alike in itertools.groupby(rows):
                run = range(at, at := at + len(list(alike)))
                if cover := _cover(blocks.local, tuple(itertools.compress(parts, row))):
                    _mark(blocks, tier, cover, run)
            yield len(piece)


def report(
    host: HostPool, disk: DiskTier | None, placement: Placement, keys: bytes, tell: Tell
) -> Work[None]:
    """Tells a watcher which of these keys the node holds now. Later changes follow in order."""
    for local, part in itertools.product(placement.groups, slices(positions(keys))):
        asked, name = keys_in(keys, part), local.group.group.name
        places = host.index.find(host.scope(local).native, asked, local.heads, False)
        if held := _keys_at(asked, places, hits.HERE):
            tell(client.Held(name, "host", True, held))
        for digest in local.digests:
            if disk and (held := _keys_at(asked, disk.files.index.find(digest, asked)[0], 1)):
                tell(client.Held(name, "disk", True, held))
        yield len(part)


def _keys_at(keys: bytes, places: bytes, wanted: int) -> bytes:
    return b"".join(key_at(keys, at) for at, place in enumerate(places) if place == wanted)


def _cover(local: LocalGroup, parts: Cover) -> Cover | None:
    return cover_from(local.layout, local.number, local.bits, parts)


def _mark(blocks: Blocks, tier: Tier, cover: Cover, span: range) -> None:
    places = blocks.places[span.start : span.stop]
    if hits.ABSENT in places:
        blocks.places[span.start : span.stop] = places.replace(b"\0", bytes([tier.place]))
        blocks.sources.setdefault((tier, cover), []).append(span)
