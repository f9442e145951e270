"""One rank's process. It sends and receives as the router says, and checks each transfer's end.

Orders come on stdin and reports go to stdout, as lines of JSON.
"""

import itertools
import json
import os
import select
import sys
import time
from dataclasses import dataclass

import kvxferd
from chaos.pool import Pool
from chaos.request import LAYERS, Request

_POLL_SECONDS = 0.004
_reports = os.fdopen(os.dup(1), "w")


@dataclass(eq=False)
class Job:
    request: Request
    table: list[int]
    transfer: kvxferd.Transfer
    slot: int | None = None  # a send has one
    cached: int = 0
    layers_computed: int = 0


class Rank:
    def __init__(self, socket, tp, tp_size, **shape):
        rank = kvxferd.Rank(tp, tp_size)
        self._engine = _connect(socket, rank)
        self._pool = Pool(self._engine, rank, complain, **shape)
        self._jobs = {}  # by transfer
        self._stepping = self._steps()

    def serve(self):
        report("ready")
        unread = b""
        while True:
            if select.select([0], [], [], _POLL_SECONDS if self._jobs else None)[0]:
                if not (data := os.read(0, 1 << 16)):
                    break
                *lines, unread = (unread + data).split(b"\n")
                for order, *arguments in map(json.loads, lines):
                    getattr(self, order)(*arguments)
            next(self._stepping)
            for transfer in self._engine.finished():
                self._finish(transfer)
        self._pool.check_free_blocks()
        self._engine.close()

    def send(self, fields):
        request, pool = Request(**fields), self._pool
        taken = {job.slot for job in self._jobs.values()}
        slot = next(slot for slot in itertools.count() if slot not in taken)
        table = pool.take(request.tokens)
        pool.write(request.number, table, 0, request.written)
        amounts = {"tokens": request.tokens, "written": request.written}
        out = self._engine.send(request.id, blocks=table, slot=slot, **amounts, **request.options)
        self._jobs[out] = Job(request, table, out, slot, request.written)

    def receive(self, fields):
        request = Request(**fields)
        table = self._pool.take(request.wanted)
        amounts = {"tokens": request.wanted, "have": request.have}
        into = self._engine.receive(
            request.id, source=request.source, blocks=table, **amounts, **request.options
        )
        self._jobs[into] = Job(request, table, into)

    def cancel(self, number):
        for job in self._jobs.values():
            if job.request.number == number:
                job.transfer.cancel()

    def misbehave(self):
        """Writes to a free block, and leaves a transfer open."""
        table = self._pool.take(1)
        self._pool.give_back(table)
        self._pool.write(0, table, 0, 1)
        self.forgotten = self._engine.send("forgotten", blocks=table, tokens=1, timeout=1000)

    def _steps(self):
        """Computes one layer of the current batch at each turn."""
        while True:
            sends = [job for job in self._jobs.values() if job.slot is not None]
            batch = {
                job: min(job.cached + job.request.chunk, job.request.tokens)
                for job in sends
                if job.cached < job.request.tokens
            }
            if batch:
                yield from self._step(batch)
            else:
                yield

    def _step(self, batch):
        chunks = [(job.slot, job.cached, end - job.cached) for job, end in batch.items()]
        with self._engine.step(chunks) as step:
            for layer in range(LAYERS):
                batch = {job: end for job, end in batch.items() if job.transfer in self._jobs}
                for job, end in batch.items():
                    self._pool.write(job.request.number, job.table, job.cached, end, layer)
                step.layer_written(layer)
                yield
                batch = {job: end for job, end in batch.items() if not self._preempts(job)}
        for job, end in batch.items():
            job.cached = end

    def _preempts(self, job):
        job.layers_computed += 1
        if job.layers_computed != job.request.restart_at or job.transfer not in self._jobs:
            return False
        job.transfer.restart()
        self._pool.give_back(job.table)
        job.table, job.cached = self._pool.take(job.request.tokens), 0
        job.transfer.extend(job.table)
        return True

    def _finish(self, transfer):
        if (job := self._jobs.pop(transfer, None)) is None:
            complain(f"ended twice: {transfer}")
            return
        try:
            transfer.result(0)
            reason = detail = None
        except kvxferd.TransferError as error:
            reason, detail = error.reason, error.detail
        if job.slot is None:
            self._check_receive(job.request, job.table, succeeded=reason is None)
        elif not self._pool.holds(job.request.number, job.table, 0, job.cached):
            complain(f"write after done: a send's blocks have changed: {job.request}")
        self._pool.give_back(job.table)
        report("ended", job.request.number, reason, detail)

    def _check_receive(self, request, table, succeeded):
        if succeeded and not self._pool.holds(request.number, table, request.have, request.wanted):
            complain(f"wrong bytes reported as success: {request}")
        if not self._pool.untouched_outside(table, request.have, request.wanted):
            complain(f"write outside the requested tokens: {request}")


def _connect(socket, rank):
    while True:
        try:
            return kvxferd.connect(socket, model="chaos", rank=rank)
        except kvxferd.DaemonError:
            time.sleep(0.05)


def report(*words):
    print(json.dumps(words), file=_reports, flush=True)


def complain(text):
    report("violation", text)


if __name__ == "__main__":
    os.dup2(2, 1)  # UCX logs to stdout
    sys.modules["torch"] = None  # NIXL would import it, and each restart take seconds
    Rank(**json.loads(sys.argv[1])).serve()
