"""The prefix pool's copy rates, and how soon a gated load starts."""

import bisect
import statistics
import time
from collections.abc import Callable

import torch

import kvxferd
from benchmarks.local_rank import BLOCK_BYTES, LAYERS, local_rank

_WINDOW_SECONDS = 0.002


def seconds_for(start: Callable[[], kvxferd.Transfer]) -> float:
    began = time.monotonic()
    start().result()
    return time.monotonic() - began


def copy_rates(device: str | None, total_bytes: int, repeats: int) -> dict[str, float]:
    """From the call to its result, in GB/s."""
    with local_rank(total_bytes // BLOCK_BYTES, device) as rank:
        saves = [seconds_for(rank.save) for _ in range(1 + repeats)][1:]
        rank.load().result()
        rank.clear()
        loads = [seconds_for(rank.load) for _ in range(repeats)]
        rank.verify()
    return {
        "save": total_bytes / 1e9 / statistics.median(saves),
        "load": total_bytes / 1e9 / statistics.median(loads),
    }


def gate_latency(device: str | None, steps: int) -> dict[str, float]:
    """From just before `attention_start` to the start of that layer's copy into the blocks."""
    torch.set_num_threads(1)
    matrix = torch.randn(64, 64)
    opened: list[tuple[int, float]] = []

    def work() -> None:
        for _ in range(steps):
            with rank.engine.step([]) as step:
                load = rank.load()
                _keep_busy(matrix)
                for layer in range(LAYERS):
                    opened.append((layer, time.monotonic()))
                    step.attention_start(layer)
                    _keep_busy(matrix)
                    step.attention_end(layer)
            load.result()

    with local_rank(4, device, gate={"prefetch_layers": 0, "deadline_seconds": 10}) as rank:
        rank.save().result()
        rank.clear()
        spans = rank.traced(2 + 2 * steps * LAYERS * _WINDOW_SECONDS, work)
        rank.verify()
    starts: dict[int, list[float]] = {layer: [] for layer in range(LAYERS)}
    for span in spans:
        if span.kind == ("to device" if device else "load"):
            starts[span.layer].append(span.began)
    delays = sorted(starts[layer][bisect.bisect(starts[layer], at)] - at for layer, at in opened)
    return {
        "median_us": statistics.median(delays) * 1e6,
        "p99_us": delays[round(0.99 * (len(delays) - 1))] * 1e6,
    }


def _keep_busy(matrix: torch.Tensor) -> None:
    """Half in Python, which holds the GIL, and half in small torch calls."""
    began = time.monotonic()
    while time.monotonic() < began + _WINDOW_SECONDS / 2:
        sum(range(100))
    while time.monotonic() < began + _WINDOW_SECONDS:
        torch.relu(matrix @ matrix)
