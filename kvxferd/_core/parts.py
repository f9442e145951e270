"""Which rank sends what to which, between any two ways of splitting one model's KV."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from kvxferd._core.layout import planes_of
from kvxferd._core.party import Party

_PAIRS_KEPT = 1 << 14


class Part(NamedTuple):
    """Some heads of some layers, by their global numbers."""

    layers: range
    heads: tuple[range, ...]  # per plane

    def overlaps(self, other: "Part") -> bool:
        heads = map(_common, self.heads, other.heads)
        return bool(_common(self.layers, other.layers)) and any(heads)


def held_by(party: Party) -> Part:
    return Part(
        party.layers, tuple(plane.heads_of(party.rank) for plane in planes_of(party.layout))
    )


@functools.lru_cache(maxsize=_PAIRS_KEPT)
def part_between(sender: Party, receiver: Party) -> Part | None:
    """Over all of a sending engine's ranks, these cover the receiver once. The layouts must fit.

    The ranks that hold copies of one head take the receivers in turn.
    """
    mine, theirs = held_by(sender), held_by(receiver)
    layers, heads = (
        _common(mine.layers, theirs.layers),
        tuple(map(_common, mine.heads, theirs.heads)),
    )
    if not layers or not all(heads):
        return None
    total, rank = planes_of(sender.layout)[0].kv_heads, sender.rank
    first, end = (-(-head * rank.tp_size // total) for head in (heads[0].start, heads[0].stop))
    if rank.tp_size > total and rank.tp != first + (receiver.rank.tp - first) % (end - first):
        return None
    return Part(layers, heads)


def stage_problem(senders: Iterable[Party], receiver: Party) -> str | None:
    """For all the ranks of a sending engine: a layer that they do not hold exactly once."""
    stages = {sender.rank.pp: sender.layers for sender in senders}
    for layer in receiver.layers:
        if (count := sum(layer in layers for layers in stages.values())) != 1:
            return f"the stage's layers differ: {count} of the sender's stages hold layer {layer}"
    return None


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
