"""The planner: which rank sends what to which, and where those bytes lie in a request's blocks.

Between any two ways of splitting one model's KV, each pair of ranks has a part: the layers and
heads that one sends the other. Where either is sharded by token, a part has one head, and only the
tokens that both hold.

A segment of a layer travels from one rank to another as one byte stream, with the heads that the
two have in common. It goes row by row, unless both keep each head's tokens side by side. Then it
goes tile by tile, and within a tile head by head; a tile is the most tokens that divide both block
sizes. So between equal layouts it is in memory order.

A plan describes that stream by position in one side's block table, so it serves every layer of a
kind. It costs the same for any number of blocks, unless a token shard takes only some of them.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from kvxferd._core import limits
from kvxferd._core.layout.layout import Group, group_of, version_of
from kvxferd._core.layout.rank import Rank, heads_of
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import Segment
from kvxferd._core.layout.token_shard import UNSHARDED, Rows, TokenShard, rows_shared

_Cut = tuple[int, int, int, int]  # first block, blocks, first row in the block, rows per block
_Split = tuple[int, TokenShard, TokenShard]  # a segment's heads; the sender's and receiver's rows


class Part(NamedTuple):
    """Some heads of some layers, by their global numbers.

    Segments with equal head counts and token shards are split alike, so `heads` goes by those.
    """

    sender: RankDescriptor
    layers: range
    heads: tuple[tuple[_Split, range], ...]
    whole: bool  # it is all that the receiver holds


class PartSet(Struct, eq=False):
    """Parts of one receiver, from senders whose engines shard their tokens alike."""

    # By layers, with a bit for each head.
    _heads: dict[_Split, dict[range, int]] = field(default_factory=dict)

    def add(self, part: Part) -> None:
        for split, heads in part.heads:
            stages = self._heads.setdefault(split, {})
            stages[part.layers] = stages.get(part.layers, 0) | _bits(heads)

    def overlaps(self, part: Part) -> bool:
        return any(
            taken & _bits(heads) and _common(layers, part.layers)
            for split, heads in part.heads
            for layers, taken in self._heads.get(split, {}).items()
        )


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

    @property
    def is_empty(self) -> bool:
        return not any(segment.spans for kind in self.kinds for segment in kind)


class _Slice(NamedTuple):
    """What moves of one segment."""

    segment: Segment
    group: Group
    heads: range  # counted from the rank's first
    tile: int
    among: TokenShard  # only the rows that this holds too


class PlanTemplate:
    """All that a plan follows from, but its tokens. Ranks whose plans are alike share one."""

    def __init__(
        self, first_layer: int, layer_kinds: Sequence[int], kinds: Sequence[tuple[_Slice, ...]]
    ) -> None:
        self._first_layer, self._layer_kinds, self._kinds = first_layer, list(layer_kinds), kinds
        # Or else its plans grow with their tokens.
        self.is_small = all(moved.among.ranks == 1 for kind in kinds for moved in kind)

    def plan(self, have: int, tokens: int, computed: int = 0) -> Plan:
        """Covers tokens [have, tokens), in the order in which they travel.

        It is compact: a partial block gives only its valid tokens. The exceptions are segments that
        cannot be cut. The engine may be about to compute more than `tokens`, up to `computed`.
        """
        plans = [[_segment_plan(m, have, tokens, computed) for m in kind] for kind in self._kinds]
        return Plan(self._first_layer, self._layer_kinds, plans)


_shared_template = functools.lru_cache(maxsize=limits.PLANS_KEPT)(PlanTemplate)


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def held_by(desc: RankDescriptor) -> Part:
    heads = ((split, heads_of(desc.rank, split[0])) for split in _splits(desc, desc, desc.layers))
    return Part(desc, desc.layers, tuple(heads), whole=True)


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def part_between(sender: RankDescriptor, receiver: RankDescriptor) -> Part | None:
    """Over all of a sending engine's ranks, these cover the receiver once. The layouts must fit."""
    layers = _common(sender.layers, receiver.layers)
    splits = _splits(sender, receiver, layers)
    sent = {split: _heads_between(sender.rank, receiver.rank, *split) for split in splits}
    whole = layers == receiver.layers and all(
        heads == heads_of(receiver.rank, total) and held.includes(wanted)
        for (total, held, wanted), heads in sent.items()
    )
    heads = tuple(item for item in sent.items() if item[1])
    return Part(sender, layers, heads, whole) if heads else None


