"""Brings excerpts of metadata from a device to the host, without making the engine wait."""

import atexit
import contextlib
import ctypes
import itertools
import logging
import math
import mmap
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from kvxferd import _native
from kvxferd._client.metadata.fields import Excerpt
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._devices import Device, open_device

log = logging.getLogger("kvxferd")

_BUFFER_BYTES_MIN = 64 << 10
_SLICE_SECONDS = 0.05
_CLOSE_SECONDS = 1.0

Callback = Callable[[Failure | None], None]


class _Buffer:
    def __init__(self, device: Device, size: int) -> None:
        self.device = device
        self.memory = mmap.mmap(-1, size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        device.native.pin(self.address, size)

    def unpin(self) -> None:
        self.device.native.unpin(self.address, len(self.memory))


class _Job(NamedTuple):
    excerpts: list[Excerpt]  # which keep their tensors alive
    buffer: _Buffer
    event: _native.DeviceEvent
    callback: Callback


_in_use_by_hung_copies: list[tuple[_Buffer, list[Excerpt]]] = []


class Readback:
    """Its thread and its pinned memory come with the first copy."""

    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock
        self._devices: dict[str, Device] = {}
        self._spare: list[_Buffer] = []  # pinning is slow, and unpinning waits for the device
        self._pinned_bytes = 0
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._give_up_at = math.inf
        self._pid = os.getpid()

    def copy(self, excerpts: list[Excerpt], callback: Callback) -> None:
        """Queues the copies on the current stream, ahead of whatever overwrites the tensors.

        `callback` runs when each excerpt has its data, or with the reason why it never will. If it
        raises, it runs again with that as the reason. Both it and this method run under the lock.
        """
        try:
            failure = self._queue(excerpts, callback)
        except (RuntimeError, OSError) as error:
            failure = _device_failure(error)
        if failure is not None:
            callback(failure)

    def close(self) -> None:
        """Without the lock."""
        if self._thread is not None and self._pid == os.getpid():  # a forked child has no thread
            atexit.unregister(self.close)
            self._give_up_at = time.monotonic() + _CLOSE_SECONDS
            self._jobs.put(None)
            self._thread.join(2 * _CLOSE_SECONDS)

    def _queue(self, excerpts: list[Excerpt], callback: Callback) -> Failure | None:
        field = excerpts[0].field
        if field.array.place not in self._devices:
            self._devices[field.array.place] = open_device(field.tensor)
        device = self._devices[field.array.place]
        stream = device.raw_stream()
        if device.native.record(stream) is None:  # the copies would become part of the graph
            return Failure(Reason.STEP_FAILED, "the sender's step was only captured")
        *offsets, size = _offsets(excerpts)
        if (buffer := self._take_buffer(device, size)) is None:
            most = limits.READBACK_BYTES_MAX
            return Failure(Reason.OVERLOADED, f"a rank's block tables may pin {most} bytes")
        copies = [
            (buffer.address + offset, excerpt.address, excerpt.size, 1, excerpt.size)
            for excerpt, offset in zip(excerpts, offsets, strict=True)
        ]
        with contextlib.ExitStack() as undo:
            undo.callback(_in_use_by_hung_copies.append, (buffer, excerpts))
            device.native.copy_to_host(stream, copies)
            event = device.native.record(stream)
            assert event is not None
            undo.pop_all()
        self._jobs.put(_Job(excerpts, buffer, event, callback))
        return None

    def _take_buffer(self, device: Device, size: int) -> _Buffer | None:
        for buffer in self._spare:
            if buffer.device is device and len(buffer.memory) >= size:
                self._spare.remove(buffer)
                return buffer
        size = max(1 << (size - 1).bit_length(), _BUFFER_BYTES_MIN)
        if self._pinned_bytes + size > limits.READBACK_BYTES_MAX:
            return None
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="kvxferd-readback", daemon=True)
            thread.start()
            self._thread = thread
            atexit.register(self.close)  # before the vendor's library goes
        buffer = _Buffer(device, size)
        self._pinned_bytes += size
        return buffer

    def _run(self) -> None:
        while self._finish(self._jobs.get()):
            pass
        while self._spare:
            self._spare.pop().unpin()

    def _finish(self, job: _Job | None) -> bool:
        if job is None:
            return False
        try:
            self._deliver(job)
        except Exception as error:
            log.exception("reading block tables from a device failed")
            why = f"the sender could not read its block tables: {error!r}"
            with self._lock:
                job.callback(Failure(Reason.STEP_FAILED, why))
        return True

    def _deliver(self, job: _Job) -> None:
        failure = self._await(job.event)
        if failure is None:
            for excerpt, offset in zip(job.excerpts, _offsets(job.excerpts), strict=False):
                excerpt.data = job.buffer.memory[offset : offset + excerpt.size]
        else:
            _in_use_by_hung_copies.append((job.buffer, job.excerpts))
        with self._lock:
            if failure is None:
                self._spare.append(job.buffer)
            job.callback(failure)

    def _await(self, event: _native.DeviceEvent) -> Failure | None:
        try:
            while not event.wait(min(self._give_up_at - time.monotonic(), _SLICE_SECONDS)):
                if time.monotonic() >= self._give_up_at:
                    return Failure(Reason.CANCELLED, "an engine closed its connection")
        except Exception as error:  # noqa: BLE001 - whatever it is, the copy may still run
            return _device_failure(error)
        return None


def _offsets(excerpts: list[Excerpt]) -> list[int]:
    """Where each lies in a buffer, and then their end."""
    return [0, *itertools.accumulate(excerpt.size for excerpt in excerpts)]


def _device_failure(error: Exception) -> Failure:
    return Failure(Reason.DEVICE, f"the sender could not read its block tables: {error}")
