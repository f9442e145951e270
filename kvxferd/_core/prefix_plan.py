"""Where a rank's part of a block lies in an entry of the prefix pool.

An entry holds one block of the whole model: layer after layer, strand after strand, and within a
strand the blocks of `tp_size` ranks one after another. So ranks of that size copy whole blocks, and
ranks of any other size still find their heads.
"""

import functools
import itertools
from typing import NamedTuple

from kvxferd._core import limits
from kvxferd._core.extents import Run
from kvxferd._core.layout import Layout, groups_of, strands_of
from kvxferd._core.party import Party
from kvxferd._core.rank import Rank
from kvxferd._core.strands import Strand

GRAIN_BYTES = 4096


class Shelving(NamedTuple):
    layers: list[tuple[int, int]]  # for each of the rank's: where it starts, and its kind
    kinds: list[list[list[Run]]]  # for each strand of such a layer: the rank's block, in its order


def can_be_pooled(layout: Layout) -> bool:
    """Whether a prefix's blocks are all that a longer prompt needs of it."""
    first, *others = groups_of(layout)
    return not (others or first.window or first.state)


def layer_sizes(layout: Layout) -> list[int]:
    return [_layer_bytes(strands) for strands in strands_of(layout, Rank())]


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def entry_bytes(layout: Layout) -> int:
    return -(-sum(layer_sizes(layout)) // GRAIN_BYTES) * GRAIN_BYTES


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def parts_of(party: Party) -> int:
    """A bit for each head of each strand of each layer that the rank holds."""
    bits = width = 0
    for layer, strands in enumerate(party.strands):
        for strand in strands:
            if layer in party.layers:
                bits |= (1 << len(strand.heads)) - 1 << width + strand.heads.start
            width += strand.traits.kv_heads
    return bits


def all_parts(layout: Layout) -> int:
    return (1 << sum(s.traits.kv_heads for layer in strands_of(layout, Rank()) for s in layer)) - 1


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def shelving(party: Party, tp_size: int) -> Shelving:
    return _shelving(party.strands, party.layers, tp_size)


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def whole_shelving(layout: Layout, tp_size: int) -> Shelving:
    """For a rank that had every head and layer."""
    return _shelving(strands_of(layout, Rank()), range(layout.layers), tp_size)


def _shelving(strands: tuple[tuple[Strand, ...], ...], layers: range, tp_size: int) -> Shelving:
    starts = [0, *itertools.accumulate(map(_layer_bytes, strands))]
    kinds = list(dict.fromkeys(strands[layer] for layer in layers))
    return Shelving(
        [(starts[layer], kinds.index(strands[layer])) for layer in layers],
        [[_runs(s, _layer_bytes(kind[:i]), tp_size) for i, s in enumerate(kind)] for kind in kinds],
    )


def _layer_bytes(strands: tuple[Strand, ...]) -> int:
    return sum(strand.rows * strand.traits.kv_heads * strand.head_bytes for strand in strands)


def _runs(strand: Strand, at: int, tp_size: int) -> list[Run]:
    size, rows, heads = strand.head_bytes, strand.rows, strand.heads
    group = max(strand.traits.kv_heads // tp_size, 1)
    if strand.tiled or len(heads) == group:
        return [(at + heads.start * rows * size, len(heads) * rows * size)]
    runs = []
    for row in range(rows):
        for base in range(heads.start - heads.start % group, heads.stop, group):
            first, end = max(base, heads.start), min(base + group, heads.stop)
            runs.append(
                (at + (base * rows + row * group + first - base) * size, (end - first) * size)
            )
    return runs
