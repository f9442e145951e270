"""Sets up the native reader for one rank's layer signals."""

import contextlib
import errno
import os
from pathlib import Path

import sysv_ipc

from kvxferd import _native
from kvxferd._core.protocol.client import StepBegin
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.ranks.own_queues import OwnQueues
from kvxferd._daemon.ranks.queue_keys import shown
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.affinity import threads_on

_REMOVED = (
    "it was removed, by `ipcrm` or by logind when its user logged out; "
    "set RemoveIPC=no in logind.conf, or use a system user"
)


class SignalSource:
    """Pairs the signals with the steps that the rank declares."""

    key: int | None = None

    def __init__(self, steps: _native.Steps) -> None:
        self._steps = steps

    def begin(self, attached: AttachedRank, step: StepBegin) -> None:
        layers, streams = attached.rank_desc.layer_count, attached.outbound
        self._steps.declare(step.step, layers, streams, step.reaches, step.run or 0, step.chunks)

    def end(self, step: int) -> None:
        self._steps.end(step)

    def in_doubt(self) -> bool:
        """Whether its signals are ignored until the open steps end."""
        return False

    def tick(self) -> None:
        pass

    def depth(self) -> int:
        """How many messages wait to be read."""
        return 0

    def close(self) -> None:
        raise NotImplementedError


class _Queue(SignalSource):
    key: int

    def __init__(
        self,
        steps: _native.Steps,
        control_table: _native.ControlTable,
        attachment: int,
        queue: sysv_ipc.MessageQueue,
        cpus: set[int],
    ) -> None:
        super().__init__(steps)
        self._cpus = cpus
        self.key, self._control_table, self._attachment = queue.key, control_table, attachment
        self._lost = False
        self._read(queue)

    def tick(self) -> None:
        """Replaces a queue that cannot be read. Meanwhile the ends of steps still count."""
        error, lost_before = self._reader.error(), self._lost
        self._lost = bool(error)
        if not error:
            return
        if not lost_before:
            removed = error in (errno.EIDRM, errno.EINVAL)
            cause = _REMOVED if removed else os.strerror(error)
            logs.warning("cannot read a signal queue", queue_key=shown(self.key), detail=cause)
        try:
            self._read(self._open_again())
        except (OSError, MemoryError, sysv_ipc.Error) as problem:
            if not lost_before:
                logs.warning(
                    "cannot replace a signal queue yet", queue_key=shown(self.key), detail=problem
                )

    def _open_again(self) -> sysv_ipc.MessageQueue:
        raise NotImplementedError

    def _read(self, queue: sysv_ipc.MessageQueue) -> None:
        self._queue = queue
        # A queue keeps the capacity that it was made with, even if the system now allows more.
        with contextlib.suppress(OSError, sysv_ipc.Error):
            allowed = int(Path("/proc/sys/kernel/msgmnb").read_text())
            if queue.max_size < allowed:
                queue.max_size = allowed
        with threads_on(self._cpus):  # it sends small layers itself
            self._reader = _native.QueueReader(
                self._steps, self._control_table, queue.id, self._attachment
            )

    def depth(self) -> int:
        try:
            return int(self._queue.current_messages)
        except sysv_ipc.Error:
            return 0

    def close(self) -> None:
        self._reader.close()


class OwnQueue(_Queue):
    """A new queue for our own client, removed with its attachment."""

    def __init__(
        self,
        steps: _native.Steps,
        control_table: _native.ControlTable,
        client_uid: int,
        queues: OwnQueues,
        cpus: set[int],
    ) -> None:
        self._queues, self._client_uid = queues, client_uid
        queue = queues.create()
        try:
            super().__init__(steps, control_table, 0, self._hand_over(queue), cpus)
        except BaseException:
            queues.remove(queue)
            raise

    def _open_again(self) -> sysv_ipc.MessageQueue:
        """Under the same key, by which the client finds it."""
        with contextlib.suppress(sysv_ipc.Error):
            self._queue.remove()
        self._queue = sysv_ipc.MessageQueue(self.key, sysv_ipc.IPC_CREX, 0o600)
        return self._hand_over(self._queue)

    def _hand_over(self, queue: sysv_ipc.MessageQueue) -> sysv_ipc.MessageQueue:
        try:
            queue.uid = self._client_uid  # as its creator we keep our own rights
        except sysv_ipc.Error as error:
            raise OSError(f"cannot give a signal queue to its engine: {error}") from None
        return queue

    def close(self) -> None:
        super().close()
        self._queues.remove(self._queue)


class KeyedQueue(_Queue):
    """The queue of an engine's own sender. It is never removed: that sender would not reopen it."""

    def __init__(
        self,
        steps: _native.Steps,
        control_table: _native.ControlTable,
        key: int,
        attachment: int,
        cpus: set[int],
    ) -> None:
        self.key = key
        super().__init__(steps, control_table, attachment, self._open_again(), cpus)

    def in_doubt(self) -> bool:
        return self._steps.in_doubt()

    def _open_again(self) -> sysv_ipc.MessageQueue:
        try:
            return sysv_ipc.MessageQueue(self.key, sysv_ipc.IPC_CREAT, 0o666)
        except sysv_ipc.Error as error:
            raise OSError(f"cannot open the queue with key {shown(self.key)}: {error}") from None


class Counters(SignalSource):
    """The step and layer counters. The client opens them, so /dev/shm need not be shared."""

    def __init__(self, steps: _native.Steps, step_fd: int, layer_fd: int) -> None:
        super().__init__(steps)
        self._reader = _native.CounterReader(steps, step_fd, layer_fd)

    def begin(self, attached: AttachedRank, step: StepBegin) -> None:
        super().begin(attached, step)
        if step.counter is not None:
            self._reader.follow(step.step, step.counter, attached.rank_desc.first_layer)

    def end(self, step: int) -> None:
        super().end(step)
        self._reader.unfollow(step)

    def close(self) -> None:
        self._reader.close()
