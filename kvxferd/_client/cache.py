"""A rank's paged KV cache: as the engine sees it, and as the client gives it to the daemon."""

import atexit
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kvxferd import _native
from kvxferd._client.block_tables import CacheShape, by_group
from kvxferd._client.direct.control import DirectControl
from kvxferd._core import checks, limits
from kvxferd._core.layout.cache_map import arrange
from kvxferd._core.layout.layout import Layout, group_of, planes_of
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import block_shape
from kvxferd._core.planes import Plane
from kvxferd._devices import CPU, Array, Device
from kvxferd._memory import new_shared, sealed_memfd

if TYPE_CHECKING:
    import torch

Tensors = dict[int, dict[str, "torch.Tensor"]]  # by layer and plane

_CLOSE_SECONDS = 1.0


class Cache:
    """`cache[layer]["k"]` is a torch tensor; `layer` is the model's global number.

    Iterating gives the rank's layers in order. The memory lives for as long as any view of it does.
    """

    def __init__(self, shape: CacheShape, tensors: Tensors, memory: memoryview | None) -> None:
        """A registered cache has all its `tensors`. An allocated one makes them from `memory`."""
        self._shape, self._tensors, self._memory = shape, tensors, memory
        self._sites = {} if memory is None else arrange(shape.rank_desc, shape.block_counts)[0]

    @property
    def layout(self) -> Layout:
        return self._shape.layout

    @property
    def blocks(self) -> int:
        """How many it has; with several groups, in the first."""
        return self._shape.block_counts[0]

    @property
    def layers(self) -> range:
        """The global numbers of the layers that this rank holds."""
        return self._shape.layers

    def memory(self, layer: int, plane: str) -> memoryview:
        """The bytes behind `cache[layer][plane]`, for callers without torch."""
        if self._memory is None:
            raise ValueError("a registered cache has no memory of ours: use cache[layer][plane]")
        sites = self._sites[checks.integer("layer", layer, self.layers[0], self.layers[-1])]
        if plane not in list(sites):
            raise ValueError(f"plane must be one of {list(sites)}, not {checks.brief(plane)}")
        offset, block_bytes, group = sites[plane]
        return self._memory[offset : offset + self._shape.block_counts[group] * block_bytes]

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
                ).view(-1, *shape_of_block(self._shape.rank_desc, plane))
                for plane in planes_of(self.layout, layer)
            }


class AttachedCache:
    """The memory that the daemon maps, and the native threads that follow the cache's device.

    It owns `fd`. That is the cache itself or, for registered `arrays`, a ring of `ring_bytes`.
    """

    def __init__(
        self,
        view: Cache,
        shape: CacheShape,
        fd: int,
        control_table: _native.ControlTable,
        device: Device = CPU,
        arrays: Sequence[Array] = (),
        ring_bytes: int | None = None,
    ) -> None:
        self.view, self.shape, self.fd, self.ring_bytes = view, shape, fd, ring_bytes
        self._device, self.current_stream = device, device.current_stream
        self._arrays = arrays  # layer after layer, plane after plane
        with contextlib.ExitStack() as undo:
            undo.callback(os.close, fd)
            self.progress_fd = sealed_memfd("kvxferd-pulse", _native.DEVICE_PROGRESS_BYTES)
            undo.callback(os.close, self.progress_fd)
            self.progress = _native.DeviceProgress(self.progress_fd)
            self.timeline = _native.Timeline(device.native, self.progress)
            self.copier = self._start_copier(device, control_table)
            undo.pop_all()
        self.direct = None if self.copier is None else DirectControl(device, self.copier)
        self.synchronous = self.timeline.synchronous
        atexit.register(self._stop)  # before the tensors and the vendor's library go

    def record_progress(self) -> int:
        """The sequence number that the device progress passes once the caller's stream has done
        all that it has queued now."""
        if self.synchronous:
            return 0
        sequence = self.timeline.record(self.current_stream())
        if sequence is None:
            raise RuntimeError("no transfer can start while the stream is being captured")
        return sequence

    def fallbacks(self) -> list[tuple[str, str, str]]:
        """Each feature that the rank goes without, with the cause and the fix."""
        return [] if self.direct is None else self._device.fallbacks() + self.direct.fallbacks()

    def close(self) -> None:
        atexit.unregister(self._stop)
        self._stop()
        os.close(self.progress_fd)
        os.close(self.fd)

    def _start_copier(
        self, device: Device, control_table: _native.ControlTable
    ) -> _native.DeviceCopier | None:
        if self.ring_bytes is None:
            return None
        sites, _ = arrange(self.shape.rank_desc, self.shape.block_counts)
        offsets = [site.offset for layer in sites.values() for site in layer.values()]
        rows = [
            (offset, a.address, a.item_bytes, list(zip(a.shape, a.strides, strict=True)))
            for offset, a in zip(offsets, self._arrays, strict=True)
        ]
        ring = _native.Ring(self.fd, self.ring_bytes, _native.RingUse.OWN)
        return _native.DeviceCopier(device.native, control_table, self.progress, ring, rows)

    def _stop(self) -> None:
        direct_stopped = self.direct is None or self.direct.close()
        if self.copier is None or (self.copier.close(_CLOSE_SECONDS) and direct_stopped):
            self.copier = None  # which unpins and unmaps the ring
        else:
            _in_use_by_hung_copies.append(self)
        self.timeline.close(0)


_in_use_by_hung_copies: list[AttachedCache] = []


def allocate(
    rank_desc: RankDescriptor, blocks: Any, control_table: _native.ControlTable
) -> AttachedCache:
    """A cache in shared memory, which the daemon reads and writes in place."""
    layout = rank_desc.layout
    each = (
        by_group(blocks, layout) if isinstance(blocks, Mapping) else [blocks] * len(layout.groups)
    )
    counts = [checks.integer("blocks", n, 1, limits.CACHE_BLOCKS_MAX) for n in each]
    shape = CacheShape(rank_desc, counts)
    fd, mapping = new_shared("pool", arrange(rank_desc, counts)[1])
    return AttachedCache(Cache(shape, {}, memoryview(mapping)), shape, fd, control_table)


def shape_of_block(rank_desc: RankDescriptor, plane: Plane) -> tuple[int, ...]:
    return block_shape(plane, rank_desc.rank, group_of(rank_desc.layout, plane).rows)
