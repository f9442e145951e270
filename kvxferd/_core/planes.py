"""The tensors of a layer, as descriptions. layout/segments.py finds where their bytes lie."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import force_setattr

from kvxferd._core import checks, limits

DTYPE_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
    "int32": 4,
    "int8": 1,
    "uint8": 1,
}
_AXES_MAX = 8
_WIDTH_MAX = 1 << 30

Form = Literal["tokens", "interleaved", "stacked", "blocks", "opaque", "state"]


class Section(NamedTuple):
    """A part of a plane that is split over ranks by itself, in `heads` pieces of `width`."""

    name: str
    heads: int
    width: int


class Plane(
    msgspec.Struct,
    frozen=True,
    cache_hash=True,
    omit_defaults=True,
    rename=lambda field: field.lstrip("_"),
):
    """One tensor of a layer, for `Layout.of`. Build one with a method of this class.

    Counts of heads are the model's totals. A `dtype` is a name or a torch dtype. With a `window`,
    only that many of a request's last tokens move. Planes of one `group` share a block table; by
    default it is "full", "window" or "state".
    """

    name: str
    dtype: str
    _kv_heads: int
    _head_dim: int
    _order: str
    _form: Form = "tokens"
    _window: int | None = None
    _group: str | None = None
    _sections: tuple[Section, ...] = ()  # of a plane that is interleaved, stacked or a state
    _shape: tuple[int, ...] = ()  # of an opaque block, or of a whole state
    _axis: int = 0  # of a state, along which its sections lie
    _format: str | None = None
    _rows: int = 1  # of heads, in a block of a per-block plane

    def __post_init__(self) -> None:
        checks.label("a plane's name", self.name)
        force_setattr(self, "dtype", str(self.dtype).removeprefix("torch."))
        if self.dtype not in DTYPE_BYTES:
            raise ValueError(
                f"dtype must be one of {', '.join(DTYPE_BYTES)}, not {checks.brief(self.dtype)}"
            )
        if self._order not in ("NHD", "HND"):
            raise ValueError(f"order must be NHD or HND, not {checks.brief(self._order)}")
        self._set_integer("kv_heads", limits.RANKS_MAX)
        self._set_integer("head_dim", _WIDTH_MAX)
        self._set_integer("rows", _WIDTH_MAX)
        if self._window is not None:
            self._set_integer("window", limits.INT32_MAX)
        if self._group is not None:
            checks.label("group", self._group)
        self._check_form()
        self._check_sections()

    @classmethod
    def per_token(
        cls,
        name: str,
        *,
        kv_heads: int,
        head_dim: int,
        dtype: Any,
        order: str = "NHD",
        window: int | None = None,
        group: str | None = None,
    ) -> "Plane":
        """K, V, a latent, an indexer's keys, or scales with `head_dim=1`.

        NHD is [blocks, tokens, heads, dim]; HND swaps the middle two. With one head, every rank
        holds a copy.
        """
        return cls(name, dtype, kv_heads, head_dim, order, "tokens", window, group)

    @classmethod
    def per_block(
        cls,
        name: str,
        *,
        kv_heads: int,
        head_dim: int = 1,
        dtype: Any,
        window: int | None = None,
        group: str | None = None,
        rows: int = 1,
    ) -> "Plane":
        """Values that belong to a whole block, such as its scales: [blocks, heads, dim].

        With several `rows`, it is [blocks, rows, heads, dim].
        """
        return cls(name, dtype, kv_heads, head_dim, "NHD", "blocks", window, group, _rows=rows)

    @classmethod
    def interleaved(cls, name: str, planes: Sequence["Plane"], *, per: str = "head") -> "Plane":
        """Several per-token planes in one tensor. The other side may keep them apart.

        With `per="head"` they follow one another in the last axis. With `per="block"` they have an
        axis of their own, after the blocks'.
        """
        if per not in ("head", "block"):
            raise ValueError(f'per must be "head" or "block", not {checks.brief(per)}')
        planes = checked_planes("planes", planes)
        alike = {(p._form, p.dtype, p._kv_heads, p._order, p._window, p._group) for p in planes}
        if len(alike) != 1 or planes[0]._form != "tokens":
            raise ValueError(
                "interleaved planes are per-token, and differ only in name and head_dim"
            )
        first = planes[0]
        shared = first.dtype, first._kv_heads, first._head_dim, first._order
        form: Form = "interleaved" if per == "head" else "stacked"
        sections = tuple(Section(p.name, p._kv_heads, p._head_dim) for p in planes)
        return cls(name, *shared, form, first._window, first._group, sections)

    @classmethod
    def opaque(
        cls,
        name: str,
        *,
        shape: Sequence[int],
        dtype: Any,
        format: str,
        shards: int,
        window: int | None = None,
        group: str | None = None,
    ) -> "Plane":
        """Packed blocks, which move whole and only to an equal plane: [blocks, *shape].

        `shape` is that of one rank's block, and `format` names the packing. `shards` counts the
        different blocks among the TP ranks: `tp_size`, or fewer where ranks hold copies.
        """
        axes, shards = _checked_shape(shape), checks.integer("shards", shards, 1, limits.RANKS_MAX)
        return cls(name, dtype, shards, 1, "NHD", "opaque", window, group, (), axes, 0, format)

    @classmethod
    def state(
        cls,
        name: str,
        *,
        shape: Sequence[int],
        dtype: Any,
        axis: int | None = 0,
        parts: Sequence[int | tuple[int, int]] | None = None,
        group: str | None = None,
    ) -> "Plane":
        """Recurrent state, one block for each request: [blocks, *shape].

        `shape` is the whole model's, and the ranks split `axis`; with None each holds a copy. If
        `parts` follow one another along that axis, each is split by itself. A part is its length,
        or (heads, width) if it is split as heads are.
        """
        axes = _checked_shape(shape)
        if axis is None and parts is not None:
            raise ValueError("parts need an axis")
        index = checks.integer("axis", 0 if axis is None else axis, -len(axes), len(axes) - 1)
        if parts is None:
            parts = [(1, axes[0]) if axis is None else axes[index]]
        if not isinstance(parts, list | tuple):
            raise ValueError(f"parts must be a list, not {checks.brief(parts)}")
        sections = tuple(_section(number, part) for number, part in enumerate(parts))
        index %= len(axes)
        return cls(name, dtype, 1, 1, "NHD", "state", None, group, sections, axes, index)

    @property
    def group(self) -> str:
        """The key of its block table."""
        if self._group is not None:
            return self._group
        return "state" if self._form == "state" else "window" if self._window else "full"

    def _set_integer(self, field: str, high: int) -> None:
        force_setattr(self, f"_{field}", checks.integer(field, getattr(self, f"_{field}"), 1, high))

    def _check_form(self) -> None:
        """A peer's plane has not come through one of the methods above."""
        form = self._form
        if form in ("opaque", "state"):
            _checked_shape(self._shape)
        if form == "opaque":
            checks.label("format", self._format)
        strays = {
            "shape": self._shape and form not in ("opaque", "state"),
            "format": self._format is not None and form != "opaque",
            "order": self._order != "NHD" and form in ("blocks", "opaque", "state"),
            "rows": self._rows > 1 and form != "blocks",
            "window": self._window and form == "state",
        }
        for field, stray in strays.items():
            if stray:
                raise ValueError(f"a plane of the form {form!r} has no {field}")

    def _check_sections(self) -> None:
        sections, joined = self._sections, self._form in ("interleaved", "stacked")
        least = 2 if joined else int(self._form == "state")
        most = limits.PLANES_PER_LAYER_MAX if least else 0
        checks.integer(f"the number of parts of {self.name}", len(sections), least, most)
        for name, heads, width in sections:
            checks.label("a part's name", name)
            checks.integer("a part's width", width, 1, _WIDTH_MAX)
            fewest, most = (self._kv_heads, self._kv_heads) if joined else (1, _WIDTH_MAX)
            checks.integer("a part's heads", heads, fewest, most)
        if self._form == "stacked" and len({section.width for section in sections}) > 1:
            raise ValueError('planes that are interleaved per "block" need the same head_dim')
        if self._form == "state":
            length = self._shape[checks.integer("axis", self._axis, 0, len(self._shape) - 1)]
            if (total := sum(heads * width for _, heads, width in sections)) != length:
                raise ValueError(f"the parts of {self.name} add up to {total}, not to {length}")


def checked_planes(name: str, planes: Any) -> tuple[Plane, ...]:
    if not isinstance(planes, list | tuple) or not all(isinstance(p, Plane) for p in planes):
        raise ValueError(f"{name} must be a list of kvxferd.Plane, not {checks.brief(planes)}")
    return tuple(planes)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not 1 <= len(shape) <= _AXES_MAX:
        raise ValueError(f"shape must list 1 to {_AXES_MAX} sizes, not {checks.brief(shape)}")
    axes = tuple(checks.integer("a size in shape", size, 1, _WIDTH_MAX) for size in shape)
    checks.integer("the number of elements in shape", math.prod(axes), 1, limits.BLOCK_BYTES_MAX)
    return axes


def _section(number: int, part: Any) -> Section:
    heads, width = part if isinstance(part, list | tuple) and len(part) == 2 else (part, 1)
    heads = checks.integer("a part's length or heads", heads, 1, _WIDTH_MAX)
    return Section(str(number), heads, checks.integer("a part's width", width, 1, _WIDTH_MAX))
