"""A rank in a process of its own, for tests that kill or fork it."""

import os
import signal
import time

from kvxferd import Rank
from kvxferd._cli.launch import die_with_parent
from support.kv import SOURCE, TOKENS, Worker
from support.staged import HALF, Numpy, StagedWorker


class Doomed:
    def __init__(self, socket, staged, dp_size=1, **options):
        options.setdefault("rank", Rank(dp_size=dp_size))
        if staged:
            self.worker = StagedWorker(socket, Numpy(), shape=HALF, **options)
        else:
            self.worker = Worker(socket, **options)

    def offer(self, request):
        self.worker.offer(request)

    def send_first_layer(self, request):
        self.worker.write(request, SOURCE)
        self.worker.send(request, blocks=SOURCE, tokens=TOKENS, slot=0)
        self.worker.step([(0, 0, TOKENS)]).__enter__().layer_written(0)

    def receive(self, request, source):
        self.worker.fetch(request, source)

    def fork(self):
        if child := os.fork():
            return child
        os.closerange(0, 4)  # the pipes to the test
        time.sleep(60)
        os._exit(0)

    def close_in_a_child(self):
        if child := os.fork():
            return os.waitpid(child, 0)
        self.worker.close()
        os._exit(0)


class Nursery:
    """Forks one rank after another, which spares each the start of an interpreter."""

    def __init__(self, socket, staged):
        self._arguments = socket, staged

    def start(self, model, request):
        ready, tell = os.pipe()
        if not (child := os.fork()):
            self._live(tell, model, request)
        self._child = child
        os.close(tell)
        with open(ready, "rb") as pipe:
            assert pipe.read(1), "the rank has not started"

    def kill(self):
        os.kill(self._child, signal.SIGKILL)
        os.waitpid(self._child, 0)

    def _live(self, tell, model, request):
        try:
            die_with_parent()
            rank = Doomed(*self._arguments, model=model)
            if request:
                rank.send_first_layer(request)
            os.write(tell, b"!")
            signal.pause()
        finally:
            os._exit(1)
