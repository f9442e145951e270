"""The parts in which blocks go to a tier, where no one node has all their heads and layers."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from kvxferd._core import limits
from kvxferd._core.layout.layout import Layout
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import Segment
from kvxferd._core.prefix.entry_plan import (
    BlockPart,
    group_segments,
    head_count,
    part_bits,
    rank_bits,
    whole_part,
)

TP_PARTS_MAX = 64

Cover = tuple[BlockPart, ...]


def union(bits: Iterable[int]) -> int:
    return functools.reduce(int.__or__, bits, 0)


def parts_of(ranks: Sequence[RankDescriptor], group: int) -> Cover:
    """The fewest that make up just what these ranks of one engine hold. There are none if their
    heads fall into no such parts."""
    layout, tp_size = ranks[0].layout, ranks[0].rank.tp_size
    whole = whole_part(layout)
    if union(rank_bits(desc, group) for desc in ranks) == part_bits(layout, group, whole):
        return (whole,)
    stages = [
        _stage_parts(layout, group, tp_size, layers, bits)
        for layers in dict.fromkeys(desc.layers for desc in ranks)
        if (bits := union(rank_bits(desc, group) for desc in ranks if desc.layers == layers))
    ]
    return tuple(itertools.chain(*stages)) if all(stages) else ()


def _stage_parts(layout: Layout, group: int, tp_size: int, layers: range, bits: int) -> Cover:
    counts = {head_count(s) for layer in layers for s in group_segments(layout, group)[layer]}
    for size in range(1, min(tp_size, TP_PARTS_MAX) + 1):
        if tp_size % size or any(count > size and count % size for count in counts):
            continue
        parts = (BlockPart(tp, size, layers) for tp in reversed(range(size)))
        by_bits = {part_bits(layout, group, part): part for part in parts}
        within = {its: part for its, part in by_bits.items() if not its & ~bits}
        if union(within) == bits:
            return tuple(reversed(within.values()))
    return ()


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def cover_from(layout: Layout, group: int, bits: int, held: Cover) -> Cover | None:
    """Some of these parts that have all those heads between them. Earlier ones are preferred."""
    for first in range(len(held)):
        chosen: list[BlockPart] = []
        lacking = bits
        for part in held[first:]:
            its = part_bits(layout, group, part)
            if its & lacking and all(_go_together(part, other) for other in chosen):
                chosen.append(part)
                lacking &= ~its
        if not lacking:
            return tuple(chosen)
    return None


def _go_together(a: BlockPart, b: BlockPart) -> bool:
    """A layer comes from one way of splitting it, so that no head is a mix of two engines' KV."""
    if a.layers == b.layers:
        return a.tp_size == b.tp_size
    return a.layers.stop <= b.layers.start or b.layers.stop <= a.layers.start


def saved_by_others(desc: RankDescriptor, earlier: Iterable[RankDescriptor]) -> frozenset[Segment]:
    """The segments of which an earlier rank on the node has a copy, beside heads of its own. Two
    saves cannot write one head, so this rank would otherwise have to wait for that one."""
    groups, found = desc.layout.groups, set[Segment]()
    for other in earlier:
        if other.layers != desc.layers:
            continue
        differ = {g for n, g in enumerate(groups) if rank_bits(desc, n) != rank_bits(other, n)}
        kinds = {id(desc.segments[layer]): layer for layer in desc.layers}
        for layer in kinds.values():
            found.update(
                mine
                for mine, theirs in zip(desc.segments[layer], other.segments[layer], strict=True)
                if mine.plane.group in differ
                and (mine.heads, mine.shard) == (theirs.heads, theirs.shard)
            )
    return frozenset(found)
