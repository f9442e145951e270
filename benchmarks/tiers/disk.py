"""Loads from the disk tier, beside plain reads and LMCache, and saves with the tier on and off."""

import contextlib
import mmap
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.cluster_load import await_uploads
from benchmarks.local_rank import BLOCK_BYTES, LocalRank, local_rank
from benchmarks.prefix_pool import seconds_for
from benchmarks.rows import Series, row
from kvxferd._cli.bench.rig import WrongBytesError
from kvxferd._cli.child import Child

_BLOCKS = 128
_BYTES = _BLOCKS * BLOCK_BYTES
_REPEATS = 3
_READS = (1, 32), (2, 8), (4, 8), (8, 2)  # threads, and MiB in a call
_LMCACHE = (4, 16), (8, 4)  # threads, and blocks in a chunk
_QUIET = {"LMCACHE_LOG_LEVEL": "ERROR", "LMCACHE_TRACK_USAGE": "false"}

Timed = Callable[[], float]


def rows(folder: Path, rounds: int) -> Iterator[str]:
    disk = {"disk_path": str(folder / "pool"), "disk_bytes": 4 * _BYTES}
    with local_rank(_BLOCKS, None, pool=disk) as rank:
        yield from _load_rows(folder, rounds, rank)
        with local_rank(_BLOCKS, None) as plain:
            for what, saves in (("A save", 1), ("Four saves with no pause", 4)):
                sides = {"": partial(_save, rank, saves), "Without": partial(_save, plain, saves)}
                ours, theirs = _in_turns(sides, rounds)
                yield row(f"{what}, with the disk tier on", ours, theirs, low=0.95)


def _load_rows(folder: Path, rounds: int, rank: LocalRank) -> Iterator[str]:
    prefixes = []  # the pool holds one, so each load finds none of its blocks in memory
    for _ in "ab":
        _save(rank, 1)
        prefixes.append(rank.keys)

    def load() -> float:
        prefixes.reverse()
        rank.keys = prefixes[1]
        rank.clear()
        if rank.engine.lookup_tiers(rank.keys)["disk"] != _BLOCKS:
            raise RuntimeError("the blocks would not come from the disk")
        seconds = seconds_for(rank.load)
        rank.verify()
        return seconds

    data, memory = os.urandom(_BYTES), mmap.mmap(-1, _BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANON)
    memory.madvise(mmap.MADV_HUGEPAGE)
    (path := folder / "plain").write_bytes(data)
    sides: dict[str, Timed] = {"": load}
    for threads, mib in _READS:
        label = f"A direct read ({threads} threads, {mib} MiB)"
        sides[label] = partial(_read, path, memory, threads, mib << 20)
    with contextlib.ExitStack() as stack:
        for threads, blocks in _LMCACHE:
            shape = str(folder / f"lmcache-{threads}"), _BLOCKS // blocks, blocks, threads
            child = Child("benchmarks.tiers.lmcache_disk:Reader", *shape, env=_QUIET)
            stack.enter_context(child)
            child.result()
            label = f"LMCache ({threads} threads, {blocks * BLOCK_BYTES >> 20} MiB)"
            sides[label] = partial(child.call, "load")
        os.sync()
        ours, *theirs = _in_turns(sides, rounds)
    if memory[:] != data:
        raise WrongBytesError("the plain read has not given what was written")
    best = partial(max, key=lambda series: statistics.median(series.values))
    yield row("Load from disk", ours, best(theirs[: len(_READS)]), low=0.8)
    yield row("", ours, best(theirs[len(_READS) :]), low=1.5)


def _in_turns(sides: Mapping[str, Timed], rounds: int) -> list[Series]:
    for side in sides.values():
        side()
    found = [Series(label, [], "GB/s") for label in sides]
    for _ in range(rounds):
        turns = [[side() for side in sides.values()] for _ in range(_REPEATS)]
        for series, seconds in zip(found, zip(*turns, strict=True), strict=True):
            series.values.append(_BYTES / 1e9 / statistics.median(seconds))
    return found


def _save(rank: LocalRank, times: int) -> float:
    seconds = statistics.mean(seconds_for(rank.save) for _ in range(times))
    if "disk tier's keys" in rank.daemon.log_path.read_text():
        await_uploads(rank.daemon, "disk")
    return seconds


def _read(path: Path, memory: mmap.mmap, threads: int, step: int) -> float:
    fd, view = os.open(path, os.O_RDONLY | os.O_DIRECT), memoryview(memory)
    with ThreadPoolExecutor(threads) as executor:
        began = time.monotonic()
        places = range(0, _BYTES, step)
        list(executor.map(lambda at: os.preadv(fd, [view[at : at + step]], at), places))
        seconds = time.monotonic() - began
    os.close(fd)
    return seconds
