"""A stderr whose writers never wait: a thread writes, and what has no room is dropped."""

import io
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable

WAITING_BYTES_MAX = 8 << 20
_WRITE_BYTES = 64 << 10
_STUCK_SECONDS, _DRAIN_SECONDS_MAX = 1.0, 5.0


class QueuedStderr(io.TextIOBase):
    def __init__(self, report: Callable[[int], None]) -> None:
        """`report` is told how many lines were dropped, once stderr takes lines again."""
        self.dropped = 0  # lines
        self._reported = 0
        self._report = report
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = 0  # with those that are being written
        self._busy = False
        self._changed = threading.Condition()
        # A signal must reach the thread that waits for it, and never this one.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        threading.Thread(target=self._write_forever, name="stderr", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            if self._waiting_bytes + len(data) > WAITING_BYTES_MAX:
                self.dropped += data.count(b"\n")
            else:
                self._waiting.append(data)
                self._waiting_bytes += len(data)
                self._changed.notify_all()
        return len(text)

    def fileno(self) -> int:
        return 2

    def drain(self) -> None:
        """Before exit: waits for the last lines, for as long as the reader takes some."""
        deadline = time.monotonic() + _DRAIN_SECONDS_MAX
        with self._changed:
            while (self._waiting or self._busy) and time.monotonic() < deadline:
                if not self._changed.wait(_STUCK_SECONDS):
                    return

    def _write_forever(self) -> None:
        while True:
            batch = self._take()
            unwritten = _write(batch)
            with self._changed:
                self._waiting_bytes -= len(batch)
                self.dropped += unwritten.count(b"\n")
                # Not sooner: the report itself could be dropped.
                has_room = not unwritten and self._waiting_bytes < WAITING_BYTES_MAX // 2
                unreported = self.dropped - self._reported if has_room else 0
                self._reported += unreported
            if unreported:
                self._report(unreported)

    def _take(self) -> bytes:
        batch = bytearray()
        with self._changed:
            self._busy = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting)
            self._busy = True
            while self._waiting and len(batch) < _WRITE_BYTES:
                batch += self._waiting.popleft()
        return bytes(batch)


def _write(data: bytes) -> bytes:
    """Returns what could not be written, as to a full disk or a closed pipe."""
    while data:
        try:
            data = data[os.write(2, data) :]
        except BlockingIOError:  # another process that shares it has set O_NONBLOCK
            select.select([], [2], [])
        except OSError:
            break
    return data
