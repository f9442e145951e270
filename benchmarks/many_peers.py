"""The same requests over one link and over 256, and what an idle link costs.

Two daemons hold all the links. The source listens on every address, and the receiver dials it as
127.0.x.y, so each link has its own connections and state at both ends.
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from kvxferd._cli.bench import ranks
from kvxferd._cli.bench.rig import Rig, cpu_seconds, resident_kib_without_pools
from kvxferd._cli.child import Child
from kvxferd._cli.launch import LocalDaemon

PEERS = 256
_BLOCK_BYTES, _TOTAL_BYTES = 32 << 10, 1 << 30
_IDLE_SECONDS = 3.0


class Decode(ranks.Decode):
    def spread(self, sources: list[str]) -> None:
        self._sources = sources


def measure(repeats: int) -> dict[str, float]:
    blocks = _TOTAL_BYTES // (2 * ranks.LAYERS) // _BLOCK_BYTES
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvxferd-")))
        anywhere = {"listen": "0.0.0.0:0", "allow_unauthenticated_peers": True}
        near = stack.enter_context(LocalDaemon(folder, "prefill", transport="tcp", **anywhere))
        far = stack.enter_context(LocalDaemon(folder, "decode", transport="tcp"))
        port = near.address.rpartition(":")[2]
        sources = [f"127.0.{peer // 128}.{1 + peer % 128}:{port}" for peer in range(PEERS)]
        shape = _BLOCK_BYTES, blocks
        prefill = stack.enter_context(Child(f"{ranks.__name__}:Prefill", near.socket, *shape))
        decode = stack.enter_context(Child(f"{__name__}:Decode", far.socket, *shape, sources[0]))
        prefill.result()
        decode.result()
        rig = Rig([near, far], prefill, decode, _BLOCK_BYTES)

        def run(links: int) -> dict[str, float]:
            decode.call("spread", sources[:links])
            return rig.throughput(_TOTAL_BYTES, repeats, requests=PEERS)

        pids = [near.process.pid, far.process.pid]
        one = [run(1)]
        before = _at_rest(pids)
        many = [run(PEERS), run(PEERS)]
        after = _at_rest(pids)
        one.append(run(1))
    figures = {f"{key}_per_peer": (after[key] - before[key]) / (PEERS - 1) for key in after}
    for name, runs in (("one", one), ("many", many)):
        figures |= {f"{name}_{key}": statistics.mean(run[key] for run in runs) for key in runs[0]}
    return figures


def _at_rest(pids: list[int]) -> dict[str, float]:
    """Each of the daemon that has more. The kernel's memory is the whole machine's, halved."""
    time.sleep(1)
    began = [cpu_seconds(pid) for pid in pids]
    time.sleep(_IDLE_SECONDS)
    used = max(cpu_seconds(pid) - was for pid, was in zip(pids, began, strict=True))
    return {
        "kib": max(map(resident_kib_without_pools, pids)),
        "kernel_kib": _kernel_kib() / 2,
        "descriptors": max(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids),
        "cpu_us_per_second": used / _IDLE_SECONDS * 1e6,
    }


def _kernel_kib() -> int:
    """Its unreclaimable objects, which sockets are, and the pages that TCP holds."""
    slab = Path("/proc/meminfo").read_text().split("SUnreclaim:")[1].split()[0]
    pages = Path("/proc/net/sockstat").read_text().split(" mem ")[1].split()[0]
    return int(slab) + 4 * int(pages)
