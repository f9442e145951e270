"""Where a plane's bytes lie in one rank's block.

A segment is what travels as one stream: a plane, or a section of one. Whatever its plane's form, it
is rows of heads. A row is a token, a whole block, or a row of a recurrent state. So the planner
knows nothing of forms, and two sides fit if their segments do.
"""

import math
from typing import Literal, NamedTuple

from kvxferd._core.layout.rank import Rank, heads_of
from kvxferd._core.layout.token_shard import UNSHARDED, TokenShard
from kvxferd._core.planes import DTYPE_BYTES, Plane, Section


class Traits(NamedTuple):
    """What both sides must share, under the names that callers know."""

    per: Literal["token", "block", "request"]
    dtype: str
    format: str | None
    shape: tuple[int, ...] | None
    kv_heads: int
    head_dim: int
    window: int | None
    block_size: int | None  # of a segment whose row is a whole block
    dcp: str | None = None  # of such a segment, if a block's tokens do not follow one another
    rows: int = 1  # in a block of such a segment
    chunked: bool = False  # its window is the last chunk of that size


class Segment(NamedTuple):
    name: str
    plane: Plane
    traits: Traits
    rows: int  # in a block
    heads: range  # that the rank holds
    head_bytes: int
    offset: int  # in the block
    row_stride: int
    head_stride: int
    shard: TokenShard = UNSHARDED  # of its rows

    @property
    def tiled(self) -> bool:
        """Whether each head's tokens lie side by side."""
        return self.plane._order == "HND" and self.plane._form != "interleaved"


def axis_names(plane: Plane) -> str | None:
    """Of a plain per-token plane's tensor, for error messages."""
    grid = "tokens, heads" if plane._order == "NHD" else "heads, tokens"
    return f"blocks, {grid}, head_dim" if plane._form == "tokens" else None


def block_shape(plane: Plane, rank: Rank, block_size: int) -> tuple[int, ...]:
    """The shape of the rank's tensor, without its first axis."""
    heads, sections = len(heads_of(rank, plane._kv_heads)), plane._sections
    grid = (block_size, heads) if plane._order == "NHD" else (heads, block_size)
    match plane._form:
        case "tokens":
            return *grid, plane._head_dim
        case "interleaved":
            return *grid, sum(section.width for section in sections)
        case "stacked":
            return len(sections), *grid, sections[0].width
        case "blocks":
            return *[plane._rows] * (plane._rows > 1), heads, plane._head_dim
        case "opaque":
            return plane._shape
        case "state":
            length = sum(len(heads_of(rank, heads)) * width for _, heads, width in sections)
            return *plane._shape[: plane._axis], length, *plane._shape[plane._axis + 1 :]


def block_bytes(plane: Plane, rank: Rank, block_size: int) -> int:
    return math.prod(block_shape(plane, rank, block_size)) * DTYPE_BYTES[plane.dtype]


def check_split(plane: Plane, rank: Rank, dcp_size: int) -> None:
    if dcp_size > 1 and rank.tp_size % (dcp_size * plane._kv_heads):
        raise ValueError(
            f"dcp_size {dcp_size} needs that many ranks for each of the {plane._kv_heads} heads of "
            f"{plane.name}, and tp_size is {rank.tp_size}"
        )
    if plane._form == "opaque" and plane._kv_heads > rank.tp_size:
        raise ValueError(
            f"{plane.name} has {plane._kv_heads} shards, and tp_size is only {rank.tp_size}"
        )
    for section in _sections(plane):
        if section.heads > rank.tp_size and section.heads % rank.tp_size:
            count = "a part of" if plane._form == "state" else "kv_heads"
            raise ValueError(
                f"{count} {section.heads} cannot be split over tp_size {rank.tp_size} "
                f"in {plane.name}"
            )


def segments_in(
    plane: Plane, rank: Rank, block_size: int, shard: TokenShard, chunked: bool
) -> list[Segment]:
    if plane._form == "state":
        return _state_segments(plane, rank)
    whole = plane._form in ("blocks", "opaque")
    rows, held = plane._rows if whole else block_size, heads_of(rank, plane._kv_heads)
    item_bytes, sections = DTYPE_BYTES[plane.dtype], _sections(plane)
    interleaved = plane._form == "interleaved"
    pitch = item_bytes * (sum(s.width for s in sections) if interleaved else sections[0].width)
    strides = (len(held) * pitch, pitch) if plane._order == "NHD" else (pitch, rows * pitch)
    dcp = None
    if whole:
        if shard.ranks > 1 and shard.interleave < block_size:
            dcp = f"dcp_size {shard.ranks}, dcp_interleave {shard.interleave}"
        shard = shard._replace(interleave=rows) if shard.ranks > 1 else shard
    segments, offset = [], 0
    for name, heads, width in sections:
        packing = (plane.dtype, plane._format, plane._shape or None, heads, width, plane._window)
        traits = Traits("token", *packing, None, chunked=chunked)
        if whole:
            traits = Traits("block", *packing, block_size, dcp, rows, chunked)
        head_bytes = width * item_bytes
        place = offset, *strides, shard
        segments.append(Segment(name, plane, traits, rows, held, head_bytes, *place))
        offset += head_bytes if interleaved else rows * len(held) * pitch
    return segments


def _sections(plane: Plane) -> tuple[Section, ...]:
    width = math.prod(plane._shape) if plane._form == "opaque" else plane._head_dim
    return plane._sections or (Section(plane.name, plane._kv_heads, width),)


def _state_segments(plane: Plane, rank: Rank) -> list[Segment]:
    shape, axis = plane._shape, plane._axis
    rows, column_bytes = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    column_bytes *= DTYPE_BYTES[plane.dtype]
    row_bytes = block_bytes(plane, rank, 1) // rows
    segments, offset = [], 0
    for number, heads, width in plane._sections:
        name = plane.name if len(plane._sections) == 1 else f"{plane.name}[{number}]"
        traits = Traits("request", plane.dtype, f"axis {axis}", shape, heads, width, None, None)
        held, size = heads_of(rank, heads), width * column_bytes
        segments.append(Segment(name, plane, traits, rows, held, size, offset, row_bytes, size))
        offset += len(held) * size
    return segments
