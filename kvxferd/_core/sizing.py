"""How many bytes a rank's tokens make."""

import functools

from kvxferd._core import limits
from kvxferd._core.party import Party


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def token_bytes(party: Party) -> int:
    """In all of the rank's layers. It is an estimate: windows count in full, and states not."""
    strands = [strand for layer in party.layers for strand in party.strands[layer]]
    return sum(
        len(strand.heads) * strand.head_bytes // (strand.traits.block_size or 1)
        for strand in strands
        if strand.traits.per != "request"
    )
