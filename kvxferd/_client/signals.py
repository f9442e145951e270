"""The engine's end of each way to say that a layer is written. Every method needs the lock."""

import contextlib
import os
import re
import struct
from collections import deque
from dataclasses import dataclass

import sysv_ipc

from kvxferd import _native
from kvxferd._client.cache import AttachedCache
from kvxferd._client.connection import Connection
from kvxferd._core import checks, limits
from kvxferd._core.errors import DaemonError
from kvxferd._core.layout.rank_descriptor import token_bytes
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.client import Chunk

_COUNTER = struct.Struct("=i")
_COUNTER_PATH = "/dev/shm/splitwise_complete_prefilled_{kind}_{suffix}"
_STEP_COUNTER_MODULUS = 100003
_QUEUE_CHECK_SECONDS = 0.25
_UNREAD_STEPS_MAX = 1024  # more than a default queue has room for


@dataclass
class OpenStep:
    number: int
    attachment: int  # 0 if the daemon was not told of it
    signaller: _native.Signaller | None = None


class Signals:
    """Numbers the steps and declares them. Subclasses add the source of the per-layer signals."""

    def __init__(self, connection: Connection) -> None:
        self.fds: list[int] = []  # what the daemon needs in order to listen
        self._connection = connection
        self._attachment = 0
        self._last_step = 0
        self._open_steps = 0
        self._last_sequence = 0  # of the end of a step
        self._only_signalled: deque[int] = deque(maxlen=_UNREAD_STEPS_MAX)  # with no StepEnd
        self._last_unsure_step = 0  # its queue was removed, perhaps with its signals

    def attached(self, attached: messages.Attached) -> None:
        self._attachment = attached.attachment

    def mapped(self, cache: AttachedCache) -> None:
        """The daemon has been given the cache, so steps may follow."""
        self._cache = cache

    def lost(self) -> None:
        self._attachment = 0

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

    def tick(self, now: float) -> None:
        pass

    def check_room(self) -> None:
        if self._open_steps >= limits.OPEN_STEPS_MAX:
            raise RuntimeError(f"a rank may have {limits.OPEN_STEPS_MAX} steps open")

    def begin(self, chunks: list[Chunk], reaches: list[tuple[int, int]], layers: int) -> OpenStep:
        """`chunks` are those with new tokens; `reaches` gives the tokens of each send in them."""
        self._last_step += 1
        step = OpenStep(self._last_step, 0)
        if self._attachment and (message := self._declare(step, chunks, reaches, layers)):
            step.attachment = self._attachment
            self._connection.post(message)
        self._open_steps += 1
        return step

    def end(self, step: OpenStep, sequence: int) -> None:
        """The step's writes are finished when the device progress has passed `sequence`."""
        self._open_steps -= 1
        self._last_sequence = max(self._last_sequence, sequence)
        # When every layer's signal went, the daemon needs no message, and its Python stays asleep.
        # On a device, that is not known yet.
        signaller = step.signaller
        all_signalled = signaller is not None and self._cache.synchronous and signaller.finish()
        if not step.attachment or step.attachment != self._attachment:
            return
        if all_signalled and step.number > self._last_unsure_step:
            self._only_signalled.append(step.number)
        else:
            self._connection.post(messages.StepEnd(step.number, sequence))

    def _declare(
        self, step: OpenStep, chunks: list[Chunk], reaches: list[tuple[int, int]], layers: int
    ) -> messages.StepBegin | None:
        raise NotImplementedError


class _Queued(Signals):
    """If someone removes the queue, the daemon makes another under the same key."""

    _queue: sysv_ipc.MessageQueue
    _check_at = 0.0

    def tick(self, now: float) -> None:
        if not self._attachment or now < self._check_at:
            return
        self._check_at = now + _QUEUE_CHECK_SECONDS
        with contextlib.suppress(sysv_ipc.Error):
            _ = self._queue.current_messages
            return
        self._last_unsure_step = self._last_step
        while self._only_signalled:
            self._connection.post(messages.StepEnd(self._only_signalled.popleft(), 0))
        with contextlib.suppress(sysv_ipc.Error, OSError):
            self._replace(sysv_ipc.MessageQueue(self._queue.key))

    def _replace(self, queue: sysv_ipc.MessageQueue) -> None:
        raise NotImplementedError


