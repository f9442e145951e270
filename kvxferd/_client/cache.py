"""A rank's paged KV pool. This one is in memory that the daemon maps too."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvxferd import _native
from kvxferd._core import checks
from kvxferd._core.layout import Layout, planes_of
from kvxferd._core.party import Party
from kvxferd._core.plan import arrange
from kvxferd._devices import CPU
from kvxferd._memory import new_shared

if TYPE_CHECKING:
    import torch


class Cache:
    """`cache[layer]["k"]` is a torch tensor; `layer` is the model's global number.

    Iterating gives the rank's layers in order. The memory lives for as long as any view of it does.
    """

    def __init__(self, party: Party, blocks: int) -> None:
        self._party = party
        self._blocks = blocks
        self._sites, size = arrange(party.layout, party.rank, party.layer_count, blocks)
        self._device = CPU
        self._ring_bytes: int | None = None
        self._fd, mapping = new_shared("pool", size)  # what the daemon is given
        self._memory = memoryview(mapping)
        self._tensors: dict[int, dict[str, torch.Tensor]] = {}

    @property
    def layout(self) -> Layout:
        return self._party.layout

    @property
    def blocks(self) -> int:
        return self._blocks

    @property
    def layers(self) -> range:
        """The global numbers of the layers that this rank holds."""
        return self._party.layers

    def memory(self, layer: int, plane: str) -> memoryview:
        """The bytes behind `cache[layer][plane]`, for callers without torch."""
        names = [known.name for known in planes_of(self.layout)]
        if plane not in names:
            raise ValueError(f"plane must be one of {names}, not {checks.brief(plane)}")
        layer = checks.integer("layer", layer, self.layers[0], self.layers[-1])
        offset, block_bytes = self._sites[layer - self.layers[0]][names.index(plane)]
        return self._memory[offset : offset + self._blocks * block_bytes]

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

    def _start_mover(self, board: _native.Board, pulse: _native.Pulse) -> _native.Mover | None:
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
                ).view(self._blocks, *plane.block_shape(self._party.rank, self.layout.block_size))
                for plane in planes_of(self.layout)
            }
