"""The pool's index at ten million blocks, and the calls whose cost could grow with what is open."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kvxferd
from benchmarks.rows import Series, row, verdict
from kvxferd import _native
from kvxferd._cli.bench.rig import cpu_seconds, resident_kib_without_pools
from kvxferd._cli.launch import LocalDaemon
from kvxferd._core import limits
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol import client
from kvxferd._daemon.prefix import lookups, saves
from kvxferd._daemon.prefix.host import HostPool
from kvxferd._daemon.prefix.placements import Placement
from kvxferd._daemon.prefix.turns import KEY_BYTES, Work

LAYOUT = kvxferd.Layout.attention(layers=1, kv_heads=1, head_dim=8)
_ENTRY_BYTES, _ENTRIES = 4096, 10_000_000
_CHUNK = 32  # blocks
_PATIENT = {"prefetch_layers": 0, "deadline_seconds": 10}


def keys_of(prompt: int, count: int) -> list[bytes]:
    return [(prompt << 32 | block).to_bytes(8, "big") for block in range(count)]


def bounded(what: str, value: float, most: float, unit: str) -> str:
    outcome = verdict(value <= most)
    return f"| {what} | {Series('', [value], unit)} | | | at most {most:g} {unit} | {outcome} |"


def rows(folder: Path, rounds: int) -> Iterator[str]:
    yield from _large_rows()
    pool = {"host_bytes": limits.KEYS_MAX * _ENTRY_BYTES}
    with (
        LocalDaemon(folder, "index", pool=pool, gate=_PATIENT) as daemon,
        kvxferd.connect(daemon.socket, model="m") as engine,
    ):
        engine.allocate(LAYOUT, limits.KEYS_MAX)
        calls = _Calls(daemon, engine)
        for what, cost, many, few in (
            ("a chunk of a prompt of {} blocks", calls.chunks, 65536, 8192),
            ("a load, with {} open", calls.loads, 5000, 500),
        ):
            pairs = [(cost(many), cost(few)) for _ in range(rounds)]
            ours, theirs = (list(side) for side in zip(*pairs, strict=True))
            label = f"The daemon's CPU time for {what.format(f'{many:,}')}"
            yield row(label, Series("", ours, "µs"), Series(f"With {few:,}", theirs, "µs"))
        keys = keys_of(0, limits.KEYS_MAX)
        engine.save(keys, blocks=range(len(keys))).result()
        began = time.monotonic()
        if engine.lookup(keys) != len(keys):
            raise RuntimeError("a lookup has missed keys that are held")
        took = Series("", [(time.monotonic() - began) * 1e3], "ms")
        yield f"| A lookup of {len(keys):,} keys, with the client's hashing | {took} | | | | |"


def _large_rows() -> Iterator[str]:
    """The daemon's own steps, on an index with no memory behind it."""
    before, pool = resident_kib_without_pools(os.getpid()), _Pool()
    for _ in range(_ENTRIES * 5 // 4 // limits.KEYS_MAX):
        pool.save_and_look_up(os.urandom(limits.KEYS_MAX * KEY_BYTES))
    each = (resident_kib_without_pools(os.getpid()) - before) * 1024 / pool.host.index.entries
    pool.run(pool.host.flush("m"))
    what = "Longest turn of the loop while ten million blocks are saved, found, evicted and flushed"
    yield bounded(what, pool.longest * 1e3, 10, "ms")
    yield f"| The index's memory for a block in memory | {Series('', [each], 'B')} | | | | |"


class _Pool:
    def __init__(self) -> None:
        self.host = HostPool(0, lambda: None)
        self.host.index = _native.HostIndex(_ENTRIES * _ENTRY_BYTES, limits.POOL_ENTRIES_MAX)
        self.longest = 0.0
        self._desc = RankDescriptor("m", "n", kvxferd.Rank(), LAYOUT, 0, LAYOUT.layers)
        self._placement = Placement()
        self._placement.add(self._desc)
        self._blocks = list(range(limits.KEYS_MAX))

    def run(self, work: Work[Any]) -> None:
        """In turns, as `Turns` does."""
        began, done = time.thread_time(), 0
        for step in work:
            assert isinstance(step, int)
            if (done := done + step) >= limits.KEYS_PER_TURN:
                self.longest = max(self.longest, time.thread_time() - began)
                began, done = time.thread_time(), 0
        self.longest = max(self.longest, time.thread_time() - began)

    def save_and_look_up(self, keys: bytes) -> None:
        host, desc, groups = self.host, self._desc, self._placement.groups
        call = client.Save(1, 0, keys, self._blocks, 0, None, None, 0, [])
        spans = saves.spans_of(desc, call)
        (group,) = saves.groups_of_save(host, desc, groups, frozenset(), call, spans)
        self.run(saves.reserve(host, [group], desc.engine, call))
        self.run(host.commit(group.local, group.reservation, lambda _: None))
        self.run(host.release([group.reservation]))
        self.run(lookups.look_up(host, [], self._placement, keys))


class _Calls:
    """Each gives the daemon's CPU time for one call, in µs."""

    def __init__(self, daemon: LocalDaemon, engine: kvxferd.Engine) -> None:
        self._pid, self._engine, self._prompts = daemon.process.pid, engine, 0

    def chunks(self, blocks: int) -> float:
        keys, before = self._new_keys(blocks), cpu_seconds(self._pid)
        for first in range(0, blocks, _CHUNK):
            table, chunk = range(first, first + _CHUNK), keys[first : first + _CHUNK]
            self._engine.save(chunk, blocks=table, first_block=first).result()
        return (cpu_seconds(self._pid) - before) / (blocks / _CHUNK) * 1e6

    def loads(self, count: int) -> float:
        keys = self._new_keys(count)
        self._engine.save(keys, blocks=range(count)).result()
        before = cpu_seconds(self._pid)
        with self._engine.step([]):  # the gate keeps them open
            loads = [self._engine.load([key], blocks=[at]) for at, key in enumerate(keys)]
            self._engine.lookup(keys[:1])
        for load in loads:
            load.result()
        return (cpu_seconds(self._pid) - before) / count * 1e6

    def _new_keys(self, count: int) -> list[bytes]:
        self._prompts += 1
        return keys_of(self._prompts, count)
