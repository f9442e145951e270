"""What `auto` means for `data_threads` and `connections_per_peer`."""

import math
import os
from pathlib import Path

from kvxferd._core import limits
from kvxferd._daemon.config.keys import Config

# One card prefills up to 4.5 GB/s of KV, and one thread moves about half of that over TCP.
_THREADS_PER_RANK = 2


def usable_cpus(chosen: set[int], root: Path = Path("/")) -> int:
    """How many CPUs the data threads can keep busy, within every cgroup's quota."""
    count = len(chosen or os.sched_getaffinity(0))
    top = root / "sys/fs/cgroup"
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                count = min(count, _quota(top / group, "cpu.max") or count)
            elif "cpu" in controllers.split(","):
                files = "cpu.cfs_quota_us", "cpu.cfs_period_us"
                count = min(count, _quota(top / controllers / group, *files) or count)
    return count


def data_threads(config: Config, ranks: int, cpus: int) -> int:
    if isinstance(config.data_threads, int):
        return config.data_threads
    return min(max(_THREADS_PER_RANK * ranks, 2), cpus, limits.DATA_THREADS_MAX)


def connections_per_peer(config: Config, ranks: int, threads: int) -> int:
    if isinstance(config.connections_per_peer, int):
        return config.connections_per_peer
    return max(min(ranks, threads, limits.DATA_CONNECTIONS_MAX), 2)


def _quota(group: Path, *files: str) -> int | None:
    try:
        quota, period = map(int, " ".join((group / file).read_text() for file in files).split())
    except (OSError, ValueError):
        return None  # no controller here, or no limit
    return math.ceil(quota / period) if quota > 0 else None
