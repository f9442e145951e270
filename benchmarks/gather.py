"""`kvxferd.ops.gather_kv` beside the padded method, on a skewed batch in host memory."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from kvxferd.ops import gather_kv

LENGTHS = [8192, 16, 16, 16]
BLOCKS, BLOCK_SIZE, KV_HEADS, HEAD_SIZE = 128, 128, 8, 128
ROUNDS = 15

Dense = tuple[torch.Tensor, torch.Tensor]


def _gather_padded(
    key_cache: torch.Tensor, value_cache: torch.Tensor, table: torch.Tensor, lengths: list[int]
) -> Dense:
    """Takes as many blocks for each sequence as the longest has, then masks the surplus away."""
    width = -(-max(lengths) // BLOCK_SIZE)
    blocks = table[: len(lengths), :width].flatten()
    mask = torch.arange(width * BLOCK_SIZE) < torch.tensor(lengths)[:, None]
    # Indexing with the mask itself goes element by element, which would flatter our side.
    valid = mask.flatten().nonzero().flatten()

    def dense(cache: torch.Tensor) -> torch.Tensor:
        return cache.index_select(0, blocks).flatten(0, 1).index_select(0, valid)

    return dense(key_cache), dense(value_cache)


def _peak_bytes(method: Callable[[], Dense]) -> int:
    """The most that torch's allocator held during a call, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        method()
    assert profiler.profiler is not None
    assert profiler.profiler.kineto_results is not None
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))


def measure() -> dict[str, float]:
    """The median time of each method, taken in turns, and its peak memory."""
    generator = torch.Generator().manual_seed(0)
    shape = (BLOCKS, BLOCK_SIZE, KV_HEADS, HEAD_SIZE)
    keys, values = (torch.randn(shape, generator=generator).bfloat16() for _ in "kv")
    counts = [-(-length // BLOCK_SIZE) for length in LENGTHS]
    rows = torch.randperm(BLOCKS, generator=generator)[: sum(counts)].int()
    table = torch.zeros(len(counts), max(counts), dtype=torch.int32)
    table[torch.arange(max(counts)) < torch.tensor(counts)[:, None]] = rows
    methods: dict[str, Callable[[], Dense]] = {
        "gather": lambda: gather_kv(keys, values, table, LENGTHS),
        "padded": lambda: _gather_padded(keys, values, table, LENGTHS),
    }
    if not all(map(torch.equal, methods["gather"](), methods["padded"]())):
        raise RuntimeError("the two methods gathered different values")

    seconds: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(ROUNDS):
        for name, method in methods.items():
            start = time.perf_counter()
            method()
            seconds[name].append(time.perf_counter() - start)

    output_bytes = 2 * sum(LENGTHS) * KV_HEADS * HEAD_SIZE * keys.element_size()
    figures = {}
    for name, method in methods.items():
        figures[f"{name}_ms"] = statistics.median(seconds[name]) * 1e3
        figures[f"{name}_peak_mib"] = _peak_bytes(method) / 2**20
    return figures | {"output_mib": output_bytes / 2**20}
