"""A staged rank in a process of its own, for tests that stop it."""

from kvxferd import Rank
from support.staged import HALF, Numpy, StagedWorker
from support.waiting import succeed


class Pausing:
    def __init__(self, socket, model, dp_size=1):
        rank = Rank(dp_size=dp_size)
        self._worker = StagedWorker(socket, Numpy(), shape=HALF, model=model, rank=rank)
        self._open = []

    def open(self, method, arguments, options):
        self._open.append(getattr(self._worker, method)(*arguments, **options))

    def finish(self, *requests):
        succeed(*self._open)
        self._worker.assert_holds(*requests)
