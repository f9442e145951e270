"""A device as the engine's Python sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from kvxferd import _native


@dataclass(frozen=True, eq=False)
class Device:
    """`current_stream()` gives a raw handle for `native.record`.

    An event recorded on it at once comes after all that the calling thread has queued so far. A
    handle kept for later promises no such thing.
    """

    name: str  # as Array.place
    native: _native.Device
    current_stream: Callable[[], int]


CPU = Device("cpu", _native.open_cpu(), lambda: 0)
