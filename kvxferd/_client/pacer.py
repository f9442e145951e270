"""A rank's native threads, which keep the daemon in step with the rank's device."""

import atexit
import os

from kvxferd import _native
from kvxferd._client.cache import Cache
from kvxferd._memory import sealed_memfd

_CLOSE_SECONDS = 1.0

_in_use_by_hung_copies: list[Cache] = []


class Pacer:
    def __init__(self, cache: Cache, board: _native.Board) -> None:
        self.current_stream = cache._device.current_stream
        self.pulse_fd = sealed_memfd("kvxferd-pulse", _native.PULSE_BYTES)
        self._cache = cache
        try:
            self.pulse = _native.Pulse(self.pulse_fd)
            self.timeline = _native.Timeline(cache._device.native, self.pulse)
            self.mover = cache._start_mover(board, self.pulse)
        except BaseException:
            os.close(self.pulse_fd)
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
        """Lets the mover use the daemon's commons. Returns the loan's number, if it still runs."""
        mover = self.mover
        return mover.borrow(_native.Ring(fd, size, _native.RingUse.COMMONS)) if mover else None

    def close(self) -> None:
        atexit.unregister(self._stop)
        self._stop()
        os.close(self.pulse_fd)

    def _stop(self) -> None:
        if self.mover is None or self.mover.close(_CLOSE_SECONDS):
            self.mover = None  # which unpins and unmaps the ring
        else:
            _in_use_by_hung_copies.append(self._cache)
        self.timeline.close(0)
