"""A rank's paged KV pool. This one is in memory that the daemon maps too."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kvxferd import _native
from kvxferd._core import checks, limits
from kvxferd._core.layout.layout import Layout, group_of, planes_of
from kvxferd._core.layout.planes import Plane
from kvxferd._core.layout.pool_map import arrange
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import block_shape
from kvxferd._devices import CPU
from kvxferd._memory import new_shared

if TYPE_CHECKING:
    import torch


class Cache:
    """`cache[layer]["k"]` is a torch tensor; `layer` is the model's global number.

    Iterating gives the rank's layers in order. The memory lives for as long as any view of it does.
    """

    def __init__(self, rank_desc: RankDescriptor, blocks: Any) -> None:
        self._rank_desc = rank_desc
        groups = rank_desc.layout.groups
        counts = (
            by_group(blocks, rank_desc.layout)
            if isinstance(blocks, Mapping)
            else [blocks] * len(groups)
        )
        self._block_counts = [
            checks.integer("blocks", n, 1, limits.POOL_BLOCKS_MAX) for n in counts
        ]
        self._sites, size = arrange(rank_desc, self._block_counts)
        self._device = CPU
        self._ring_bytes: int | None = None
        self._fd, mapping = new_shared("pool", size)  # what the daemon is given
        self._memory = memoryview(mapping)
        self._tensors: dict[int, dict[str, torch.Tensor]] = {}

    @property
    def layout(self) -> Layout:
        return self._rank_desc.layout

    @property
    def blocks(self) -> int:
        """How many it has; with several groups, in the first."""
        return self._block_counts[0]

    @property
    def layers(self) -> range:
        """The global numbers of the layers that this rank holds."""
        return self._rank_desc.layers

    def memory(self, layer: int, plane: str) -> memoryview:
        """The bytes behind `cache[layer][plane]`, for callers without torch."""
        sites = self._sites[checks.integer("layer", layer, self.layers[0], self.layers[-1])]
        if plane not in list(sites):
            raise ValueError(f"plane must be one of {list(sites)}, not {checks.brief(plane)}")
        offset, block_bytes, group = sites[plane]
        return self._memory[offset : offset + self._block_counts[group] * block_bytes]

    def __getitem__(self, layer: int) -> "dict[str, torch.Tensor]":
        if layer not in self._tensors:
            if layer not in self.layers:
                raise IndexError(f"this rank holds layers {self.layers}, not {layer!r}")
            self._tensors[layer] = self._view(layer)
        return self._tensors[layer]

    def __iter__(self) -> "Iterator[dict[str, torch.Tensor]]":
        return (self[layer] for layer in self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def _start_device_copier(
        self, control_table: _native.ControlTable, device_progress: _native.DeviceProgress
    ) -> _native.DeviceCopier | None:
        return None

    def _view(self, layer: int) -> "dict[str, torch.Tensor]":
        try:
            import torch
        except ImportError as error:
            raise ImportError(
                "cache[layer] needs torch: install it, or use cache.memory(layer, plane)"
            ) from error
        with torch.inference_mode(False):  # the views are kept, and may be written in any mode
            return {
                plane.name: torch.frombuffer(
                    self.memory(layer, plane.name), dtype=getattr(torch, plane.dtype)
                ).view(-1, *self._block_shape(plane))
                for plane in planes_of(self.layout, layer)
            }

    def _block_shape(self, plane: Plane) -> tuple[int, ...]:
        return block_shape(plane, self._rank_desc.rank, group_of(self.layout, plane).block_size)


def by_group(blocks: Any, layout: Layout, default: Any = None) -> list[Any]:
    """The argument `blocks` for each group. One that is left out gets the default, if any."""
    groups = layout.groups
    if not isinstance(blocks, Mapping):
        if len(groups) == 1:
            return [blocks]
    elif set(blocks) <= set(groups) and (default is not None or len(blocks) == len(groups)):
        return [blocks.get(group, default) for group in groups]
    raise ValueError(
        f"blocks must be {'a list, or ' if len(groups) == 1 else ''}a dict with the groups "
        f"{list(groups)}, not {checks.brief(blocks)}"
    )
