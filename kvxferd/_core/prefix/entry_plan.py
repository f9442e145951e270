"""Where a rank's part of a block lies in an entry of the prefix pool.

An entry holds one block of the whole model: layer after layer, segment after segment, and within a
segment the blocks of `tp_size` ranks one after another. So ranks of that size copy whole blocks,
and ranks of any other size still find their heads.
"""

import functools
import itertools
from typing import NamedTuple

from kvxferd._core import limits
from kvxferd._core.layout.layout import Layout, groups_of, segments_of
from kvxferd._core.layout.rank import Rank
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import Segment
from kvxferd._core.prefix.extents import Run

GRAIN_BYTES = 4096


class EntryPlan(NamedTuple):
    layers: list[tuple[int, int]]  # for each of the rank's: where it starts, and its kind
    kinds: list[list[list[Run]]]  # for each segment of such a layer: the rank's block, in its order


def can_be_pooled(layout: Layout) -> bool:
    """Whether a prefix's blocks are all that a longer prompt needs of it."""
    first, *others = groups_of(layout)
    return not (others or first.window or first.state or first.dcp_size > 1)


def layer_sizes(layout: Layout) -> list[int]:
    return [_layer_bytes(segments) for segments in segments_of(layout, Rank())]


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def entry_bytes(layout: Layout) -> int:
    return -(-sum(layer_sizes(layout)) // GRAIN_BYTES) * GRAIN_BYTES


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def head_bits(desc: RankDescriptor) -> int:
    """A bit for each head of each segment of each layer that the rank holds."""
    bits = width = 0
    for layer, segments in enumerate(desc.segments):
        for segment in segments:
            if layer in desc.layers:
                bits |= (1 << len(segment.heads)) - 1 << width + segment.heads.start
            width += segment.traits.kv_heads
    return bits


def all_head_bits(layout: Layout) -> int:
    return (1 << sum(s.traits.kv_heads for layer in segments_of(layout, Rank()) for s in layer)) - 1


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def entry_plan(desc: RankDescriptor, tp_size: int) -> EntryPlan:
    return _entry_plan(desc.segments, desc.layers, tp_size)


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def whole_entry_plan(layout: Layout, tp_size: int) -> EntryPlan:
    """For a rank that had every head and layer."""
    return _entry_plan(segments_of(layout, Rank()), range(layout.layers), tp_size)


def _entry_plan(
    segments: tuple[tuple[Segment, ...], ...], layers: range, tp_size: int
) -> EntryPlan:
    starts = [0, *itertools.accumulate(map(_layer_bytes, segments))]
    kinds = list(dict.fromkeys(segments[layer] for layer in layers))
    return EntryPlan(
        [(starts[layer], kinds.index(segments[layer])) for layer in layers],
        [[_runs(s, _layer_bytes(kind[:i]), tp_size) for i, s in enumerate(kind)] for kind in kinds],
    )


def _layer_bytes(segments: tuple[Segment, ...]) -> int:
    return sum(segment.rows * segment.traits.kv_heads * segment.head_bytes for segment in segments)


def _runs(segment: Segment, at: int, tp_size: int) -> list[Run]:
    size, rows, heads = segment.head_bytes, segment.rows, segment.heads
    group = max(segment.traits.kv_heads // tp_size, 1)
    if segment.tiled or len(heads) == group:
        return [(at + heads.start * rows * size, len(heads) * rows * size)]
    runs = []
    for row in range(rows):
        for base in range(heads.start - heads.start % group, heads.stop, group):
            first, end = max(base, heads.start), min(base + group, heads.stop)
            runs.append(
                (at + (base * rows + row * group + first - base) * size, (end - first) * size)
            )
    return runs
