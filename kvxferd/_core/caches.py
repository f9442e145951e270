"""Bounds what the caches keep of peers' parties. They count entries, and one may be megabytes."""

from kvxferd._core import layout, limits, parts, party, plan
from kvxferd._core.party import Party

# Rough bytes, over all the caches, for each of these in a party.
_PER_PACKED_BYTE, _PER_LAYER, _PER_STRAND = 8, 32, 1000
_CACHES = (
    layout.groups_of,
    layout.strands_of,
    parts.held_by,
    parts.part_between,
    party.difference,
    plan.is_plain,
    plan._shares,
)


class Parties:
    """By their packed form. When they weigh too much, every cache starts again."""

    def __init__(self) -> None:
        self.known: dict[bytes, Party] = {}
        self._bytes = 0

    def add(self, packed: bytes, party: Party) -> None:
        strands = sum({id(kind): len(kind) for kind in party.strands}.values())
        self._bytes += (
            _PER_PACKED_BYTE * len(packed)
            + _PER_LAYER * party.layout.layers
            + _PER_STRAND * strands
        )
        if self._bytes > limits.CACHED_PARTY_BYTES_MAX:
            self.clear()
        else:
            self.known[packed] = party

    def clear(self) -> None:
        self.known.clear()
        self._bytes = 0
        for cache in _CACHES:
            cache.cache_clear()
