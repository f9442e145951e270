"""Cache shapes as data, and a rank's place in its engine."""

from dataclasses import dataclass
from typing import Any

import msgspec

from kvxferd._core import checks, limits

DTYPE_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int8": 1,
    "uint8": 1,
}
_PLANES_MAX = 16


def _set_integer(record: object, field: str, low: int, high: int) -> None:
    """Checks a field of a frozen dataclass, and turns an array's integer into a plain one."""
    object.__setattr__(record, field, checks.integer(field, getattr(record, field), low, high))


@dataclass(frozen=True)
class Rank:
    """A process's place in tensor, pipeline and data parallelism."""

    tp: int = 0
    tp_size: int = 1
    pp: int = 0
    pp_size: int = 1
    dp: int = 0
    dp_size: int = 1

    def __post_init__(self) -> None:
        for axis in ("tp", "pp", "dp"):
            _set_integer(self, f"{axis}_size", 1, limits.RANKS_MAX)
            _set_integer(self, axis, 0, getattr(self, f"{axis}_size") - 1)


@dataclass(frozen=True)
class Plane:
    """One tensor of a layer. `kv_heads` is the model's total."""

    name: str
    dtype: str
    kv_heads: int
    head_dim: int
    order: str

    def __post_init__(self) -> None:
        checks.text("a plane's name", self.name)
        if self.dtype not in DTYPE_BYTES:
            raise ValueError(
                f"dtype must be one of {', '.join(DTYPE_BYTES)}, not {checks.brief(self.dtype)}"
            )
        if self.order not in ("NHD", "HND"):
            raise ValueError(f"order must be NHD or HND, not {checks.brief(self.order)}")
        _set_integer(self, "kv_heads", 1, limits.RANKS_MAX)
        _set_integer(self, "head_dim", 1, 1 << 20)

    @property
    def head_bytes(self) -> int:
        """The size of one head of one token."""
        return self.head_dim * DTYPE_BYTES[self.dtype]

    def heads_on(self, rank: Rank) -> int:
        if self.kv_heads < rank.tp_size:
            return 1
        if self.kv_heads % rank.tp_size:
            raise ValueError(
                f"kv_heads {self.kv_heads} cannot be split over tp_size {rank.tp_size}"
            )
        return self.kv_heads // rank.tp_size

    def heads_of(self, rank: Rank) -> range:
        first = rank.tp * self.kv_heads // rank.tp_size
        return range(first, first + self.heads_on(rank))

    def block_shape(self, rank: Rank, block_size: int) -> tuple[int, int, int]:
        if self.order == "NHD":
            return block_size, self.heads_on(rank), self.head_dim
        return self.heads_on(rank), block_size, self.head_dim

    def block_bytes(self, rank: Rank, block_size: int) -> int:
        return block_size * self.heads_on(rank) * self.head_bytes


class Layout(msgspec.Struct, frozen=True, rename={"_planes": "planes"}):
    """The shape of a model's paged KV cache. Build one with `Layout.attention`."""

    layers: int
    block_size: int
    _planes: tuple[Plane, ...]

    def __post_init__(self) -> None:
        for field, high in (("layers", limits.LAYERS_MAX), ("block_size", 1 << 20)):
            value = checks.integer(field, getattr(self, field), 1, high)
            msgspec.structs.force_setattr(self, field, value)
        checks.integer("the number of planes", len(self._planes), 1, _PLANES_MAX)
        for plane in self._planes:
            size = plane.block_bytes(Rank(), self.block_size)
            checks.integer(f"the bytes in a block of {plane.name}", size, 1, limits.BLOCK_BYTES_MAX)

    @classmethod
    def attention(
        cls,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        block_size: int = 16,
        dtype: Any = "bfloat16",
        order: str = "NHD",
    ) -> "Layout":
        """Planes "k" and "v" in every layer.

        `layers` and `kv_heads` are the model's totals. NHD is [blocks, tokens, heads, dim]; HND
        swaps the middle two. `dtype` is a name or a torch dtype.
        """
        name = str(dtype).removeprefix("torch.")
        planes = tuple(Plane(plane, name, kv_heads, head_dim, order) for plane in ("k", "v"))
        return cls(layers, block_size, planes)


def planes_of(layout: Layout) -> tuple[Plane, ...]:
    return layout._planes


def blocks_for(layout: Layout, tokens: int) -> int:
    return -(-tokens // layout.block_size)


def stage_layers(layout: Layout, rank: Rank, layers: Any = None) -> range:
    """The layers of a pipeline stage: those given, or an even share."""
    if layers is None:
        total, stages = layout.layers, rank.pp_size
        layers = range(rank.pp * total // stages, (rank.pp + 1) * total // stages)
    if not (
        isinstance(layers, range)
        and layers.step == 1
        and 0 <= layers.start < layers.stop <= layout.layers
    ):
        raise ValueError(
            f"a rank's layers must be a non-empty range within range({layout.layers}), "
            f"not {checks.brief(layers)}"
        )
    return layers


def layout_fields(layout: Layout) -> dict[str, object]:
    """Everything that two layouts must share, under the names that callers know."""
    found: dict[str, object] = {
        "layers": layout.layers,
        "planes": [plane.name for plane in planes_of(layout)],
    }
    for plane in planes_of(layout):
        for field in ("dtype", "kv_heads", "head_dim"):
            found[f"{field} of {plane.name}"] = getattr(plane, field)
    return found
