"""Describes SGLang's KV pools as the layers of a layout.

A pool is known by its exact class, since a subclass may pack its pages in another way.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from kvxferd import Plane

_Planes = dict[Plane, torch.Tensor]


class Key(NamedTuple):
    """Layers are numbered in this order, so each pipeline stage holds one range of them."""

    draft: bool
    layer_id: int
    state: bool


def describe(
    pool: Any, config: Any, tp_size: int, window: int | None, draft: bool = False
) -> dict[Key, _Planes]:
    """`config` is the pool's model's, and `window` the tokens that its sliding windows keep."""
    found = {}
    for layer_id, (inner, index, slides) in _attention_layers(pool).items():
        heads = config.get_swa_num_kv_heads(1) if slides else config.get_num_kv_heads(1)
        planes = dict(_planes(inner, index, heads, tp_size, window if slides else None))
        found[Key(draft, layer_id, False)] = planes
    if type(pool).__name__ == "HybridLinearKVPool" and not draft:
        found |= _states(pool.mamba_pool, tp_size)
    return found


def check_whole(layers: Mapping[Key, _Planes], kv_args: Any) -> None:
    """SGLang lists every buffer that a back end has to move. We must have found just those."""
    ours = {tensor.data_ptr() for planes in layers.values() for tensor in planes.values()}
    listed = [("KV", kv_args.kv_data_ptrs, kv_args.kv_data_lens)]
    kinds = (kind.value for kind in kv_args.state_types)
    listed += zip(kinds, kv_args.state_data_ptrs, kv_args.state_data_lens, strict=True)
    theirs = {
        address: kind
        for kind, addresses, sizes in listed
        for address, size in zip(addresses, sizes, strict=True)
        if size
    }
    if ours != theirs.keys():
        unknown = sorted({theirs[address] for address in theirs.keys() - ours}) or ["draft"]
        raise _refusal(f"this model's {' and '.join(unknown)} buffers")


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"kvxferd cannot move {what}. If --kv-cache-dtype, a cache layout or a speculative "
        f"algorithm brought that, start without it. Otherwise choose another back end"
    )


def _attention_layers(pool: Any) -> dict[int, tuple[Any, int, bool]]:
    """By the model's layer id: the plain pool that has it, its place there, and if it slides."""
    match type(pool).__name__:
        case "SWAKVPool":
            return {
                layer_id: (pool.swa_kv_pool if slides else pool.full_kv_pool, index, slides)
                for layer_id, (index, slides) in pool.layers_mapping.items()
            }
        case "HybridLinearKVPool":
            places = pool.full_attention_layer_id_mapping.items()
            return {layer_id: (pool.full_kv_pool, index, False) for layer_id, index in places}
    return {pool.start_layer + index: (pool, index, False) for index in range(pool.layer_num)}


def _planes(
    pool: Any, index: int, model_heads: int, tp_size: int, window: int | None
) -> Iterator[tuple[Plane, torch.Tensor]]:
    kind, pages = type(pool).__name__, pool.size // pool.page_size + 1
    if kind == "MHATokenToKVPool":
        if pool.kv_cache_layout != "nhd" or pool.k_scale_buffer is not None:
            raise _refusal(f"a {pool.kv_cache_layout} cache of {pool.dtype}")
        tensors = {"k": pool.k_buffer[index], "v": pool.v_buffer[index]}
        # Ranks that outnumber the heads hold copies, but on a CPU SGLang pads with empty heads.
        copied = pool.head_num == 1 and model_heads < tp_size and not tensors["k"].is_cpu
        heads = model_heads if copied else pool.head_num * tp_size
    elif kind in ("MLATokenToKVPool", "DSATokenToKVPool"):
        tensors, heads = {"latent": pool.kv_buffer[index]}, 1
    else:
        raise _refusal(f"a {kind}")
    for name, rows in tensors.items():
        if len(rows):
            view = rows[: pages * pool.page_size].unflatten(0, (pages, pool.page_size))
            sizes = {"kv_heads": heads, "head_dim": view.shape[3], "window": window}
            yield Plane.per_token(name, dtype=view.dtype, **sizes), view
    if kind == "DSATokenToKVPool":
        if pool.index_kpool != 1 or pool.index_k_fp4:
            raise _refusal("a pooled or FP4 indexer")
        if len(view := pool.index_key_cache.buffer[index][:pages]):
            packing: dict[str, Any] = {"format": "keys then scales", "shards": 1, "window": window}
            yield Plane.opaque("indexer", shape=view.shape[1:], dtype=view.dtype, **packing), view


def _states(pool: Any, tp_size: int) -> dict[Key, _Planes]:
    found: dict[Key, _Planes] = defaultdict(dict)
    for field, tensor, axis, layer_id in pool._iter_transfer_state_entries():  # noqa: SLF001
        planes, shape, parts = found[Key(False, layer_id, True)], list(tensor.shape[1:]), None
        if axis is not None:
            own = shape[axis]
            shape[axis] *= tp_size
            if field != "temporal":  # which is split by heads
                # Unless SGLang tells its sections, only the same TP size fits.
                sections = pool.conv_shard_groups if field == "conv" else None
                known = sections and sum(sections) == shape[axis]
                parts = list(sections) if sections and known else [(tp_size, own)]
        name = f"{field} {len(planes)}"
        planes[Plane.state(name, shape=shape, dtype=tensor.dtype, axis=axis, parts=parts)] = tensor
    return found
