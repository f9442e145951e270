"""The engines of `kvxferd bench`, with their KV in their own CPU tensors."""

import torch

import kvxferd
from kvxferd._cli import bench_rank
from kvxferd._core.layout.layout import planes_of
from kvxferd._core.layout.rank import Rank
from kvxferd._core.layout.segments import block_shape


def register(
    engine: kvxferd.Engine, layout: kvxferd.Layout, blocks: int, device: str = "cpu"
) -> kvxferd.Cache:
    tensors = [
        {
            plane.name: torch.zeros(
                (blocks, *block_shape(plane, Rank(), layout.block_size)),
                dtype=torch.bfloat16,
                device=device,
            )
            for plane in planes_of(layout, 0)
        }
        for _ in range(layout.layers)
    ]
    return engine.register(layout, tensors)


class _Staged(bench_rank.Rank):
    def _make_cache(self, layout: kvxferd.Layout, blocks: int) -> kvxferd.Cache:
        return register(self._engine, layout, blocks)

    def _memory(self, layer: int, plane: str) -> memoryview:
        return self._cache[layer][plane].view(torch.uint8).flatten().numpy().data


class Prefill(_Staged, bench_rank.Prefill):
    pass


class Decode(_Staged, bench_rank.Decode):
    pass
