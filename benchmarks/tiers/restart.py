"""A daemon's start with a million blocks on its disk, and with none."""

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import kvxferd
from benchmarks.cluster_load import await_uploads
from benchmarks.rows import Series, row
from benchmarks.tiers.index import LAYOUT, bounded, keys_of
from kvxferd._cli.bench.rig import resident_kib_without_pools
from kvxferd._cli.launch import LocalDaemon

_PROMPTS, _BLOCKS = 125, 8000


def rows(folder: Path, rounds: int) -> Iterator[str]:
    _fill(folder)
    found: dict[str, list[tuple[float, float, int]]] = {"full": [], "empty": []}
    for _ in range(rounds):
        for name, starts in found.items():
            starts.append(_start(folder, name))
    (ready, scanned, kib), (alone, _, base) = (zip(*s, strict=True) for s in found.values())
    what = "Start with a million blocks on disk, until it is ready"
    yield row(what, Series("", list(ready), "s"), Series("With none", list(alone), "s"))
    yield bounded("Until all of them are hits", max(scanned), 10, "s")
    each = (statistics.median(kib) - statistics.median(base)) * 1024 / (_PROMPTS * _BLOCKS)
    yield bounded("Memory for each of them", each, 200, "B")


def _daemon(folder: Path, name: str) -> LocalDaemon:
    pool = {"host_bytes": "128MiB", "disk_path": str(folder / name), "disk_bytes": "8GiB"}
    return LocalDaemon(folder, name, pool=pool)


def _fill(folder: Path) -> None:
    with _daemon(folder, "full") as daemon, kvxferd.connect(daemon.socket, model="m") as engine:
        engine.allocate(LAYOUT, _BLOCKS)
        for prompt in range(_PROMPTS):
            engine.save(keys_of(prompt, _BLOCKS), blocks=range(_BLOCKS)).result()
            await_uploads(daemon, "disk")
    os.sync()


def _start(folder: Path, name: str) -> tuple[float, float, int]:
    """Seconds until it is ready and until it has read all keys, and its memory then."""
    for path in (folder / name).glob("*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.monotonic()
    with _daemon(folder, name) as daemon:
        ready = time.monotonic() - began
        while "disk tier's keys" not in daemon.log_path.read_text():
            time.sleep(0.01)
        figures = ready, time.monotonic() - began, resident_kib_without_pools(daemon.process.pid)
        with kvxferd.connect(daemon.socket, model="m") as engine:
            engine.allocate(LAYOUT, 1)
            for prompt in range(_PROMPTS if name == "full" else 0):
                if engine.lookup(keys_of(prompt, _BLOCKS)) != _BLOCKS:
                    raise RuntimeError("a block that was on the disk is no hit")
    return figures
