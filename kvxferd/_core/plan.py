"""The planner: where a pool keeps its planes, and where a request's bytes lie in its blocks.

A plane of a layer travels from one rank to another as one byte stream, with the heads that the two
have in common. If either side is NHD, it goes token by token. Between two HND caches it goes tile
by tile, and within a tile head by head; a tile is the most tokens that divide both block sizes. So
between equal layouts it is in memory order.

A plan describes that stream by position in one side's block table, so it serves every layer and
costs the same for any number of blocks.
"""

import math
from typing import NamedTuple

from kvxferd._core.layout import Layout, Plane, Rank, planes_of
from kvxferd._core.parts import Part, held_by
from kvxferd._core.party import Party

_PAGE_BYTES = 4096


class Site(NamedTuple):
    """Block b of this plane starts `offset + b * block_bytes` into the pool."""

    offset: int
    block_bytes: int


class Arrangement(NamedTuple):
    sites: list[list[Site]]  # per layer of the rank, per plane
    size: int


class Span(NamedTuple):
    """The same runs of bytes in each of the table's entries [first_block, first_block + blocks).

    They stand in `rows` rows of `runs` each.
    """

    first_block: int
    blocks: int
    offset: int
    run_bytes: int
    runs: int
    run_stride: int
    rows: int = 1
    row_stride: int = 0


class Plan(NamedTuple):
    tokens: int
    block_tokens: int
    planes: list[list[Span]]
    first_layer: int  # counted from the rank's first
    layers: int


def arrange(layout: Layout, rank: Rank, layer_count: int, blocks: int) -> Arrangement:
    """Layer after layer and plane after plane, each starting on a page."""
    sites: list[list[Site]] = []
    size = 0
    for _ in range(layer_count):
        sites.append([])
        for plane in planes_of(layout):
            block_bytes = plane.block_bytes(rank, layout.block_size)
            sites[-1].append(Site(size, block_bytes))
            size += -(-blocks * block_bytes // _PAGE_BYTES) * _PAGE_BYTES
    return Arrangement(sites, size)


def plan(party: Party, have: int, tokens: int) -> Plan:
    """Covers the rank's tokens [have, tokens) and not a byte more, in memory order."""
    return plan_part(party, party.layout, held_by(party), have, tokens)


def plan_part(party: Party, other: Layout, part: Part, have: int, tokens: int) -> Plan:
    """The same for a part of them, in the order in which it travels to or from `other`."""
    layout, size = party.layout, party.layout.block_size
    cuts, planes = _cut(have, tokens, size), []
    for plane, theirs, heads in zip(planes_of(layout), planes_of(other), part.heads, strict=True):
        held = plane.heads_of(party.rank)
        heads = range(heads.start - held.start, heads.stop - held.start)
        if plane.order == "NHD":
            spans = [_nhd_span(plane.head_bytes, len(held), heads, *cut) for cut in cuts]
        else:
            tile = _tile(plane, size, theirs, other.block_size)
            spans = [
                s for cut in cuts for s in _hnd_spans(plane.head_bytes, size, tile, heads, *cut)
            ]
        planes.append(spans)
    return Plan(tokens, size, planes, part.layers.start - party.first_layer, len(part.layers))


def is_plain(sender: Party, receiver: Party, part: Part) -> bool:
    """Whether the part comes as `plan` has it, so that the receiver need not be told about it."""
    size, other_size = receiver.layout.block_size, sender.layout.block_size
    return part == held_by(receiver) and all(
        plane.order == "NHD" or _tile(plane, size, theirs, other_size) == size
        for plane, theirs in zip(planes_of(receiver.layout), planes_of(sender.layout), strict=True)
    )


def _tile(plane: Plane, size: int, other: Plane, other_size: int) -> int:
    return math.gcd(size, other_size) if plane.order == other.order == "HND" else 1


def _cut(begin: int, end: int, size: int) -> list[tuple[int, int, int, int]]:
    """Splits tokens [begin, end) into a partial block, whole blocks and another partial block.

    Each part is (first block, blocks, first token in the block, tokens per block).
    """
    parts = []
    while begin < end:
        block, skipped = divmod(begin, size)
        count = min(size - skipped, end - begin)
        blocks = (end - begin) // size if count == size else 1
        parts.append((block, blocks, skipped, count))
        begin += blocks * count
    return parts


def _nhd_span(
    head: int, held: int, heads: range, first: int, blocks: int, skipped: int, count: int
) -> Span:
    offset = (skipped * held + heads.start) * head
    if len(heads) == held:
        return Span(first, blocks, offset, count * held * head, 1, 0)
    return Span(first, blocks, offset, len(heads) * head, count, held * head)


def _hnd_spans(
    head: int, size: int, tile: int, heads: range, first: int, blocks: int, skipped: int, count: int
) -> list[Span]:
    """There are several only for a partial block."""
    start = heads.start * size * head
    if len(heads) == 1 or count == tile == size:
        return [Span(first, blocks, start + skipped * head, len(heads) * count * head, 1, 0)]
    return [
        Span(
            first,
            blocks,
            offset=start + (index * tile + inside) * head,
            run_bytes=tokens * head,
            runs=len(heads),
            run_stride=size * head,
            rows=tiles,
            row_stride=tile * head,
        )
        for index, tiles, inside, tokens in _cut(skipped, skipped + count, tile)
    ]
