"""A gate that opens when the device starts a layer's attention.

Python reaches the attention call long before the device does, so a copy timed from Python starts
too early, while the previous layer's collectives still need the links.
"""

import threading
import time

from kvxferd import _devices, _native
from kvxferd._client import step
from kvxferd._core import checks, limits

__all__ = [
    "AttentionComputeStartGate",
    "get_attention_compute_start_gate",
    "record_attention_compute_start",
    "reset_attention_compute_start_gate",
]

_SLICE_SECONDS = 0.1  # Python handles signals between native waits


class AttentionComputeStartGate:
    """For one layer of one step. Any thread may record it, and any number may wait for it."""

    def __init__(self) -> None:
        self._recording = threading.Lock()
        self._recorded = threading.Event()
        self._event: _native.DeviceEvent | None = None

    def record(self, stream: object = None) -> None:
        """Marks this point of a torch stream, by default the current one. The first record wins.

        Does nothing while the stream is captured into a graph, since nothing runs then.
        """
        with self._recording:
            if self._event is not None:
                return
            device, handle = _devices.resolve_stream(stream)
            self._event = device.native.record(handle)
            if self._event is not None:
                self._recorded.set()

    def wait(self, timeout: float | None = 10.0) -> bool:
        """Whether, within `timeout` seconds, the gate was recorded and the device got there."""
        seconds = checks.seconds("timeout", timeout)
        if seconds is None:
            seconds = limits.TIMEOUT_SECONDS_MAX
        deadline = time.monotonic() + seconds
        if not self._recorded.wait(seconds):
            return False
        assert self._event is not None
        while not self._event.wait(min(deadline - time.monotonic(), _SLICE_SECONDS)):
            if time.monotonic() >= deadline:
                return False
        return True


_replacing = threading.Lock()
_current: AttentionComputeStartGate | None = None


def reset_attention_compute_start_gate() -> AttentionComputeStartGate:
    """Makes a new current gate. Whoever holds an earlier one goes on waiting for that one."""
    global _current
    with _replacing:
        _current = AttentionComputeStartGate()
        return _current


def get_attention_compute_start_gate() -> AttentionComputeStartGate:
    """The current gate, made on first use."""
    global _current
    with _replacing:
        if _current is None:
            _current = AttentionComputeStartGate()
        return _current


def record_attention_compute_start() -> None:
    """Records the current gate, if there is one, and tells any open step that attention starts."""
    gate = _current
    if gate is not None:
        gate.record()
    step.attention_started(gate)
