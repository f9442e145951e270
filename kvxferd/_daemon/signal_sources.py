"""Sets up the native reader for one rank's layer signals."""

import contextlib
from pathlib import Path

import sysv_ipc

from kvxferd import _native
from kvxferd._core import messages
from kvxferd._daemon.own_queues import OwnQueues
from kvxferd._daemon.queue_keys import shown


class SignalSource:
    key: int | None = None

    def begin(self, step: messages.StepBegin, first_layer: int) -> None:
        pass

    def end(self, step: int) -> None:
        pass

    def depth(self) -> int:
        """How many messages wait to be read."""
        return 0

    def close(self) -> None:
        raise NotImplementedError


class _Queue(SignalSource):
    def __init__(self, queue: sysv_ipc.MessageQueue, reader: _native.QueueReader) -> None:
        self.key = queue.key
        self._queue = queue
        self._reader = reader
        # A queue keeps the capacity that it was made with, even if the system now allows more.
        with contextlib.suppress(OSError, sysv_ipc.Error):
            allowed = int(Path("/proc/sys/kernel/msgmnb").read_text())
            if queue.max_size < allowed:
                queue.max_size = allowed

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
        self, steps: _native.Steps, board: _native.Board, client_uid: int, queues: OwnQueues
    ) -> None:
        self._queues = queues
        queue = queues.create()
        try:
            queue.uid = client_uid  # as its creator we keep our own rights
            super().__init__(queue, _native.QueueReader(steps, board, queue.id, 0))
        except BaseException:
            queues.remove(queue)
            raise

    def close(self) -> None:
        super().close()
        self._queues.remove(self._queue)


class KeyedQueue(_Queue):
    """The queue of an engine's own sender. It is never removed: that sender would not reopen it."""

    def __init__(
        self, steps: _native.Steps, board: _native.Board, key: int, attachment: int
    ) -> None:
        try:
            queue = sysv_ipc.MessageQueue(key, sysv_ipc.IPC_CREAT, 0o666)
        except sysv_ipc.Error as error:
            raise OSError(f"cannot open the queue with key {shown(key)}: {error}") from None
        super().__init__(queue, _native.QueueReader(steps, board, queue.id, attachment))


class Counters(SignalSource):
    """The step and layer counters. The client opens them, so /dev/shm need not be shared."""

    def __init__(self, steps: _native.Steps, step_fd: int, layer_fd: int) -> None:
        self._reader = _native.CounterReader(steps, step_fd, layer_fd)

    def begin(self, step: messages.StepBegin, first_layer: int) -> None:
        if step.counter is not None:
            self._reader.follow(step.step, step.counter, first_layer)

    def end(self, step: int) -> None:
        self._reader.unfollow(step)

    def close(self) -> None:
        self._reader.close()
