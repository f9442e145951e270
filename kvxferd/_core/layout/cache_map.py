"""Where a rank's cache keeps its planes."""

from collections.abc import Sequence
from typing import NamedTuple

from kvxferd._core.layout.layout import group_of, planes_of
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import block_bytes

_PAGE_BYTES = 4096


class Site(NamedTuple):
    """Block b of this plane starts `offset + b * block_bytes` into the cache."""

    offset: int
    block_bytes: int
    group: int


class CacheMap(NamedTuple):
    sites: dict[int, dict[str, Site]]  # by layer and plane
    size: int


def arrange(desc: RankDescriptor, blocks: Sequence[int]) -> CacheMap:
    """Layer after layer and plane after plane, each starting on a page. `blocks` is per group."""
    layout, size = desc.layout, 0
    sites: dict[int, dict[str, Site]] = {layer: {} for layer in desc.layers}
    for layer in desc.layers:
        for plane in planes_of(layout, layer):
            group = layout.groups.index(plane.group)
            each = block_bytes(plane, desc.rank, group_of(layout, plane).rows)
            sites[layer][plane.name] = Site(size, each, group)
            size += -(-blocks[group] * each // _PAGE_BYTES) * _PAGE_BYTES
    return CacheMap(sites, size)


def segment_sites(desc: RankDescriptor, cache: CacheMap) -> list[list[Site]]:
    """For each of the rank's layers, the site of each segment's plane."""
    segments = desc.segments
    return [[cache.sites[layer][s.plane.name] for s in segments[layer]] for layer in desc.layers]
