"""How many bytes a rank's tokens make."""

import functools

from kvxferd._core import limits
from kvxferd._core.layout.rank_descriptor import RankDescriptor


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def token_bytes(rank_desc: RankDescriptor) -> int:
    """In all of the rank's layers. It is an estimate: windows count in full, and states not."""
    segments = [segment for layer in rank_desc.layers for segment in rank_desc.segments[layer]]
    return sum(
        len(segment.heads) * segment.head_bytes // (segment.traits.block_size or 1)
        for segment in segments
        if segment.traits.per != "request"
    )
