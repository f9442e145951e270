"""The engines of `kvxferd bench`, with their KV in their own CPU tensors.

benchmarks/paired.py runs this on the release too, so it uses no other private module.
"""

from typing import Any

import torch

import kvxferd

try:
    from kvxferd._cli.bench import ranks
except ImportError:
    from kvxferd._cli import bench_rank as ranks  # type: ignore[attr-defined, no-redef]

_HEAD_DIM = 128


def register(
    engine: kvxferd.Engine, layout: kvxferd.Layout, blocks: int, heads: int, device: str = "cpu"
) -> kvxferd.Cache:
    shape = blocks, layout.block_size, heads, _HEAD_DIM
    tensors = [
        {plane: torch.zeros(shape, dtype=torch.bfloat16, device=device) for plane in "kv"}
        for _ in range(layout.layers)
    ]
    return engine.register(layout, tensors)


class _Staged(ranks.Rank):
    def __init__(self, socket: str, block_bytes: int, *others: Any) -> None:
        self._heads = block_bytes // (ranks.BLOCK_TOKENS * _HEAD_DIM * torch.bfloat16.itemsize)
        super().__init__(socket, block_bytes, *others)

    def _make_cache(self, layout: kvxferd.Layout, blocks: int) -> kvxferd.Cache:
        return register(self._engine, layout, blocks, self._heads)

    def _memory(self, layer: int, plane: str) -> memoryview:
        return self._cache[layer][plane].view(torch.uint8).flatten().numpy().data


class Prefill(_Staged, ranks.Prefill):
    pass


class Decode(_Staged, ranks.Decode):
    pass
