"""The planner: where a request's bytes lie in its blocks.

A segment of a layer travels from one rank to another as one byte stream, with the heads that the
two have in common. It goes row by row, unless both keep each head's tokens side by side. Then it
goes tile by tile, and within a tile head by head; a tile is the most tokens that divide both block
sizes. So between equal layouts it is in memory order.

A plan describes that stream by position in one side's block table, so it serves every layer of a
kind and costs the same for any number of blocks.
"""

import functools
import math
from typing import NamedTuple

from kvxferd._core import limits
from kvxferd._core.layout.layout import Group, group_of
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import Segment
from kvxferd._core.planning.parts import Part, held_by

_Cut = tuple[int, int, int, int]  # first block, blocks, first row in the block, rows per block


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


class SegmentPlan(NamedTuple):
    """One segment's stream. A block is final when its tokens are, and all are at `tokens`."""

    tokens: int
    block_tokens: int
    spans: list[Span]


class Plan(NamedTuple):
    first_layer: int  # counted from the rank's first
    layer_kinds: list[int]
    kinds: list[list[SegmentPlan]]  # one for each segment of such a layer


class _Share(NamedTuple):
    segment: Segment
    group: Group
    heads: range  # counted from the rank's first
    tile: int


def plan(rank_desc: RankDescriptor, have: int, tokens: int) -> Plan:
    """Covers the rank's tokens [have, tokens), in memory order."""
    return plan_part(rank_desc, rank_desc, held_by(rank_desc), have, tokens)


def plan_part(
    rank_desc: RankDescriptor,
    other: RankDescriptor,
    part: Part,
    have: int,
    tokens: int,
    computed: int = 0,
) -> Plan:
    """The same for a part of them, in the order in which it travels to or from `other`.

    It is compact: a partial block gives only its valid tokens. The exceptions are segments that
    cannot be cut. The engine may be about to compute more than `tokens`, up to `computed`.
    """
    layer_kinds, kinds = _shares(rank_desc, other, part)
    segment_plans = [
        [_segment_plan(share, have, tokens, computed) for share in kind] for kind in kinds
    ]
    return Plan(part.layers.start - rank_desc.first_layer, layer_kinds, segment_plans)


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def is_plain(sender: RankDescriptor, receiver: RankDescriptor, part: Part) -> bool:
    """Whether the part comes as `plan` has it, so that the receiver need not be told about it."""
    whole = held_by(receiver)
    return _shares(receiver, sender, part) == _shares(receiver, receiver, whole) and part == whole


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def _shares(
    rank_desc: RankDescriptor, other: RankDescriptor, part: Part
) -> tuple[list[int], list[tuple[_Share, ...]]]:
    """The kind of each of the part's layers, and what moves of each kind's segments."""
    heads = dict(part.heads)

    def share(mine: Segment, theirs: Segment) -> _Share:
        sent, first = heads.get(mine.traits.kv_heads, range(0)), mine.heads.start
        tile = math.gcd(mine.rows, theirs.rows) if mine.tiled and theirs.tiled else 1
        group = group_of(rank_desc.layout, mine.plane)
        return _Share(mine, group, range(sent.start - first, sent.stop - first), tile)

    mine, theirs = rank_desc.segments, other.segments
    kinds: dict[tuple[_Share, ...], int] = {}
    by_segments = {
        pair: kinds.setdefault(tuple(map(share, *pair)), len(kinds))
        for pair in dict.fromkeys((mine[layer], theirs[layer]) for layer in part.layers)
    }
    return [by_segments[mine[layer], theirs[layer]] for layer in part.layers], list(kinds)


def _segment_plan(share: _Share, have: int, tokens: int, computed: int) -> SegmentPlan:
    segment, group, heads, tile = share
    size, per = group.block_size, segment.traits.per
    if per == "token":
        cuts = _cut(group.first_token(have, tokens), tokens, size)
    else:
        entries = group.entries(have, tokens)
        cuts = [(entries.start, len(entries), 0, segment.rows)]
    if not heads:
        spans = []
    elif segment.tiled:
        spans = [span for cut in cuts for span in _tile_spans(segment, heads, tile, *cut)]
    else:
        spans = [_row_span(segment, heads, *cut) for cut in cuts]
    if group.state:
        return SegmentPlan(tokens, limits.INT32_MAX, spans)
    if group.whole:  # a later token of the last block may change its scale, and so all of it
        tokens = max(tokens, min(computed, -(-tokens // size) * size))
    return SegmentPlan(tokens, size, spans)


def _cut(begin: int, end: int, size: int) -> list[_Cut]:
    """Splits tokens [begin, end) into a partial block, whole blocks and another partial block."""
    parts = []
    while begin < end:
        block, skipped = divmod(begin, size)
        count = min(size - skipped, end - begin)
        blocks = (end - begin) // size if count == size else 1
        parts.append((block, blocks, skipped, count))
        begin += blocks * count
    return parts


def _row_span(
    segment: Segment, heads: range, first: int, blocks: int, skipped: int, count: int
) -> Span:
    size, row_stride, head_stride = segment.head_bytes, segment.row_stride, segment.head_stride
    offset = segment.offset + skipped * row_stride + heads.start * head_stride
    if len(heads) == 1 or head_stride == size:
        size *= len(heads)
        if size == row_stride:
            return Span(first, blocks, offset, count * size, 1, 0)
        return Span(first, blocks, offset, size, count, row_stride)
    if len(heads) * head_stride == row_stride:
        return Span(first, blocks, offset, size, count * len(heads), head_stride)
    return Span(first, blocks, offset, size, len(heads), head_stride, count, row_stride)


def _tile_spans(
    segment: Segment, heads: range, tile: int, first: int, blocks: int, skipped: int, count: int
) -> list[Span]:
    """There are several only for a partial block."""
    head, start = segment.head_bytes, segment.offset + heads.start * segment.head_stride
    if len(heads) == 1 or count == tile == segment.rows:
        return [Span(first, blocks, start + skipped * head, len(heads) * count * head, 1, 0)]
    return [
        Span(
            first,
            blocks,
            offset=start + (index * tile + inside) * head,
            run_bytes=tokens * head,
            runs=len(heads),
            run_stride=segment.head_stride,
            rows=tiles,
            row_stride=tile * head,
        )
        for index, tiles, inside, tokens in _cut(skipped, skipped + count, tile)
    ]
