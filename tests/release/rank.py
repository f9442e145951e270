"""A rank in a process of its own, on whichever kvxferd its Python has."""

import json
import sys

from support.kv import FULL, SOURCE, TARGET, TOKENS, Worker
from support.staged import HALF, Numpy, StagedWorker

import kvxferd


class Rank:
    def connect(self, socket, staged, options):
        options = {"shape": HALF, **options}
        self._worker = (
            StagedWorker(socket, Numpy(), **options) if staged else Worker(socket, **options)
        )
        return self._worker.address

    def send(self, request, options):
        self._transfer = self._worker.send(request, blocks=SOURCE, tokens=TOKENS, slot=0, **options)

    def withdraw(self):
        self._transfer.withdraw()

    def compute(self, request):
        self._worker.compute(request, SOURCE)

    def receive(self, request, source, options):
        self._transfer = self._worker.fetch(request, source, **options)

    def save(self, request):
        self._transfer = self._worker.keep(request)

    def load(self, request):
        self._transfer = self._worker.recall(request)

    def hits(self, request):
        return self._worker.hits(request)

    def outcome(self, seconds):
        try:
            self._transfer.result(seconds)
        except kvxferd.TransferError as error:
            return error.reason
        return "ok"

    def check(self, request, whole_blocks):
        self._worker.assert_holds((request, TARGET, 0, FULL if whole_blocks else TOKENS))

    def close(self):
        self._worker.close()


if __name__ == "__main__":
    rank = Rank()
    print(json.dumps(kvxferd.__file__), flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(rank, method)(*arguments)), flush=True)
