"""A direct path that has started: the ring, the library, the native threads and their sources."""

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from kvxferd import _native
from kvxferd._client.direct.library import DirectRing, Library
from kvxferd._client.direct.mooncake import Mooncake
from kvxferd._client.direct.nixl import Nixl
from kvxferd._core import limits
from kvxferd._core.protocol.client import DirectSettings
from kvxferd._core.protocol.direct import RingOffer
from kvxferd._devices import Device
from kvxferd._memory import sealed_memfd

_LIBRARIES: dict[str, Callable[[DirectRing], Library]] = {"nixl": Nixl, "mooncake": Mooncake}
_CLOSE_SECONDS = 1.0
_T = TypeVar("_T")


class RunningPath:
    def __init__(
        self, device: Device, copier: _native.DeviceCopier, settings: DirectSettings
    ) -> None:
        """It is slow. What it raises names the cause and the fix."""
        if settings.library not in _LIBRARIES:
            raise RuntimeError(
                f"this engine's kvxferd does not know {settings.library}; upgrade it"
            )
        self.settings, self._device, self._owner = settings, device.native, os.getpid()
        self._lock = threading.Lock()
        self._peers: dict[int, str] = {}  # the library's name for each source
        with contextlib.ExitStack() as undo:
            size = settings.ring_bytes
            self.fd = sealed_memfd("kvxferd-direct", _native.DirectRing.file_bytes(size))
            self._close_fd = weakref.finalize(self, os.close, self.fd)
            undo.callback(self._close_fd)
            ring = _new_ring(device, _native.DirectRing(self.fd, size), settings)
            self._library = library = _start_library(ring)
            undo.callback(library.close, _CLOSE_SECONDS)
            self.offer = _offer_of(ring, library)
            self._copier = _native.DirectCopier(
                copier, ring.native, ring.memory, library.reader, settings.read_seconds
            )
            undo.pop_all()

    def add_source(self, id: int, offer: RingOffer) -> str | None:
        """Waits for a trial read. Returns why there was none, if so."""
        try:
            name = _within(self._device, lambda: self._library.add_peer(offer.peer))
        except RuntimeError as error:
            return str(error)
        with self._lock:
            self._peers[id] = name
        device = -1 if offer.device is None else offer.device
        if self._copier.add_source(
            id, (name, offer.address, offer.slots, offer.slot_bytes, device)
        ):
            return None
        return (
            f"a trial read through {self.settings.library} failed; check that the two nodes "
            f"reach each other's RDMA devices and open ports"
        )

    def remove_source(self, id: int) -> None:
        with self._lock:
            name = self._peers.pop(id, None)
            if name is not None and name not in self._peers.values():
                self._library.remove_peer(name)
        self._copier.remove_source(id)

    def close(self) -> bool:
        """Returns whether nothing touches the engine's tensors any more. Safe twice."""
        self._close_fd()
        stopped = self._copier.close(_CLOSE_SECONDS)
        if os.getpid() != self._owner or not (self._library.close(_CLOSE_SECONDS) and stopped):
            # Freeing the library would wait for threads that hang, or that a forked child lacks.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return stopped


def _new_ring(device: Device, ring: _native.DirectRing, settings: DirectSettings) -> DirectRing:
    kind, _, index = device.name.partition(":")
    try:
        memory = _native.DeviceMemory(device.native, ring.device_bytes)
    except RuntimeError as error:
        raise RuntimeError(
            f"the direct ring needs {ring.device_bytes} bytes on {device.name} ({error}); leave "
            f"that much free, or lower direct.ring_bytes"
        ) from None
    return DirectRing(ring, memory, device.native, kind, int(index) if index else None, settings)


def _start_library(ring: DirectRing) -> Library:
    return _within(ring.device, lambda: _LIBRARIES[ring.settings.library](ring))


def _offer_of(ring: DirectRing, library: Library) -> RingOffer:
    if len(library.peer) > limits.DIRECT_PEER_BYTES_MAX:
        raise RuntimeError(
            f"the library describes this rank in {len(library.peer)} bytes, and the limit is "
            f"{limits.DIRECT_PEER_BYTES_MAX}; name fewer devices in UCX_NET_DEVICES"
        )
    return RingOffer(
        library=ring.settings.library,
        protocol=library.protocol,
        checksum=_native.checksum_name(ring.device),
        address=ring.memory.address,
        slots=ring.native.slots,
        slot_bytes=ring.native.slot_bytes,
        device=ring.device_index,
        peer=library.peer,
    )


def _within(device: _native.Device, call: Callable[[], _T]) -> _T:
    """A library finds the device through the thread's context."""
    results: list[_T] = []
    _native.enter_device(device, lambda: results.append(call()))
    return results[0]
