"""Two daemons and two engines, four processes in all, and the measurements taken on them.

Each measurement warms up, clears the receiver's pool, repeats, and then verifies every byte.
"""

import contextlib
import ctypes
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kvxferd._cli.bench.ranks import LAYERS
from kvxferd._cli.child import Child
from kvxferd._cli.errors import CommandError
from kvxferd._cli.launch import ChildError, LocalDaemon, private_daemon

_RANKS = "kvxferd._cli.bench.ranks"
_PLANES = 2 * LAYERS
_HEAD_START_SECONDS = 0.002  # for both engines to get their calls


class WrongBytesError(CommandError):
    pass


class Run(NamedTuple):
    seconds: float  # from the first call to the receiver's last result()
    exposed_seconds: float  # from the last layer's signal to the same
    signal_seconds: float  # the median cost of layer_written
    cpu_seconds: float  # of all four processes


@contextlib.contextmanager
def rig(
    transport: str, block_bytes: int, pool_bytes: int, ranks: str = _RANKS, **settings: Any
) -> Iterator["Rig"]:
    blocks = pool_bytes // _PLANES // block_bytes
    with contextlib.ExitStack() as stack:
        near = stack.enter_context(private_daemon(transport=transport, **settings))
        far = stack.enter_context(private_daemon(transport=transport, **settings))
        prefill = stack.enter_context(Child(f"{ranks}:Prefill", near.socket, block_bytes, blocks))
        decode = stack.enter_context(
            Child(f"{ranks}:Decode", far.socket, block_bytes, blocks, near.address)
        )
        prefill.result()
        decode.result()
        yield Rig([near, far], prefill, decode, block_bytes)


class Rig:
    def __init__(
        self, daemons: list[LocalDaemon], prefill: Child, decode: Child, block_bytes: int
    ) -> None:
        self._daemon_pids = [daemon.process.pid for daemon in daemons]
        self._pids = [*self._daemon_pids, prefill.process.pid, decode.process.pid]
        self._prefill, self._decode = prefill, decode
        self._block_bytes = block_bytes

    def throughput(self, total_bytes: int, repeats: int, requests: int = 1) -> dict[str, float]:
        blocks = total_bytes // requests // _PLANES // self._block_bytes
        runs = self._repeat(repeats, requests, blocks, pace=0.0)
        gigabytes = requests * blocks * _PLANES * self._block_bytes / 1e9
        return {
            "gb_per_second": gigabytes / statistics.median(run.seconds for run in runs),
            "cpu_seconds_per_gb": statistics.median(run.cpu_seconds for run in runs) / gigabytes,
        }

    def last_layer(self, samples: int) -> dict[str, float]:
        """Layers of 8 blocks (4 of K, 4 of V), a millisecond apart: each finds everyone asleep."""
        runs = self._repeat(samples, 1, 4, pace=0.001)
        exposed = sorted(run.exposed_seconds for run in runs)
        return {
            "median_us": statistics.median(exposed) * 1e6,
            "p99_us": exposed[int(0.99 * (len(exposed) - 1) + 0.5)] * 1e6,
            "layer_written_us": statistics.median(run.signal_seconds for run in runs) * 1e6,
        }

    def paced(self, total_bytes: int, repeats: int) -> dict[str, float]:
        """A prefill that makes KV at 0.8 GB/s, sent layer by layer and sent after its end."""
        blocks, pace = total_bytes // _PLANES // self._block_bytes, total_bytes / LAYERS / 0.8e9
        figures = {}
        for name, overlap in (("layer_by_layer_ms", True), ("afterwards_ms", False)):
            runs = self._repeat(repeats, 1, blocks, pace, overlap)
            figures[name] = statistics.median(run.exposed_seconds for run in runs) * 1e3
        return figures

    def idle(self, seconds: float) -> dict[str, float]:
        """The worse of the two daemons, with a rank attached and a link up."""
        before = [cpu_seconds(pid) for pid in self._daemon_pids]
        time.sleep(seconds)
        used = [cpu_seconds(pid) - was for pid, was in zip(self._daemon_pids, before, strict=True)]
        return {
            "percent_of_a_core": 100 * max(used) / seconds,
            "memory_mib": max(map(resident_kib_without_pools, self._daemon_pids)) / 1024,
        }

    def _repeat(
        self, repeats: int, requests: int, blocks: int, pace: float, overlap: bool = True
    ) -> list[Run]:
        self._run(requests, blocks, pace, overlap)
        self._decode.call("clear")
        runs = [self._run(requests, blocks, pace, overlap) for _ in range(repeats)]
        if not self._decode.call("verify", requests * blocks):
            raise WrongBytesError("the receiver's pool does not hold what was sent")
        return runs

    def _run(self, requests: int, blocks: int, pace: float, overlap: bool) -> Run:
        cpu = sum(map(cpu_seconds, self._pids))
        at = time.monotonic() + _HEAD_START_SECONDS
        self._prefill.start("run", at, requests, blocks, pace, overlap)
        self._decode.start("run", at, requests, blocks)
        sent, received = self._prefill.result(), self._decode.result()
        return Run(
            received["ended"] - min(sent["began"], received["began"]),
            received["ended"] - sent["last_layer"],
            sent["signal_cost"],
            sum(map(cpu_seconds, self._pids)) - cpu,
        )


def cpu_seconds(pid: int) -> float:
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ChildError(f"process {pid} has ended")
    return time.clock_gettime(clock.value)


def resident_kib_without_pools(pid: int) -> int:
    rows = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(row[1]) for row in rows if row[0] in ("RssAnon:", "RssFile:"))