@dataclass(slots=True)
class Partners:
    """What is known of whom one rank has a part with in one stage, with a bit for each `tp`."""

    tried: int = 0
    found: int = 0


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def known_partners(rank_desc: RankDescriptor, stage: Hashable, sending: bool) -> Partners:
    """Empty at first. It is filled in as ranks call."""
    return Partners()


def serves(sender: RankDescriptor, receiver: RankDescriptor, have: int, tokens: int) -> bool:
    """Whether the two have a part. A token shard or a last chunk may have none of the tokens."""
    part = part_between(sender, receiver)
    if part is None or version_of(sender.layout) == version_of(receiver.layout) == 1:
        return part is not None
    return any(
        segment.shard.shares_some(among, *_rows_moved(segment, group, have, tokens))
        for kind in _slices(receiver, sender, part)[1]
        for segment, group, heads, _, among in kind
        if heads
    )


def stage_problem(senders: Iterable[RankDescriptor], receiver: RankDescriptor) -> str | None:
    """For all the ranks of a sending engine: a layer that they do not hold exactly once."""
    stages = {sender.rank.pp: sender.layers for sender in senders}
    for layer in receiver.layers:
        if (count := sum(layer in layers for layers in stages.values())) != 1:
            return f"the stage's layers differ: {count} of the sender's stages hold layer {layer}"
    return None


