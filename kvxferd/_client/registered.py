"""Takes the engine's own tensors as a rank's cache, which the daemon reaches through a ring."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvxferd import _native
from kvxferd._client.block_tables import CacheShape
from kvxferd._client.cache import AttachedCache, Cache, Tensors, shape_of_block
from kvxferd._core import checks, limits
from kvxferd._core.layout.layout import planes_of
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import axis_names
from kvxferd._core.planes import Plane
from kvxferd._devices import Array, describe, open_device
from kvxferd._memory import new_shared


def register(
    rank_desc: RankDescriptor,
    given: Any,
    control_table: _native.ControlTable,
    ring_bytes: int,
    numa_node: int | None,
) -> AttachedCache:
    tensors = _by_layer(rank_desc, given)
    arrays, counts = _describe(rank_desc, tensors)
    # A stage that has no plane of a group takes any table for it.
    block_counts = [counts.get(group, limits.CACHE_BLOCKS_MAX) for group in rank_desc.layout.groups]
    shape = CacheShape(rank_desc, block_counts)
    device = open_device(next(t for layer in tensors.values() for t in layer.values()))
    file_bytes = _native.ring_file_bytes(ring_bytes, _native.RingUse.OWN)
    fd, _ = new_shared("staging ring", file_bytes, numa_node)
    view = Cache(shape, tensors, None)
    return AttachedCache(view, shape, fd, control_table, device, arrays, ring_bytes)


def _describe(rank_desc: RankDescriptor, tensors: Tensors) -> tuple[list[Array], dict[str, int]]:
    """Each tensor's memory, and the number of blocks in each group that the rank has a plane of."""
    arrays: list[Array] = []
    counts: dict[str, int] = {}
    # Groups may be views of the same memory: the engine gives a block to one at a time.
    owners: dict[tuple[str, int], str] = {}
    for layer, planes in tensors.items():
        for plane in planes_of(rank_desc.layout, layer):
            name = f"layer {layer}, plane {plane.name}"
            try:
                arrays.append(array := describe(planes[plane.name]))
                blocks = counts.setdefault(plane.group, array.shape[0] if array.shape else 1)
                _check(array, plane, (blocks, *shape_of_block(rank_desc, plane)), arrays[0])
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            if (owner := owners.setdefault((plane.group, array.address), name)) != name:
                raise ValueError(f"{name}: the tensor has the memory of {owner}")
    return arrays, counts


def _by_layer(rank_desc: RankDescriptor, tensors: Any) -> Tensors:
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
        axes = f", as [{names}]" if (names := axis_names(plane)) else ""
        raise ValueError(
            f"the tensor is {array.dtype} {list(array.shape)}, and the layout needs "
            f"{plane.dtype} {list(shape)}{axes}"
        )
    checks.integer("the number of blocks", shape[0], 1, limits.CACHE_BLOCKS_MAX)
    if array.place != first.place:
        raise ValueError(f"the tensor is on {array.place}, and the first one on {first.place}")
    if not array.writable:
        raise ValueError("the tensor is read-only")
    reach = array.item_bytes
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ValueError(f"its elements overlap: its strides are {list(array.strides)} bytes")
        reach += stride * (size - 1)
