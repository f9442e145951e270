"""A rank's KV pool in the engine's own tensors, which the daemon reaches through a ring."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kvxferd import _native
from kvxferd._client.cache import Cache
from kvxferd._core import checks, limits
from kvxferd._core.layout.layout import planes_of
from kvxferd._core.layout.planes import Plane
from kvxferd._core.layout.pool_map import arrange
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._devices import Array, describe, open_device
from kvxferd._memory import new_shared

if TYPE_CHECKING:
    import torch


class Registered(Cache):
    def __init__(
        self, rank_desc: RankDescriptor, tensors: Any, ring_bytes: int, numa_node: int | None
    ) -> None:
        self._rank_desc = rank_desc
        self._tensors = _by_layer(rank_desc, tensors)
        self._arrays: list[Array] = []  # layer after layer, plane after plane
        counts = self._describe()
        # A stage that has no plane of a group takes any table for it.
        self._block_counts = [
            counts.get(group, limits.POOL_BLOCKS_MAX) for group in rank_desc.layout.groups
        ]
        self._device = open_device(next(t for layer in self for t in layer.values()))
        self._ring_bytes = ring_bytes
        self._fd, _ = new_shared(
            "staging ring", _native.ring_file_bytes(ring_bytes, _native.RingUse.OWN), numa_node
        )

    def memory(self, layer: int, plane: str) -> memoryview:
        raise ValueError("a registered cache has no memory of ours: use cache[layer][plane]")

    def _start_device_copier(
        self, control_table: _native.ControlTable, device_progress: _native.DeviceProgress
    ) -> _native.DeviceCopier:
        sites, _ = arrange(self._rank_desc, self._block_counts)
        offsets = [site.offset for layer in sites.values() for site in layer.values()]
        rows = [
            (
                offset,
                array.address,
                array.item_bytes,
                list(zip(array.shape, array.strides, strict=True)),
            )
            for offset, array in zip(offsets, self._arrays, strict=True)
        ]
        assert self._ring_bytes is not None
        ring = _native.Ring(self._fd, self._ring_bytes, _native.RingUse.OWN)
        return _native.DeviceCopier(self._device.native, control_table, device_progress, ring, rows)

    def _describe(self) -> dict[str, int]:
        """Returns the number of blocks in each group that the rank has a plane of."""
        counts: dict[str, int] = {}
        # Groups may be views of the same memory: the engine gives a block to one at a time.
        owners: dict[tuple[str, int], str] = {}
        for layer, planes in self._tensors.items():
            for plane in planes_of(self.layout, layer):
                name = f"layer {layer}, plane {plane.name}"
                try:
                    self._arrays.append(array := describe(planes[plane.name]))
                    blocks = counts.setdefault(plane.group, array.shape[0] if array.shape else 1)
                    _check(array, plane, (blocks, *self._block_shape(plane)), self._arrays[0])
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
                if (owner := owners.setdefault((plane.group, array.address), name)) != name:
                    raise ValueError(f"{name}: the tensor has the memory of {owner}")
        return counts


def _by_layer(rank_desc: RankDescriptor, tensors: Any) -> "dict[int, dict[str, torch.Tensor]]":
    if isinstance(tensors, Cache):
        tensors = list(tensors)
    if not isinstance(tensors, Sequence) or isinstance(tensors, str | bytes):
        raise ValueError(
            f"tensors must be a list with a dict of planes for each layer, "
            f"not a {type(tensors).__name__}"
        )
    if len(tensors) != rank_desc.layer_count:
        raise ValueError(
            f"tensors has {len(tensors)} layers, and this rank holds {rank_desc.layer_count}: "
            f"{rank_desc.layers}"
        )
    for layer, planes in zip(rank_desc.layers, tensors, strict=True):
        names = [plane.name for plane in planes_of(rank_desc.layout, layer)]
        if not isinstance(planes, Mapping) or set(planes) != set(names):
            found = (
                checks.brief(list(planes)) if isinstance(planes, Mapping) else type(planes).__name__
            )
            raise ValueError(f"layer {layer} must be a dict of the planes {names}, not {found}")
    return {layer: dict(planes) for layer, planes in zip(rank_desc.layers, tensors, strict=True)}


def _check(array: Array, plane: Plane, shape: tuple[int, ...], first: Array) -> None:
    if (array.shape, array.dtype) != (shape, plane.dtype):
        grid = "tokens, heads" if plane._order == "NHD" else "heads, tokens"
        axes = f", as [blocks, {grid}, head_dim]" if plane._form == "tokens" else ""
        raise ValueError(
            f"the tensor is {array.dtype} {list(array.shape)}, and the layout needs "
            f"{plane.dtype} {list(shape)}{axes}"
        )
    checks.integer("the number of blocks", shape[0], 1, limits.POOL_BLOCKS_MAX)
    if array.place != first.place:
        raise ValueError(f"the tensor is on {array.place}, and the first one on {first.place}")
    if not array.writable:
        raise ValueError("the tensor is read-only")
    reach = array.item_bytes
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ValueError(f"its elements overlap: its strides are {list(array.strides)} bytes")
        reach += stride * (size - 1)