class OwnQueue(_Queued):
    """`layer_written` sends to a queue that the daemon made for this attachment."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._timer: _native.SignalTimer | None = _native.SignalTimer()
        self._token_bytes: int | None = None  # in an average layer, if signals may be held back

    def mapped(self, cache: AttachedCache) -> None:
        """On a device a thread sends the signals anyway. A state is large for any tokens."""
        super().mapped(cache)
        shape, self._token_bytes = cache.shape, None
        if cache.synchronous and not shape.has_state:
            self._token_bytes = token_bytes(shape.rank_desc) // len(shape.layers)

    def close(self) -> None:
        timer, self._timer = self._timer, None  # which frees its descriptors
        if timer is not None:
            timer.close()

    def attached(self, attached: messages.Attached) -> None:
        self._queue = _open_queue(attached)
        try:
            self._daemon_uid = self._queue.cuid
        except sysv_ipc.Error as error:
            raise DaemonError(f"the daemon's signal queue is gone: {error}") from None
        super().attached(attached)

    def _replace(self, queue: sysv_ipc.MessageQueue) -> None:
        if queue.cuid == self._daemon_uid:
            self._queue = queue

    def lost(self) -> None:
        super().lost()
        with contextlib.suppress(sysv_ipc.Error):  # only a killed daemon leaves it behind
            self._queue.remove()

    def _declare(
        self, step: OpenStep, chunks: list[Chunk], reaches: list[tuple[int, int]], layers: int
    ) -> messages.StepBegin | None:
        if not reaches:
            return None
        step.signaller = _native.Signaller(self._queue.id, step.number, layers, chunks)
        if self._timer and self._token_bytes is not None and not self._connection.inherited:
            self._timer.watch(step.signaller, self._token_bytes * sum(n for _, n in reaches))
        return messages.StepBegin(step.number, reaches)


class KeyedQueue(_Queued):
    """The engine's own code sends to the rank's keyed queue, and blocks when that is full."""

    def __init__(self, connection: Connection, control_table: _native.ControlTable) -> None:
        super().__init__(connection)
        self._control_table = control_table
        self._runs = 0  # declared steps with new tokens
        self._guard: _native.QueueGuard | None = None

    def attached(self, attached: messages.Attached) -> None:
        self._replace(_open_queue(attached))
        super().attached(attached)

    def _replace(self, queue: sysv_ipc.MessageQueue) -> None:
        guard = _native.QueueGuard(self._control_table, queue.id)  # if it fails, the old one stays
        self.close()
        self._queue, self._guard = queue, guard

    def mapped(self, cache: AttachedCache) -> None:
        super().mapped(cache)
        self._send_barrier_if_idle()

    def close(self) -> None:
        if self._guard is not None:
            self._guard.close()

    def end(self, step: OpenStep, sequence: int) -> None:
        super().end(step, sequence)
        self._send_barrier_if_idle()

    def _send_barrier_if_idle(self) -> None:
        if self._attachment and not self._open_steps:
            self._cache.timeline.barrier(self._queue.id, self._attachment, self._runs)

    def _declare(
        self, step: OpenStep, chunks: list[Chunk], reaches: list[tuple[int, int]], layers: int
    ) -> messages.StepBegin | None:
        if not chunks:
            return messages.StepBegin(step.number, reaches) if reaches else None
        # Steps without a send are declared too: each has a run of messages to account for.
        self._runs += 1
        return messages.StepBegin(step.number, reaches, self._runs, chunks)


class Counters(Signals):
    """The engine's own code keeps a step and a layer counter in POSIX shared memory."""

    def __init__(self, connection: Connection, suffix: str) -> None:
        super().__init__(connection)
        if not isinstance(suffix, str) or not re.fullmatch(r"[\w.-]{1,200}", suffix, re.ASCII):
            raise ValueError(
                f"counter_suffix must be 1 to 200 letters, digits, dots, dashes or underscores, "
                f"not {checks.brief(suffix)}"
            )
        try:
            for kind in ("step", "layer"):
                self.fds.append(_open_counter(_COUNTER_PATH.format(kind=kind, suffix=suffix)))
        except OSError:
            self.close()
            raise

    def _declare(
        self, step: OpenStep, chunks: list[Chunk], reaches: list[tuple[int, int]], layers: int
    ) -> messages.StepBegin | None:
        if not reaches:
            return None
        # The next forward pass is this step's, unless an earlier step may still be running.
        idle = not self._open_steps and self._cache.progress.has_passed(self._last_sequence)
        raw = os.pread(self.fds[0], _COUNTER.size, 0)
        known = chunks and idle and len(raw) == _COUNTER.size
        counter = (_COUNTER.unpack(raw)[0] + 1) % _STEP_COUNTER_MODULUS if known else None
        return messages.StepBegin(step.number, reaches, counter=counter)


def _open_queue(attached: messages.Attached) -> sysv_ipc.MessageQueue:
    try:
        return sysv_ipc.MessageQueue(attached.queue_key)
    except sysv_ipc.Error as error:
        raise DaemonError(
            f"cannot open the daemon's signal queue ({error}): the engine and the daemon must "
            f"share an IPC namespace"
        ) from None


def _open_counter(path: str) -> int:
    """Opens a counter. A new one starts at -1, which is what the engine expects to find."""
    flags = os.O_RDWR | os.O_CLOEXEC | os.O_NOFOLLOW
    try:
        fd = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return os.open(path, flags)
    os.write(fd, _COUNTER.pack(-1))
    return fd
