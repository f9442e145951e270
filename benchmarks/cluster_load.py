"""A load through the cluster tier, and Mooncake Store's own batched read of as many bytes."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.contenders import MOONCAKE_OVER_TCP
from benchmarks.local_rank import BLOCK_BYTES, LocalRank, local_rank
from benchmarks.mooncake_servers import StoreServers
from benchmarks.prefix_pool import seconds_for
from benchmarks.scraped import metrics_page
from kvxferd._cli.bench.rig import cpu_seconds
from kvxferd._cli.child import Child
from kvxferd._cli.launch import LocalDaemon

_TIMEOUT_SECONDS = 60.0
_POOLED = {"MC_FORCE_TCP": "1", "MC_LOG_LEVEL": "ERROR", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}
_WHOLE_OBJECTS = _POOLED | {"MC_TCP_SLICE_SIZE": str(BLOCK_BYTES)}
# The store's environment, and how many objects it reads in a call.
_SETTINGS = {
    "one call": (_POOLED, 1 << 20),
    "one call, 2 MiB slices": (_WHOLE_OBJECTS, 1 << 20),
    "one call, 2 MiB slices, 16 lanes": (_WHOLE_OBJECTS | {"MC_TCP_LANES_PER_PEER": "16"}, 1 << 20),
    "8 MiB a call, 2 MiB slices": (_WHOLE_OBJECTS, 4),
}


@contextlib.contextmanager
def running_store(size: int) -> Iterator[tuple[StoreServers, dict[str, Any]]]:
    """With a daemon's settings for it."""
    with (
        tempfile.TemporaryDirectory(prefix="kvxferd-") as folder,
        StoreServers(Path(folder), size, _WHOLE_OBJECTS) as servers,
    ):
        store = {"kind": "mooncake", "master": servers.address}
        yield servers, {"mooncake": MOONCAKE_OVER_TCP, "store": store}


def await_uploads(daemon: LocalDaemon, tier: str = "store") -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while f"kvxferd_{tier}_waiting_blocks 0".encode() not in metrics_page(daemon):
        if time.monotonic() > deadline:
            raise RuntimeError(f"the saved blocks never reached the {tier}")
        time.sleep(0.05)


def measure(total_bytes: int, repeats: int) -> dict[str, float]:
    """Rates in GB/s, taken in turns on one store, and its master's CPU time for a saved block."""
    blocks = total_bytes // BLOCK_BYTES
    with contextlib.ExitStack() as stack:
        servers, settings = stack.enter_context(running_store(4 * total_bytes))
        saver, loader = (stack.enter_context(local_rank(blocks, None, **settings)) for _ in "ab")
        # The loader's pool holds one of these, so each load finds none of its blocks there.
        prefixes = [_publish(saver)]
        pid = servers.master.pid
        before, began = cpu_seconds(pid), time.monotonic()
        prefixes.append(_publish(saver))
        after = cpu_seconds(pid)
        time.sleep(time.monotonic() - began)  # what it uses at rest does not count
        master_us = ((after - before) - (cpu_seconds(pid) - after)) / blocks * 1e6
        readers = {
            name: stack.enter_context(
                Child(
                    "benchmarks.peers:StoreReader",
                    servers.address,
                    blocks,
                    batch,
                    env=env,
                )
            )
            for name, (env, batch) in _SETTINGS.items()
        }
        for reader in readers.values():
            reader.result()
        next(iter(readers.values())).call("write")
        seconds: dict[str, list[float]] = {name: [] for name in ("kvxferd", *readers)}
        for repeat in range(1 + repeats):
            loader.keys = prefixes[repeat % 2]
            loader.clear()
            seconds["kvxferd"].append(seconds_for(loader.load))
            loader.verify()
            for name, reader in readers.items():
                seconds[name].append(reader.call("read"))
    rates = {name: total_bytes / 1e9 / statistics.median(s[1:]) for name, s in seconds.items()}
    return rates | {"master_us": master_us}


def _publish(saver: LocalRank) -> list[bytes]:
    saver.save().result()
    await_uploads(saver.daemon)
    return saver.keys
