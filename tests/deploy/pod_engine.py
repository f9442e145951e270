"""The engine in a pod. It signals as FastDeploy does, to the queue of ftok("/opt/", 1024)."""

import os
import struct

import sysv_ipc
from support.kv import SOURCE, TARGET, TOKENS, Worker
from support.waiting import WAIT_SECONDS, succeed

from kvxferd._core.address import DEFAULT_SOCKET


class Engine:
    def __init__(self, signals):
        self._worker = Worker(DEFAULT_SOCKET, signals=signals)

    def identity(self):
        return os.getuid(), os.getpid(), self._worker.address

    def begin(self):
        """Stays in its step, so only a signal lets a layer go."""
        self._worker._session.signals.close()  # its guard discards a burst if the daemon pauses
        self._out = self._worker.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
        self._step = self._worker.step([(0, 0, TOKENS)]).__enter__()
        self._worker.write("r", SOURCE)

    def signal(self, layers):
        key = sysv_ipc.ftok("/opt/", 1024, silence_warning=True)
        queue = sysv_ipc.MessageQueue(key, sysv_ipc.IPC_CREAT, 0o666, max_message_size=8192)
        for layer in range(layers):
            queue.send(struct.pack("5i", 1, layer, 0, 0, TOKENS).ljust(6152, b"\0"))
        return key

    def fetch(self, source):
        succeed(self._worker.fetch("r", source))
        self._worker.assert_holds(("r", TARGET, 0, TOKENS))

    def finish(self):
        self._out.result(WAIT_SECONDS)
        self._step.__exit__(None, None, None)
