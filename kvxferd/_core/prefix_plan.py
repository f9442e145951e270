"""Where a rank's part of a block lies in an entry of the prefix pool.

An entry holds one block of the whole model: layer after layer, plane after plane, and within a
plane the blocks of `tp_size` ranks one after another. So ranks of that size copy whole blocks, and
ranks of any other size still find their heads.
"""

import functools
from typing import NamedTuple

from kvxferd._core import limits
from kvxferd._core.extents import Run
from kvxferd._core.layout import Layout, Plane, Rank, planes_of
from kvxferd._core.party import Party

GRAIN_BYTES = 4096


class Shelving(NamedTuple):
    planes: list[list[Run]]  # the rank's block of its first layer, in its own order
    layers: int
    layer_bytes: int  # from one layer to the next


def entry_bytes(layout: Layout) -> int:
    return -(-layout.layers * _layer_bytes(layout) // GRAIN_BYTES) * GRAIN_BYTES


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def parts_of(party: Party) -> int:
    """A bit for each head of each plane of each layer that the rank holds."""
    in_layer = width = 0
    for plane in planes_of(party.layout):
        heads = plane.heads_of(party.rank)
        in_layer |= (1 << len(heads)) - 1 << width + heads.start
        width += plane.kv_heads
    return sum(in_layer << layer * width for layer in party.layers)


def all_parts(layout: Layout) -> int:
    return (1 << layout.layers * sum(plane.kv_heads for plane in planes_of(layout))) - 1


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def shelving(party: Party, tp_size: int) -> Shelving:
    layout = party.layout
    at = party.first_layer * _layer_bytes(layout)
    planes = []
    for plane in planes_of(layout):
        group = plane.heads_on(Rank(tp_size=tp_size))
        runs = _runs(plane, layout.block_size, plane.heads_of(party.rank), group)
        planes.append([(at + offset, size) for offset, size in runs])
        at += plane.block_bytes(Rank(), layout.block_size)
    return Shelving(planes, party.layer_count, _layer_bytes(layout))


def _layer_bytes(layout: Layout) -> int:
    return sum(plane.block_bytes(Rank(), layout.block_size) for plane in planes_of(layout))


def _runs(plane: Plane, tokens: int, heads: range, group: int) -> list[Run]:
    size = plane.head_bytes
    if plane.order == "HND" or len(heads) == group:
        return [(heads.start * tokens * size, len(heads) * tokens * size)]
    runs = []
    for token in range(tokens):
        for base in range(heads.start - heads.start % group, heads.stop, group):
            first, end = max(base, heads.start), min(base + group, heads.stop)
            runs.append(
                ((base * tokens + token * group + first - base) * size, (end - first) * size)
            )
    return runs
