"""Takes the measurements in turn, and prints each as it comes."""

import json
import os
import platform
import sys
from collections.abc import Iterator
from importlib.metadata import version

from kvxferd import _native
from kvxferd._cli.bench.rig import rig

_FORMAT_VERSION = 1
_RATE = "{gb_per_second:.2f} GB/s, {cpu_seconds_per_gb:.2f} CPU s/GB"
_LINES = {
    "tcp_32k": ("TCP, 32 KiB blocks", _RATE),
    "tcp_4k": ("TCP, 4 KiB blocks", _RATE),
    "shm_32k": ("Shared memory, 32 KiB blocks", _RATE),
    "last_layer": (
        "Last layer (256 KiB) to result()",
        "median {median_us:.0f} us, p99 {p99_us:.0f} us; layer_written {layer_written_us:.1f} us",
    ),
    "paced": (
        "Left exposed after a paced prefill",
        "{layer_by_layer_ms:.1f} ms layer by layer, {afterwards_ms:.1f} ms if sent afterwards",
    ),
    "idle": ("Idle daemon", "{percent_of_a_core:.2f}% of a core, {memory_mib:.0f} MiB"),
}


def run_bench(mib: int, repeats: int, as_json: bool) -> None:
    print(f"Moving {mib} MiB between two daemons on loopback, checksums on.", file=sys.stderr)
    results = {}
    for name, figures in _measure(mib << 20, repeats):
        results[name] = figures
        title, form = _LINES[name]
        line = f"{title:<36}{form.format(**figures)}"
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)
    if not as_json:
        print("Every byte was verified.")
        return
    report = {
        "format": _FORMAT_VERSION,
        "kvxferd": version("kvxferd"),
        "machine": platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernels": _native.kernels(),
        "mib": mib,
        "repeats": repeats,
        "results": results,
    }
    print(json.dumps(report, indent=2))


def _measure(size: int, repeats: int) -> Iterator[tuple[str, dict[str, float]]]:
    with rig("tcp", 32 << 10, size) as tcp:
        yield "tcp_32k", tcp.throughput(size, repeats)
        yield "last_layer", tcp.last_layer(20 * repeats)
        yield "paced", tcp.paced(size // 2, repeats)
        yield "idle", tcp.idle(seconds=2.0)
    with rig("tcp", 4 << 10, size) as tcp:
        yield "tcp_4k", tcp.throughput(size, repeats)
    with rig("shm", 32 << 10, size) as shm:
        yield "shm_32k", shm.throughput(size, repeats)