def _heads_between(
    sender: Rank, receiver: Rank, total: int, held: TokenShard, wanted: TokenShard
) -> range:
    """The ranks that hold copies of one head's tokens take the receivers in turn."""
    if not held.meets(wanted):
        return range(0)
    heads = _common(heads_of(sender, total), heads_of(receiver, total))
    if not heads or sender.tp_size <= total:
        return heads
    first, end = (-(-head * sender.tp_size // total) for head in (heads.start, heads.stop))
    copies = range(first + held.number, end, held.ranks)
    chosen = copies[(receiver.tp - first) // held.ranks % len(copies)]
    return heads if sender.tp == chosen else range(0)


def _splits(sender: RankDescriptor, receiver: RankDescriptor, layers: range) -> list[_Split]:
    sent, wanted = sender.segments, receiver.segments
    kinds = {(id(sent[n]), id(wanted[n])): (sent[n], wanted[n]) for n in layers}
    return sorted({_split(*pair) for kind in kinds.values() for pair in zip(*kind, strict=True)})


def _split(sent: Segment, wanted: Segment) -> _Split:
    return sent.traits.kv_heads, sent.shard, wanted.shard


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _bits(heads: range) -> int:
    return ((1 << len(heads)) - 1) << heads.start


def plan_blocks(
    desc: RankDescriptor,
    entries: Sequence[range],
    state_tokens: int,
    left_out: frozenset[Segment] = frozenset(),
) -> Plan:
    """Covers these entries of each group's table whole, in memory order. A state's table has an
    entry for each `state_tokens`."""

    def whole(moved: _Slice) -> SegmentPlan:
        segment, group, heads, tile, _ = moved
        blocks = entries[desc.layout.groups.index(group.name)]
        cut, spans = (blocks.start, len(blocks), 0, segment.rows), []
        if blocks and segment not in left_out:
            tiled = segment.tiled
            spans = (
                _tile_spans(segment, heads, tile, *cut)
                if tiled
                else [_row_span(segment, heads, *cut)]
            )
        if group.state:
            return SegmentPlan(blocks.stop * state_tokens, limits.INT32_MAX, spans)
        return SegmentPlan(blocks.stop * group.block_size, group.block_size, spans)

    layer_kinds, kinds = _slices(desc, desc, held_by(desc))
    return Plan(0, layer_kinds, [list(map(whole, kind)) for kind in kinds])


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def template_between(desc: RankDescriptor, other: RankDescriptor, part: Part) -> PlanTemplate:
    """A slice counts its heads from the rank's first, so it does not matter which those are."""
    layer_kinds, kinds = _slices(desc, other, part)
    alike = tuple(
        tuple(moved._replace(segment=moved.segment._replace(heads=range(0))) for moved in kind)
        for kind in kinds
    )
    return _shared_template(part.layers.start - desc.first_layer, tuple(layer_kinds), alike)


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def whole_template(desc: RankDescriptor) -> PlanTemplate:
    return template_between(desc, desc, held_by(desc))


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def sender_template(sender: RankDescriptor, receiver: RankDescriptor) -> tuple[PlanTemplate, bool]:
    """For two ranks that have a part, and whether that `is_plain`."""
    part = part_between(sender, receiver)
    assert part is not None
    return template_between(sender, receiver, part), is_plain(sender, receiver, part)


def is_plain(sender: RankDescriptor, receiver: RankDescriptor, part: Part) -> bool:
    """Whether the part comes as `plan` has it, so that the receiver need not be told about it."""
    whole = held_by(receiver)
    return part.whole and _slices(receiver, sender, part) == _slices(receiver, receiver, whole)


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def _slices(
    desc: RankDescriptor, other: RankDescriptor, part: Part
) -> tuple[list[int], list[tuple[_Slice, ...]]]:
    """The kind of each of the part's layers, and what moves of each kind's segments."""
    heads, sending = dict(part.heads), desc == part.sender

    def slice_of(mine: Segment, theirs: Segment) -> _Slice:
        split = _split(mine, theirs) if sending else _split(theirs, mine)
        sent, first = heads.get(split, range(0)), mine.heads.start
        tile = math.gcd(mine.rows, theirs.rows) if mine.tiled and theirs.tiled else 1
        group = group_of(desc.layout, mine.plane)
        among = UNSHARDED if theirs.shard.includes(mine.shard) else theirs.shard
        return _Slice(mine, group, range(sent.start - first, sent.stop - first), tile, among)

    mine, theirs = desc.segments, other.segments
    kinds: dict[tuple[_Slice, ...], int] = {}
    by_segments = {
        pair: kinds.setdefault(tuple(map(slice_of, *pair)), len(kinds))
        for pair in dict.fromkeys((mine[layer], theirs[layer]) for layer in part.layers)
    }
    return [by_segments[mine[layer], theirs[layer]] for layer in part.layers], list(kinds)


def _segment_plan(moved: _Slice, have: int, tokens: int, computed: int) -> SegmentPlan:
    segment, group, heads, tile, among = moved
    size, shard = group.block_size, segment.shard
    begin, end = _rows_moved(segment, group, have, tokens)
    cuts = _cut(shard.held_before(begin), shard.held_before(end), segment.rows)
    if not heads:
        spans = []
    elif among.ranks > 1:
        shared = rows_shared(shard, among, segment.rows, begin, end)
        spans = [_shard_span(segment, heads.start, rows) for rows in shared]
    elif segment.tiled:
        spans = [span for cut in cuts for span in _tile_spans(segment, heads, tile, *cut)]
    else:
        spans = [_row_span(segment, heads, *cut) for cut in cuts]
    if group.state:
        return SegmentPlan(tokens, limits.INT32_MAX, spans)
    if group.whole:  # a later token of the last block may change its scale, and so all of it
        tokens = max(tokens, min(computed, -(-tokens // size) * size))
    return SegmentPlan(tokens, size, spans)


def _rows_moved(segment: Segment, group: Group, have: int, tokens: int) -> tuple[int, int]:
    """Counted over all token shards."""
    if segment.traits.per == "token":
        return group.first_token(have, tokens), tokens
    if segment.traits.per == "block" and segment.traits.dcp is None:
        group = group._replace(block_size=group.rows, dcp_size=1)
    entries, rows = group.entries(have, tokens), segment.rows * group.dcp_size
    return entries.start * rows, entries.stop * rows


def _shard_span(segment: Segment, head: int, rows: Rows) -> Span:
    size, stride = segment.head_bytes, segment.row_stride
    place = *rows[:2], segment.offset + rows.first * stride + head * segment.head_stride
    if size == stride or rows.length == 1:
        return Span(*place, rows.length * size, rows.repeats, rows.step * stride)
    return Span(*place, size, rows.length, stride, rows.repeats, rows.step * stride)


def _cut(begin: int, end: int, size: int) -> list[_Cut]:
    """Splits rows [begin, end) into a partial block, whole blocks and another partial block."""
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
