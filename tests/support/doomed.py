"""A rank in a process of its own, for tests that kill or fork it."""

import os
import time

from kvxferd import Rank
from support.kv import SOURCE, TOKENS, Worker
from support.staged import HALF, Numpy, StagedWorker


class Doomed:
    def __init__(self, socket, staged, dp_size):
        rank = Rank(dp_size=dp_size)
        if staged:
            self.worker = StagedWorker(socket, Numpy(), shape=HALF, rank=rank)
        else:
            self.worker = Worker(socket, rank=rank)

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
