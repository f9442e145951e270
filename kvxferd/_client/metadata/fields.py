"""The integers in one attribute of an engine's attention metadata, wherever they lie."""

import array
import ctypes
from collections.abc import Sequence
from typing import Any

from kvxferd._core import checks
from kvxferd._devices import Array, describe


class Field:
    """A tensor or list of int32 or int64. Making one reads no tensor."""

    def __init__(self, name: str, value: Any, axes: int) -> None:
        self.name = name
        self.tensor = value
        try:
            listed = isinstance(value, list | tuple | range)
            self.array = found = _packed(value, axes) if listed else describe(value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        self.shape = found.shape
        self.on_host = found.place == "cpu"
        fits = len(found.shape) == axes and found.dtype in ("int32", "int64")
        if not fits and 0 not in found.shape:
            raise ValueError(
                f"{name} must be a {axes}-D tensor of int32 or int64, "
                f"not a {len(found.shape)}-D one of {found.dtype}"
            )

    def __len__(self) -> int:
        return self.shape[0]

    def tolist(self) -> list[int]:
        """Of a 1-D field on the host."""
        return list(Excerpt(self, 0, 0, len(self)).values())

    def check_size(self, size: int, what: str) -> None:
        if len(self) != size:
            raise ValueError(f"{self.name} has size {len(self)}, not {size}: {what}")


class Excerpt:
    """Entries [start, start + count) of one row of a field; a 1-D field has only row 0.

    On the host they are read now. On a device, whoever copies `size` bytes from `address` sets
    `data`.
    """

    def __init__(self, field: Field, row: int, start: int, count: int) -> None:
        layout = field.array
        self.field = field
        self._count = count
        self._stride = layout.strides[-1]
        first = layout.address + row * layout.strides[0] + start * self._stride
        reach = (count - 1) * self._stride
        self.address = first + min(reach, 0)
        self.size = abs(reach) + layout.item_bytes if count else 0
        self.data = ctypes.string_at(self.address, self.size) if field.on_host else b""

    def values(self) -> Sequence[int]:
        item_bytes = self.field.array.item_bytes
        span = memoryview(self.data).cast("i" if item_bytes == 4 else "q")
        return span[:: self._stride // item_bytes] if self._stride else list(span) * self._count


def field_of(metadata: object, name: str, axes: int = 1, prefix: str = "") -> Field | None:
    """None for an attribute that is missing, None or empty."""
    value = getattr(metadata, name, None)
    if value is None or (isinstance(value, list | tuple) and not value):
        return None
    field = Field(prefix + name, value, axes)
    return None if 0 in field.shape else field


def flag_of(metadata: object, name: str, prefix: str = "") -> bool:
    value = getattr(metadata, name, False)
    try:
        return bool(value)
    except (ValueError, RuntimeError):  # from numpy and torch
        raise ValueError(f"{prefix}{name} must be a bool, not {checks.brief(value)}") from None


def _packed(value: Sequence[Any], axes: int) -> Array:
    rows = [value] if axes == 1 else value
    packed = array.array("q")
    try:
        width = len(rows[0])
        for row in rows:
            if len(row) != width:
                raise TypeError
            packed.extend(row)
    except (TypeError, OverflowError):
        wanted = "integers" if axes == 1 else "equally long lists of integers"
        raise ValueError(f"expected a list of {wanted}, not {checks.brief(value)}") from None
    shape, strides = (len(rows), width)[-axes:], (8 * width, 8)[-axes:]
    return Array(packed.buffer_info()[0], shape, strides, "int64", 8, "cpu", False, packed)
