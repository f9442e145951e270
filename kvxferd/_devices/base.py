"""Memory and devices, as the rest of the client sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvxferd import _native


class Array(NamedTuple):
    """A tensor's memory, whichever library made it."""

    address: int  # of element 0
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str  # by torch's name, such as "bfloat16"
    item_bytes: int
    place: str  # "cpu", "cuda:0", "npu:1"
    writable: bool
    owner: object  # keeps the memory alive


@dataclass(frozen=True, eq=False)
class Device:
    """`current_stream()` gives a handle for `native.record`, and `raw_stream()` one for copies too.

    What is queued on it at once comes after all that the calling thread has queued so far. A handle
    kept for later promises no such thing. On an NPU, `raw_stream` waits for torch_npu's task queue.
    """

    name: str  # as Array.place
    native: _native.Device
    current_stream: Callable[[], int]
    raw_stream: Callable[[], int]

    def fallbacks(self) -> list[tuple[str, str, str]]:
        """Each feature that it goes without, with the cause and the fix."""
        return [
            (feature.decode(), cause.decode(errors="replace"), fix.decode())
            for feature, cause, fix in self.native.fallbacks()
        ]


CPU = Device("cpu", _native.open_cpu(), lambda: 0, lambda: 0)
