"""Where a rank's pool keeps its planes."""

from collections.abc import Sequence
from typing import NamedTuple

from kvxferd._core.layout import group_of, planes_of
from kvxferd._core.party import Party
from kvxferd._core.strands import block_bytes

_PAGE_BYTES = 4096


class Site(NamedTuple):
    """Block b of this plane starts `offset + b * block_bytes` into the pool."""

    offset: int
    block_bytes: int
    group: int


class PoolMap(NamedTuple):
    sites: dict[int, dict[str, Site]]  # by layer and plane
    size: int


def arrange(party: Party, blocks: Sequence[int]) -> PoolMap:
    """Layer after layer and plane after plane, each starting on a page. `blocks` is per group."""
    layout, size = party.layout, 0
    sites: dict[int, dict[str, Site]] = {layer: {} for layer in party.layers}
    for layer in party.layers:
        for plane in planes_of(layout, layer):
            group = layout.groups.index(plane.group)
            each = block_bytes(plane, party.rank, group_of(layout, plane).block_size)
            sites[layer][plane.name] = Site(size, each, group)
            size += -(-blocks[group] * each // _PAGE_BYTES) * _PAGE_BYTES
    return PoolMap(sites, size)


def strand_sites(party: Party, pool: PoolMap) -> list[list[Site]]:
    """For each of the rank's layers, the site of each strand's plane."""
    strands = party.strands
    return [[pool.sites[layer][s.plane.name] for s in strands[layer]] for layer in party.layers]
