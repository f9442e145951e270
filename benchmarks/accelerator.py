"""What staged copies reach on a device, and what they cost a prefill that runs beside them.

`make bench` includes it where there is a GPU. Alone: python -m benchmarks.accelerator cuda|npu|cpu
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch

import kvxferd
from benchmarks.local_rank import BLOCK_BYTES, LAYERS, LocalRank, local_rank
from kvxferd._cli.trace.recording import Span

_BLOCKS = 256
_BYTES = _BLOCKS * BLOCK_BYTES
_REPEATS = 5


def presence() -> dict[str, float]:
    return {"gpus": torch.cuda.device_count()}


def measure(device: str) -> dict[str, float]:
    """Rates are in GB/s. A staged rate counts the time in which device copies are under way."""
    with local_rank(_BLOCKS, device) as rank:
        rank.save().result()
        figures = _prefill_times(rank, device)
        spans = rank.traced(3, lambda: rank.save().result())
        figures["staged_to_host"] = _rate(spans, "to host")
        rank.clear()
        spans = rank.traced(3, lambda: rank.load().result())
        figures["staged_to_device"] = _rate(spans, "to device")
        rank.verify()
    host = torch.zeros(_BYTES, dtype=torch.uint8, pin_memory=device != "cpu")
    there = torch.zeros_like(host, device=device)
    for name, copy in (
        ("plain_to_host", lambda: host.copy_(there, non_blocking=True)),
        ("plain_to_device", lambda: there.copy_(host, non_blocking=True)),
    ):
        seconds = statistics.median(_timed(device, copy) for _ in range(_REPEATS))
        figures[name] = _BYTES / 1e9 / seconds
    return figures


def _prefill_times(rank: LocalRank, device: str) -> dict[str, float]:
    """Matrix products of about the size that a layer has for these tokens stand in for a model."""
    tokens = 16 * _BLOCKS
    width, dtype = (128, torch.float32) if device == "cpu" else (4096, torch.bfloat16)
    states = torch.randn(tokens, width, dtype=dtype, device=device)
    weights = torch.randn(width, 12 * width, dtype=dtype, device=device)

    def bare() -> None:
        for _ in range(LAYERS):
            torch.mm(states, weights)

    def saving() -> None:
        saves.append(rank.save(slot=0))
        with rank.engine.step([(0, 0, tokens)]) as step:
            for layer in range(LAYERS):
                step.layer_written(layer)
                step.attention_start(layer)
                torch.mm(states, weights)

    saves: list[kvxferd.Transfer] = []
    runs = []
    for _ in range(1 + _REPEATS):
        runs.append((_timed(device, bare), _timed(device, saving)))
        saves.pop().result()
    bare_seconds, saving_seconds = map(statistics.median, zip(*runs[1:], strict=True))
    return {"bare_prefill_ms": bare_seconds * 1e3, "saving_prefill_ms": saving_seconds * 1e3}


def _timed(device: str, work: Callable[[], object]) -> float:
    stream = getattr(torch, device).current_stream()
    wait = getattr(stream, "synchronize", lambda: None)
    wait()
    began = time.monotonic()
    work()
    wait()
    return time.monotonic() - began


def _rate(spans: list[Span], kind: str) -> float:
    size, busy, until = 0, 0.0, 0.0
    for span in spans:
        if span.kind == kind:
            size += span.size
            busy += max(span.ended, until) - max(span.began, until)
            until = max(span.ended, until)
    return size / 1e9 / busy


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]), indent=1))
