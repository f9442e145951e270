"""Runs seeds in worker processes, and reports those that fail, hang or crash."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
import warnings
from multiprocessing.connection import wait

from simulator import client, daemon
from simulator.kernel import Kernel
from simulator.world import World

_PROGRESS_SECONDS = 30
_FORK = multiprocessing.get_context("fork")


class _Worker:
    """Its share of the seeds. A process that dies is followed by one that takes the next seed."""

    def __init__(self, seeds, options, failures):
        self.seeds = seeds
        self.done = _FORK.RawValue("q")
        self._options, self._failures = options, failures
        self._start()

    def reap(self):
        """Call when its process has ended. Returns whether another has taken over."""
        self.process.join()
        if (code := self.process.exitcode) == 0:
            return False
        hung = f"it hung for {self._options.hang_seconds:g} s"
        self._report(hung if code == -signal.SIGALRM else f"it ended its process with {code}")
        self.done.value += 1
        self._start()
        return True

    def _start(self):
        self.process = _FORK.Process(target=self._work, daemon=True)
        self.process.start()

    def _work(self):
        kernel, options = Kernel(), self._options
        faulthandler.enable()
        faulthandler.register(signal.SIGALRM, chain=True)  # shows where it hangs, and ends it
        daemon.redirect(kernel)
        client.redirect()
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # of a killed daemon
        gc.freeze()
        gc.disable()  # destructors close sockets, so they must not run at a time that no seed chose
        for count, seed in enumerate(self.seeds[self.done.value :], start=1):
            if 0 < options.failures <= self._failures.value:
                break
            signal.setitimer(signal.ITIMER_REAL, options.hang_seconds)
            self._run_one(seed, kernel)
            gc.collect(0 if count % 2000 else 2)
            self.done.value += 1
        signal.alarm(0)

    def _run_one(self, seed, kernel):
        world, story = World(seed, kernel), self._options.seeds == 1
        try:
            world.run()
        except Exception as error:  # noqa: BLE001
            self._report(repr(error))
            if story:
                traceback.print_exc()
        if self._options.digests:
            _say(f"seed {seed}: {world.digest():08x}")
        for now, what, fields in world.notes if story else ():
            _say(" ".join([f"{now:.6f} {what}", *(f"{k}={v}" for k, v in fields.items())]))
        world.close()

    def _report(self, problem):
        seed = self.seeds[self.done.value]
        with self._failures.get_lock():
            self._failures.value += 1
        _say(f"seed {seed} failed: {problem}\nreplay: make simulate FIRST={seed} SEEDS=1")


def run(options):
    """Returns whether all seeds were clean."""
    seeds, failures = range(options.first, options.first + options.seeds), _FORK.Value("q")
    jobs, began = min(options.jobs, len(seeds)), time.monotonic()
    cpu_before = _cpu_seconds()
    workers = [_Worker(seeds[at::jobs], options, failures) for at in range(jobs)]
    running = list(workers)
    while running:
        ended = wait([worker.process.sentinel for worker in running], _PROGRESS_SECONDS)
        running = [w for w in running if w.process.sentinel not in ended or w.reap()]
        done = sum(worker.done.value for worker in workers)
        if not ended:
            seconds = time.monotonic() - began
            _say(f"{done} of {len(seeds)} seeds in {seconds:.0f} s, {failures.value} failed")
    each_ms = (_cpu_seconds() - cpu_before) / done * 1000
    _say(f"{done} seeds, {failures.value} failed, {each_ms:.1f} ms of CPU time each")
    return not failures.value


def _cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def _say(line):
    """In one write, since several processes share the output."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()
