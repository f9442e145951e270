"""Many small verified transfers. Exits with 1 if any process grows after the first fifth."""

import argparse
import contextlib
import http.client
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.small_ranks import start_rank
from kvxferd._cli.child import Child
from kvxferd._cli.launch import LocalDaemon
from kvxferd._core.address import Address

_BATCH = 100
_SAMPLES, _WARM_UP_SAMPLES = 20, 4
# Python's allocator takes memory 1 MiB at a time.
_GROWTH_MAX = {"memory_kib": 1024, "descriptors": 0, "threads": 0, "series": 0}

Sample = dict[tuple[str, str], int]  # by process and quantity


class _Rig:
    """One source, with a receiver over TCP and a registered one over shared memory."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvxferd-")))
        self.moved = 0
        self._daemons: dict[str, LocalDaemon] = {}
        self._ranks: dict[str, Child] = {}
        for name, transport in (("prefill", "auto"), ("tcp", "tcp"), ("shm", "shm")):
            daemon = stack.enter_context(LocalDaemon(folder, name, transport=transport))
            rank = stack.enter_context(start_rank(daemon.socket, registered=name == "shm"))
            rank.result()
            self._daemons[name], self._ranks[name] = daemon, rank

    def move_batch(self) -> None:
        batch, prefill = self.moved // _BATCH, self._ranks["prefill"]
        ids = [f"request-{self.moved + n}" for n in range(_BATCH)]
        prefill.start("send", ids, batch % 4 < 2)
        decode = self._ranks["shm" if batch % 2 else "tcp"]
        if not (decode.call("receive", ids, self._daemons["prefill"].address) and prefill.result()):
            sys.exit(f"a transfer failed after {self.moved:,}")
        self.moved += _BATCH

    def sample(self) -> Sample:
        found: Sample = {}
        for name, daemon in self._daemons.items():
            # The scrape comes last, or its connection might count as a descriptor.
            usage = _usage(daemon.process.pid) | {"series": _series(daemon)}
            found |= {(f"{name} daemon", key): value for key, value in usage.items()}
            usage = _usage(self._ranks[name].process.pid)
            found |= {(f"{name} engine", key): value for key, value in usage.items()}
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000)
    count = parser.parse_args().count
    if count < _SAMPLES * _BATCH:
        parser.error(f"--count must be at least {_SAMPLES * _BATCH}")
    samples, began = [], time.monotonic()
    with contextlib.ExitStack() as stack:
        rig = _Rig(stack)
        for number in range(1, _SAMPLES + 1):
            while rig.moved < count * number // _SAMPLES:
                rig.move_batch()
            samples.append(rig.sample())
            print(f"{rig.moved:,} verified in {time.monotonic() - began:.0f} s", flush=True)
    sys.exit(0 if _report(samples[_WARM_UP_SAMPLES - 1 :]) else "not flat after warm-up")


def _report(samples: list[Sample]) -> bool:
    """Returns whether all is flat."""
    print("\n| Process | | After warm-up | Most since | |\n|---|---|---|---|---|")
    verdicts = []
    for (process, quantity), first in samples[0].items():
        most = max(sample[process, quantity] for sample in samples)
        verdicts.append(flat := most - first <= _GROWTH_MAX[quantity])
        print(f"| {process} | {quantity} | {first} | {most} | {'flat' if flat else '**grew**'} |")
    return all(verdicts)


def _usage(pid: int) -> dict[str, int]:
    process = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return {
        "memory_kib": sum(int(status[key].split()[0]) for key in ("RssAnon", "VmSwap")),
        "descriptors": len(list((process / "fd").iterdir())),
        "threads": int(status["Threads"]),
    }


def _series(daemon: LocalDaemon) -> int:
    connection = http.client.HTTPConnection(*Address.parse(daemon.metrics_address))
    with contextlib.closing(connection):
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().splitlines()
    return sum(not line.startswith(b"#") for line in lines)


if __name__ == "__main__":
    main()
