"""Bounds what the caches keep of peers' rank descriptors. They count entries, and one may be
megabytes."""

from kvxferd._core import limits, planner
from kvxferd._core.layout import layout
from kvxferd._core.layout import rank_descriptor as rank_desc
from kvxferd._core.layout.rank_descriptor import RankDescriptor

# Rough bytes, over all the caches, for each of these in a rank descriptor.
_PER_PACKED_BYTE, _PER_LAYER, _PER_SEGMENT = 8, 32, 1000
_CACHES = (
    layout.groups_of,
    layout.segments_of,
    layout.version_of,
    planner.held_by,
    planner.part_between,
    rank_desc.difference,
    planner.sender_template,
    planner.whole_template,
    planner._slices,  # noqa: SLF001
    planner.template_between,
    planner.known_partners,
)


class DescriptorCache:
    """By their packed form. When they weigh too much, every cache starts again."""

    def __init__(self) -> None:
        self.known: dict[bytes, RankDescriptor] = {}
        self._bytes = 0

    def add(self, packed: bytes, rank_desc: RankDescriptor) -> None:
        segments = sum({id(kind): len(kind) for kind in rank_desc.segments}.values())
        self._bytes += (
            _PER_PACKED_BYTE * len(packed)
            + _PER_LAYER * rank_desc.layout.layers
            + _PER_SEGMENT * segments
        )
        if self._bytes > limits.CACHED_RANK_DESC_BYTES_MAX:
            self.clear()
        else:
            self.known[packed] = rank_desc

    def clear(self) -> None:
        self.known.clear()
        self._bytes = 0
        for cache in _CACHES:
            cache.cache_clear()
