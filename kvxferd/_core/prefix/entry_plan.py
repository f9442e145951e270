"""Where a rank's part of a block lies in an entry of the prefix pool.

An entry holds one block of one cache group, for the whole model: layer after layer, segment after
segment, and within a segment the blocks of `tp_size` ranks one after another. So ranks of that size
copy whole blocks, and ranks of any other size still find their heads. Where ranks share a head's
tokens, each one's share counts as a head here.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvxferd._core import limits
from kvxferd._core.layout.layout import Layout, segments_of
from kvxferd._core.layout.rank import Rank, heads_of
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import Segment

GRAIN_BYTES = 4096
_KEPT = 4 * limits.ENGINE_CONNECTIONS_MAX

Run = tuple[int, int]  # offset, bytes
_Kind = tuple[Segment, ...]


class BlockPart(NamedTuple):
    """What a rank with this place and these layers would hold of a block."""

    tp: int
    tp_size: int
    layers: range

    def heads(self, segment: Segment) -> range:
        return heads_of(Rank(self.tp, self.tp_size), head_count(segment))


class EntryPlan(NamedTuple):
    layers: list[tuple[list[int], int]]  # where it starts in each group's entry, and its kind
    kinds: list[list[tuple[int, list[Run]]]]  # for each segment: its group, and the block in order


def whole_part(layout: Layout) -> BlockPart:
    return BlockPart(0, 1, range(layout.layers))


def head_count(segment: Segment) -> int:
    return segment.traits.kv_heads * segment.shard.ranks


@functools.lru_cache(maxsize=_KEPT)
def group_segments(layout: Layout, group: int) -> tuple[_Kind, ...]:
    """For each of the model's layers."""
    name, layers = layout.groups[group], segments_of(layout, Rank())
    return tuple(tuple(s for s in layer if s.plane.group == name) for layer in layers)


@functools.lru_cache(maxsize=_KEPT)
def entry_bytes(layout: Layout, group: int) -> int:
    return -(-_layer_starts(layout, group)[-1] // GRAIN_BYTES) * GRAIN_BYTES


def layer_bytes(layout: Layout, group: int, part: BlockPart, layer: int) -> int:
    segments = group_segments(layout, group)[layer]
    return sum(s.rows * len(part.heads(s)) * s.head_bytes for s in segments)


@functools.lru_cache(maxsize=_KEPT)
def rank_bits(desc: RankDescriptor, group: int, left_out: frozenset[Segment] = frozenset()) -> int:
    """A bit for each head of each of the group's segments, in each layer that the rank holds."""
    name = desc.layout.groups[group]
    layers = [tuple(s for s in layer if s.plane.group == name) for layer in desc.segments]
    return _bits(layers, desc.layers, lambda s: range(0) if s in left_out else _own_heads(s))


@functools.lru_cache(maxsize=_KEPT)
def part_bits(layout: Layout, group: int, part: BlockPart) -> int:
    return _bits(group_segments(layout, group), part.layers, part.heads)


def rank_plan(
    desc: RankDescriptor, tp_sizes: Sequence[int], left_out: frozenset[Segment] = frozenset()
) -> EntryPlan:
    """`tp_sizes` has the one that arranges each group's entries."""
    groups = desc.layout.groups
    starts = [_layer_starts(desc.layout, group) for group in range(len(groups))]
    kinds = list(dict.fromkeys(desc.segments[layer] for layer in desc.layers))

    def place(kind: _Kind, index: int) -> tuple[int, list[Run]]:
        segment, group = kind[index], groups.index(kind[index].plane.group)
        at = _whole_bytes([s for s in kind[:index] if s.plane.group == groups[group]])
        runs = _runs(segment, _own_heads(segment), at, tp_sizes[group])
        return group, [] if segment in left_out else runs

    return EntryPlan(
        [
            ([at[layer] for at in starts], kinds.index(desc.segments[layer]))
            for layer in desc.layers
        ],
        [[place(kind, index) for index in range(len(kind))] for kind in kinds],
    )


def part_plan(
    layout: Layout, group: int, part: BlockPart, layers: Sequence[int], tp_size: int
) -> EntryPlan:
    """As if the group were the only one, and the part had only these of its layers."""
    segments, starts = group_segments(layout, group), _layer_starts(layout, group)
    kinds = list(dict.fromkeys(segments[layer] for layer in layers))
    return EntryPlan(
        [([starts[layer]], kinds.index(segments[layer])) for layer in layers],
        [
            [
                (0, _runs(s, part.heads(s), _whole_bytes(kind[:i]), tp_size))
                for i, s in enumerate(kind)
            ]
            for kind in kinds
        ],
    )


def _own_heads(segment: Segment) -> range:
    if (shard := segment.shard).ranks == 1:
        return segment.heads
    first = segment.heads.start * shard.ranks + shard.number
    return range(first, first + 1)


def _bits(layers: Sequence[_Kind], held: range, heads: Callable[[Segment], range]) -> int:
    bits = width = 0
    for layer, segments in enumerate(layers):
        for segment in segments:
            if layer in held:
                bits |= (1 << len(own := heads(segment))) - 1 << width + own.start
            width += head_count(segment)
    return bits


@functools.lru_cache(maxsize=_KEPT)
def _layer_starts(layout: Layout, group: int) -> tuple[int, ...]:
    return 0, *itertools.accumulate(map(_whole_bytes, group_segments(layout, group)))


def _whole_bytes(segments: Sequence[Segment]) -> int:
    return sum(segment.rows * head_count(segment) * segment.head_bytes for segment in segments)


def _runs(segment: Segment, heads: range, at: int, tp_size: int) -> list[Run]:
    size, rows = segment.head_bytes, segment.rows
    group = max(head_count(segment) // tp_size, 1)
    if segment.tiled or segment.shard.ranks > 1 or len(heads) == group:
        return [(at + heads.start * rows * size, len(heads) * rows * size)]
    runs = []
    for row in range(rows):
        for base in range(heads.start - heads.start % group, heads.stop, group):
            first, end = max(base, heads.start), min(base + group, heads.stop)
            runs.append(
                (at + (base * rows + row * group + first - base) * size, (end - first) * size)
            )
    return runs
