"""A rank's KV pool in the engine's own tensors, which the daemon reaches through a ring."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kvxferd import _native
from kvxferd._client.cache import Cache
from kvxferd._core import checks, limits
from kvxferd._core.layout import Plane, planes_of
from kvxferd._core.party import Party
from kvxferd._core.plan import arrange
from kvxferd._devices import Array, describe, open_device
from kvxferd._memory import new_shared

if TYPE_CHECKING:
    import torch


class Registered(Cache):
    def __init__(self, party: Party, tensors: Any, ring_bytes: int) -> None:
        self._party = party
        given = _by_layer(party, tensors)
        self._tensors = given
        self._arrays = _described(party, given)
        self._blocks = self._arrays[0].shape[0]
        self._device = open_device(given[party.first_layer][planes_of(party.layout)[0].name])
        self._ring_bytes = ring_bytes
        self._fd, _ = new_shared("staging ring", _native.ring_file_bytes(ring_bytes))

    def memory(self, layer: int, plane: str) -> memoryview:
        raise ValueError("a registered cache has no memory of ours: use cache[layer][plane]")

    def _start_mover(self, board: _native.Board, pulse: _native.Pulse) -> _native.Mover:
        party = self._party
        sites, _ = arrange(party.layout, party.rank, party.layer_count, self._blocks)
        offsets = [site.offset for layer in sites for site in layer]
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
        ring = _native.Ring(self._fd, self._ring_bytes)
        return _native.Mover(self._device.native, board, pulse, ring, rows)


def _by_layer(party: Party, tensors: Any) -> "dict[int, dict[str, torch.Tensor]]":
    names = [plane.name for plane in planes_of(party.layout)]
    if isinstance(tensors, Cache):
        tensors = list(tensors)
    if not isinstance(tensors, Sequence) or isinstance(tensors, str | bytes):
        raise ValueError(
            f"tensors must be a list with a dict of {names} for each layer, "
            f"not a {type(tensors).__name__}"
        )
    if len(tensors) != party.layer_count:
        raise ValueError(
            f"tensors has {len(tensors)} layers, and this rank holds {party.layer_count}: "
            f"{party.layers}"
        )
    for layer, planes in zip(party.layers, tensors, strict=True):
        if not isinstance(planes, Mapping) or set(planes) != set(names):
            found = (
                checks.brief(list(planes)) if isinstance(planes, Mapping) else type(planes).__name__
            )
            raise ValueError(f"layer {layer} must be a dict of the planes {names}, not {found}")
    return {layer: dict(planes) for layer, planes in zip(party.layers, tensors, strict=True)}


def _described(party: Party, tensors: Mapping[int, Mapping[str, Any]]) -> list[Array]:
    """Layer after layer, plane after plane."""
    arrays: list[Array] = []
    owners: dict[int, str] = {}
    for layer, planes in tensors.items():
        for plane in planes_of(party.layout):
            name = f"layer {layer}, plane {plane.name}"
            try:
                array = describe(planes[plane.name])
                _check(array, party, plane, arrays[0] if arrays else array)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            if owners.setdefault(array.address, name) != name:
                raise ValueError(f"{name}: the tensor has the memory of {owners[array.address]}")
            arrays.append(array)
    return arrays


def _check(array: Array, party: Party, plane: Plane, first: Array) -> None:
    blocks = first.shape[0] if first.shape else 1
    shape = (blocks, *plane.block_shape(party.rank, party.layout.block_size))
    if (array.shape, array.dtype) != (shape, plane.dtype):
        axes = "tokens, heads" if plane.order == "NHD" else "heads, tokens"
        raise ValueError(
            f"the tensor is {array.dtype} {list(array.shape)}, and the layout needs "
            f"{plane.dtype} {list(shape)}, as [blocks, {axes}, head_dim]"
        )
    checks.integer("the number of blocks", blocks, 1, limits.POOL_BLOCKS_MAX)
    if array.place != first.place:
        raise ValueError(f"the tensor is on {array.place}, and the first one on {first.place}")
    if not array.writable:
        raise ValueError("the tensor is read-only")
    reach = array.item_bytes
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ValueError(f"its elements overlap: its strides are {list(array.strides)} bytes")
        reach += stride * (size - 1)
