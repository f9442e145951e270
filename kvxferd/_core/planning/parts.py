"""Which rank sends what to which, between any two ways of splitting one model's KV."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from kvxferd._core import limits
from kvxferd._core.layout.rank import Rank, heads_of
from kvxferd._core.layout.rank_descriptor import RankDescriptor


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


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def held_by(rank_desc: RankDescriptor) -> Part:
    totals = _head_counts(rank_desc, rank_desc.layers)
    return Part(
        rank_desc.layers, tuple((total, heads_of(rank_desc.rank, total)) for total in totals)
    )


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


def _head_counts(rank_desc: RankDescriptor, layers: range) -> list[int]:
    segments = rank_desc.segments
    return sorted({segment.traits.kv_heads for layer in layers for segment in segments[layer]})


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
