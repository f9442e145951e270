"""The planner: where a pool keeps its planes, and where a request's bytes lie in its blocks.

A plane of a layer travels as one byte stream: block after block, and within a block the requested
tokens in memory order. A plan describes that stream by position in the block table, so it serves
every layer and both sides, and it costs the same for any number of blocks.
"""

from typing import NamedTuple

from kvxferd._core.layout import Layout, Plane, Rank, planes_of

_PAGE_BYTES = 4096


class Site(NamedTuple):
    """Block b of this plane starts `offset + b * block_bytes` into the pool."""

    offset: int
    block_bytes: int


class Arrangement(NamedTuple):
    sites: list[list[Site]]  # per layer of the rank, per plane
    size: int


class Span(NamedTuple):
    """The same runs of bytes in each of the table's entries [first_block, first_block + blocks)."""

    first_block: int
    blocks: int
    offset: int
    run_bytes: int
    runs: int
    run_stride: int


class Plan(NamedTuple):
    tokens: int
    block_tokens: int
    planes: list[list[Span]]


def arrange(layout: Layout, rank: Rank, layer_count: int, blocks: int) -> Arrangement:
    """Layer after layer and plane after plane, each starting on a page."""
    sites: list[list[Site]] = []
    size = 0
    for _ in range(layer_count):
        sites.append([])
        for plane in planes_of(layout):
            block_bytes = plane.block_bytes(rank, layout.block_size)
            sites[-1].append(Site(size, block_bytes))
            size += -(-blocks * block_bytes // _PAGE_BYTES) * _PAGE_BYTES
    return Arrangement(sites, size)


def plan(layout: Layout, rank: Rank, have: int, tokens: int) -> Plan:
    """Covers tokens [have, tokens) and not a byte more."""
    size = layout.block_size
    cuts = _cut(have, tokens, size)
    planes = [[_span(plane, rank, size, *cut) for cut in cuts] for plane in planes_of(layout)]
    return Plan(tokens, size, planes)


def _cut(begin: int, end: int, size: int) -> list[tuple[int, int, int, int]]:
    """Splits tokens [begin, end) into a partial block, whole blocks and another partial block.

    Each part is (first block, blocks, first token in the block, tokens per block).
    """
    parts = []
    while begin < end:
        block, skipped = divmod(begin, size)
        count = min(size - skipped, end - begin)
        blocks = (end - begin) // size if count == size else 1
        parts.append((block, blocks, skipped, count))
        begin += blocks * count
    return parts


def _span(
    plane: Plane, rank: Rank, size: int, first: int, blocks: int, skipped: int, count: int
) -> Span:
    heads, head = plane.heads_on(rank), plane.head_bytes
    if plane.order == "NHD" or count == size:
        return Span(first, blocks, skipped * heads * head, count * heads * head, 1, 0)
    return Span(first, blocks, skipped * head, count * head, heads, size * head)
