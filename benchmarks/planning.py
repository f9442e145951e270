"""All the work that precedes the first byte of a request of 128k tokens."""

import statistics
import time

from benchmarks.deployment import Shape, Side, deployment
from kvxferd._cli.bench.rig import cpu_seconds

_TOKENS = 128 << 10
_SHAPE = Shape(layers=16, head_dim=64, dtype="float8_e4m3fn")  # Llama 3.2 1B: 2 GiB
_SETTLE_SECONDS = 0.1


def measure(sending_tp_size: int, repeats: int) -> dict[str, float]:
    """Planning is the CPU time of all four processes, from the calls until they are at rest."""
    planning, transfer = [], []
    with deployment(_SHAPE, _TOKENS, Side(tp_size=sending_tp_size), Side()) as ours:
        for _ in range(1 + repeats):
            time.sleep(_SETTLE_SECONDS)
            before = sum(map(cpu_seconds, ours.pids))
            ours.open([_TOKENS])
            time.sleep(_SETTLE_SECONDS)
            planning.append(sum(map(cpu_seconds, ours.pids)) - before)
            transfer += ours.burst([_TOKENS])
        ours.check([_TOKENS])
    return {
        "planning_ms": statistics.median(planning[1:]) * 1e3,
        "transfer_ms": statistics.median(transfer[1:]) * 1e3,
    }
