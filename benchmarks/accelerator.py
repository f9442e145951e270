"""What staged copies reach on a device, and what they cost a prefill that runs beside them.

`make bench` includes it where there is a GPU. Alone: python -m benchmarks.accelerator cuda|npu|cpu
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

import kvxferd
from benchmarks import pieces
from benchmarks.accelerator_rows import rows
from benchmarks.local_rank import BLOCK_BYTES, LAYERS, LocalRank, local_rank
from benchmarks.rows import HEAD
from kvxferd._cli.bench.rig import WrongBytesError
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
    return figures | pieces.measure(device)


def _prefill_times(rank: LocalRank, device: str) -> dict[str, float]:
    """Matrix products of about the size that a layer has for these tokens stand in for a model."""
    tokens = 16 * _BLOCKS
    width, dtype = (128, torch.float32) if device == "cpu" else (4096, torch.bfloat16)
    states = torch.randn(tokens, width, dtype=dtype, device=device)
    weights = torch.randn(width, 12 * width, dtype=dtype, device=device)

    def bare() -> None:
        for _ in range(LAYERS):
            torch.mm(states, weights)

    def stepping() -> None:
        with rank.engine.step([(0, 0, tokens)]) as step:
            for layer in range(LAYERS):
                step.attention_start(layer, written=True)
                torch.mm(states, weights)

    def beside(*transfers: kvxferd.Transfer) -> float:
        seconds = _timed(device, stepping)
        for transfer in transfers:
            transfer.result()
        return seconds

    blocks, source, runs = list(range(_BLOCKS)), rank.engine.address, []
    with kvxferd.connect(rank.daemon.socket, model="bench", name="decode") as decode:
        received = decode.allocate(rank.cache.layout, _BLOCKS)
        for id in map(str, range(1 + _REPEATS)):
            alone, saving = _timed(device, bare), beside(rank.save(slot=0))
            into = decode.receive(id, source=source, blocks=blocks, tokens=tokens)
            sending = beside(rank.engine.send(id, blocks=blocks, tokens=tokens, slot=0), into)
            runs.append((alone, saving, sending))
        for ours, theirs in zip(rank.cache, received, strict=True):
            for name, plane in ours.items():
                if not torch.equal(plane.view(torch.int32).cpu(), theirs[name].view(torch.int32)):
                    raise WrongBytesError("the receiver does not hold what was sent")
    times = zip(("bare", "saving", "sending"), zip(*runs[1:], strict=True), strict=True)
    return {f"{name}_prefill_ms": statistics.median(seconds) * 1e3 for name, seconds in times}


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
    print(*HEAD, *rows([measure(sys.argv[1])], sys.argv[1]), sep="\n")
