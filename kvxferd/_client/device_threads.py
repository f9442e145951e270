"""A rank's native threads, which keep the daemon in step with the rank's device."""

import atexit
import os

from kvxferd import _native
from kvxferd._client.cache import Cache
from kvxferd._memory import sealed_memfd

_CLOSE_SECONDS = 1.0

_in_use_by_hung_copies: list[Cache] = []


class DeviceThreads:
    def __init__(self, cache: Cache, control_table: _native.ControlTable) -> None:
        self.current_stream = cache._device.current_stream
        self.device_progress_fd = sealed_memfd("kvxferd-pulse", _native.DEVICE_PROGRESS_BYTES)
        self._cache = cache
        try:
            self.device_progress = _native.DeviceProgress(self.device_progress_fd)
            self.timeline = _native.Timeline(cache._device.native, self.device_progress)
            self.device_copier = cache._start_device_copier(control_table, self.device_progress)
        except BaseException:
            os.close(self.device_progress_fd)
            raise
        self.synchronous = self.timeline.synchronous
        atexit.register(self._stop)  # before the tensors and the vendor's library go

    def mark(self) -> int:
        """A number that the daemon sees passed once the caller's stream has got this far."""
        if self.synchronous:
            return 0
        mark = self.timeline.mark(self.current_stream())
        if mark is None:
            raise RuntimeError("no transfer can start while the stream is being captured")
        return mark

    def borrow(self, fd: int, size: int) -> int | None:
        """Lets the device copier use the daemon's shared staging. Returns the loan's number, if it
        still runs."""
        device_copier = self.device_copier
        return (
            device_copier.borrow(_native.Ring(fd, size, _native.RingUse.SHARED_STAGING))
            if device_copier
            else None
        )

    def close(self) -> None:
        atexit.unregister(self._stop)
        self._stop()
        os.close(self.device_progress_fd)

    def _stop(self) -> None:
        if self.device_copier is None or self.device_copier.close(_CLOSE_SECONDS):
            self.device_copier = None  # which unpins and unmaps the ring
        else:
            _in_use_by_hung_copies.append(self._cache)
        self.timeline.close(0)
