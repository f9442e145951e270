"""What the direct path needs of a library, beside the reads of native/direct/reader.h."""

from typing import NamedTuple, Protocol

from kvxferd import _native
from kvxferd._core.protocol.client import DirectSettings


class DirectRing(NamedTuple):
    """A rank's slots, for a library to register."""

    native: _native.DirectRing
    memory: _native.DeviceMemory
    device: _native.Device
    kind: str  # cpu, cuda or npu
    device_index: int | None  # unless that is the CPU
    settings: DirectSettings


class Library(Protocol):
    """It is made from a DirectRing. That, and `add_peer`, raise with the cause and the fix."""

    reader: _native.Reader
    protocol: str
    peer: bytes  # what another rank's library needs to read from this one

    def add_peer(self, peer: bytes) -> str:
        """Returns the name by which the reader knows it. It may wait for the peer."""

    def remove_peer(self, name: str) -> None: ...

    def close(self, seconds: float) -> bool:
        """Returns whether its threads have ended. Only then may it be freed."""
