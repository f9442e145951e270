"""The disk tier's helper, on real files, with calls that take simulated time and may go wrong."""

import asyncio
import errno
import functools
import itertools
import json
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

from kvxferd import _native
from kvxferd._daemon.config.keys import PoolConfig
from kvxferd._daemon.prefix.tiers import base, staging
from kvxferd._daemon.runtime.helper import Helper
from kvxferd._helpers import disk_store
from kvxferd._memory import sealed_memfd
from simulator.patching import Module, Nothing, replace

_STAGING_BYTES = 1 << 20
_TIMEOUT_SECONDS = 0.2
REST_SECONDS = 0.3
_staging_memory = functools.cache(
    lambda _: _native.Mapping(sealed_memfd("staging", _STAGING_BYTES))
)


class _Reader:
    """In place of the kernel's asynchronous I/O."""

    def read(self, ranges, memory):
        for index, (fd, offset, size, at) in enumerate(ranges):
            if os.preadv(fd, [memoryview(memory)[at : at + size]], offset) < size:
                return index, errno.ENODATA
        return None


class Disks:
    """A folder for each host, which outlasts its daemons."""

    def __init__(self, world, rng):
        self.faults_left = rng.choice((0, 1, 2, 4))
        self.helpers = []
        self._world, self._rng = world, rng
        self._root = tempfile.TemporaryDirectory(prefix="kvxferd-", dir="/dev/shm")
        self._bytes = rng.choice((64 << 10, 64 << 10, 4 << 20))
        numbers = itertools.count()
        replace(staging, new_shared=lambda *_: (memory := _staging_memory(next(numbers)), memory))
        replace(staging.Staging, in_thread=self._in_thread)
        replace(base, Helper=functools.partial(_Helper, self), REST_SECONDS=REST_SECONDS)
        replace(disk_store, Staging=lambda m: SimpleNamespace(mapping=m, view=memoryview(m)))
        replace(disk_store, _native=SimpleNamespace(DiskReader=_Reader))
        replace(disk_store, os=Module(os, fsync=Nothing(), fdatasync=Nothing()))

    def config(self, pool, host):
        disk = {"disk_path": f"{self._root.name}/{host}", "disk_bytes": self._bytes}
        more = {"disk_timeout_seconds": _TIMEOUT_SECONDS, "disk_staging_bytes": _STAGING_BYTES}
        return PoolConfig(**vars(pool) | disk | more)

    def close(self, host=None):
        """The helpers of that host's daemon, or else everything."""
        for helper in self.helpers:
            if host is None or helper.folder.name == host:
                helper.release()
        if host is None:
            self._root.cleanup()

    def call(self, helper, method, arguments, answer):
        """It takes effect at one moment, and is answered at a later one."""
        fault, store = None, helper.store
        if self.faults_left and method in ("read", "write") and self._rng.random() < 0.3:
            self.faults_left -= 1
            fault = self._rng.choice(("error", "slow", "killed", "flip", "cut", "unlink"))
            self._world.note("disk", fault=fault, call=method)
        seconds = 2 * _TIMEOUT_SECONDS + 0.25 if fault == "slow" else self._seconds()

        def act():
            if helper.store is not store:  # its process has ended
                return
            if fault == "error":
                result = [0, errno.EIO] if method == "read" else errno.ENOSPC
            else:
                result = getattr(store, method)(*arguments)
            if method == "write" and not result:  # or the order of files would be the real clock's
                for path in helper.folder.glob(f"{arguments[0]}.*"):
                    os.utime(path, (self._world.clock.now,) * 2)
            if fault in ("flip", "cut", "unlink"):
                self._damage(helper.folder, fault)
            loop.call_later(self._seconds(), answer, result, fault == "killed")

        (loop := asyncio.get_running_loop()).call_later(seconds, act)

    def _damage(self, folder, fault):
        if files := sorted(path for path in folder.iterdir() if path.stat().st_size):
            data = bytearray((path := self._rng.choice(files)).read_bytes())
            at = self._rng.randrange(len(data.rstrip(b"\0")) or 1)
            data[at] ^= 0x10
            path.write_bytes(data[:at] if fault == "cut" else data)
            os.utime(path, (self._world.clock.now,) * 2)
            if fault == "unlink":
                path.unlink()

    def _seconds(self):
        return self._rng.choice((0.0005, 0.005)) * self._rng.random() ** 2

    async def _in_thread(self, copy):
        await asyncio.sleep(4 * self._seconds() + 1e-6)
        result = copy()
        await asyncio.sleep(self._seconds() + 1e-6)
        return result


class _Helper(Helper):
    """The production one, but for its process."""

    def __init__(self, disks, *arguments):
        super().__init__(*arguments)
        self._disks, self.store, self.folder = disks, None, Path()
        disks.helpers.append(self)

    async def launch(self, memory_fd, path):
        self.store, self.folder = disk_store.DiskStore(memory_fd, path), Path(path)
        self._process = SimpleNamespace(kill=self._kill, stdin=SimpleNamespace(write=self._take))
        self._ended.clear()

    def release(self):
        if hasattr(self.store, "_folder"):
            os.close(self.store._folder)
        self.store = None

    def _kill(self):
        self.release()
        self._ended.set()

    def _take(self, line):
        number, method, arguments = json.loads(line)

        def answer(result, dies):
            if dies and number in self._calls:
                self.end("its process ended")
            elif (future := self._calls.pop(number, None)) and not future.done():
                future.set_result(result)

        self._disks.call(self, method, arguments, answer)
