"""The planner: which rank sends what to which, and where those bytes lie in a request's blocks.

Between any two ways of splitting one model's KV, each pair of ranks has a part: the layers and
heads that one sends the other.

A segment of a layer travels from one rank to another as one byte stream, with the heads that the
two have in common. It goes row by row, unless both keep each head's tokens side by side. Then it
goes tile by tile, and within a tile head by head; a tile is the most tokens that divide both block
sizes. So between equal layouts it is in memory order.

A plan describes that stream by position in one side's block table, so it serves every layer of a
kind and costs the same for any number of blocks.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from kvxferd._core import limits
from kvxferd._core.layout.layout import Group, group_of
from kvxferd._core.layout.rank import Rank, heads_of
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import Segment

_Cut = tuple[int, int, int, int]  # first block, blocks, first row in the block, rows per block


class Part(NamedTuple):
    """Some heads of some layers, by their global numbers.

    Segments with equally many heads are split alike, so `heads` goes by that number.
    """

    layers: range
    heads: tuple[tuple[int, range], ...]

    def overlaps(self, other: "Part") -> bool:
        theirs = dict(other.heads)
        heads = (_common(mine, theirs.get(total, range(0))) for total, mine in self.heads)
        return bool(_common(self.layers, other.layers)) and any(heads)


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


class _Slice(NamedTuple):
    """What moves of one segment."""

    segment: Segment
    group: Group
    heads: range  # counted from the rank's first
    tile: int


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def held_by(desc: RankDescriptor) -> Part:
    totals = _head_counts(desc, desc.layers)
    return Part(desc.layers, tuple((n, heads_of(desc.rank, n)) for n in totals))


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def part_between(sender: RankDescriptor, receiver: RankDescriptor) -> Part | None:
    """Over all of a sending engine's ranks, these cover the receiver once. The layouts must fit."""
    layers = _common(sender.layers, receiver.layers)
    heads = tuple(
        (total, sent)
        for total in _head_counts(sender, layers)
        if (sent := _heads_between(sender.rank, receiver.rank, total))
    )
    return Part(layers, heads) if heads else None


def stage_problem(senders: Iterable[RankDescriptor], receiver: RankDescriptor) -> str | None:
    """For all the ranks of a sending engine: a layer that they do not hold exactly once."""
    stages = {sender.rank.pp: sender.layers for sender in senders}
    for layer in receiver.layers:
        if (count := sum(layer in layers for layers in stages.values())) != 1:
            return f"the stage's layers differ: {count} of the sender's stages hold layer {layer}"
    return None


def _heads_between(sender: Rank, receiver: Rank, total: int) -> range:
    """The ranks that hold copies of one head take the receivers in turn."""
    heads = _common(heads_of(sender, total), heads_of(receiver, total))
    if not heads or sender.tp_size <= total:
        return heads
    first, end = (-(-head * sender.tp_size // total) for head in (heads.start, heads.stop))
    return heads if sender.tp == first + (receiver.tp - first) % (end - first) else range(0)


def _head_counts(desc: RankDescriptor, layers: range) -> list[int]:
    segments = desc.segments
    return sorted({segment.traits.kv_heads for layer in layers for segment in segments[layer]})


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def plan(desc: RankDescriptor, have: int, tokens: int) -> Plan:
    """Covers the rank's tokens [have, tokens), in memory order."""
    return plan_part(desc, desc, held_by(desc), have, tokens)


def plan_part(
    desc: RankDescriptor,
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
    layer_kinds, kinds = _slices(desc, other, part)
    plans = [[_segment_plan(moved, have, tokens, computed) for moved in kind] for kind in kinds]
    return Plan(part.layers.start - desc.first_layer, layer_kinds, plans)


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def is_plain(sender: RankDescriptor, receiver: RankDescriptor, part: Part) -> bool:
    """Whether the part comes as `plan` has it, so that the receiver need not be told about it."""
    whole = held_by(receiver)
    return _slices(receiver, sender, part) == _slices(receiver, receiver, whole) and part == whole


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def _slices(
    desc: RankDescriptor, other: RankDescriptor, part: Part
) -> tuple[list[int], list[tuple[_Slice, ...]]]:
    """The kind of each of the part's layers, and what moves of each kind's segments."""
    heads = dict(part.heads)

    def slice_of(mine: Segment, theirs: Segment) -> _Slice:
        sent, first = heads.get(mine.traits.kv_heads, range(0)), mine.heads.start
        tile = math.gcd(mine.rows, theirs.rows) if mine.tiled and theirs.tiled else 1
        group = group_of(desc.layout, mine.plane)
        return _Slice(mine, group, range(sent.start - first, sent.stop - first), tile)

    mine, theirs = desc.segments, other.segments
    kinds: dict[tuple[_Slice, ...], int] = {}
    by_segments = {
        pair: kinds.setdefault(tuple(map(slice_of, *pair)), len(kinds))
        for pair in dict.fromkeys((mine[layer], theirs[layer]) for layer in part.layers)
    }
    return [by_segments[mine[layer], theirs[layer]] for layer in part.layers], list(kinds)


def _segment_plan(moved: _Slice, have: int, tokens: int, computed: int) -> SegmentPlan:
    segment, group, heads, tile = moved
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
