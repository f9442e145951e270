"""Prefill attention over packed sequences, at head sizes that the usual paged kernels refuse."""

import math
from numbers import Real

import torch
from torch.nn import functional

from kvxferd._core import checks
from kvxferd.ops import _arguments, _npu
from kvxferd.ops._gather import CACHE_AXES, gather_kv

_PACKED_AXES = ("tokens", "heads", "head size")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MASK_ELEMENTS_MAX = 1 << 25


def prefill_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_lengths: _arguments.Lengths,
    *,
    kv_lengths: _arguments.Lengths | None = None,
    block_table: torch.Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
) -> torch.Tensor:
    """Each sequence's attention, shaped [sum of query_lengths, heads, V's head size].

    The tensors are [tokens, heads, head size], sequence after sequence; further tokens are padding.
    `kv_lengths` counts cached and new tokens, and the queries are the last of them. With
    `block_table`, `key` and `value` are paged caches, as for `gather_kv`, that already hold the new
    tokens. `scale` defaults to 1 / sqrt(head size). No gradient is recorded.
    """
    _check_tensors(query, key, value, _PACKED_AXES if block_table is None else CACHE_AXES)
    _arguments.flag("causal", causal)
    scale = _checked_scale(scale, query.shape[-1])
    if block_table is not None and kv_lengths is None:
        raise ValueError("block_table needs kv_lengths: each sequence's cached and new tokens")
    queries, keys = _checked_lengths(query_lengths, kv_lengths)
    on_npu = query.device.type == "npu"
    if on_npu:
        _npu.check_attention(query, keys)
    with torch.no_grad():
        query = _without_padding("query", query, queries)
        if block_table is not None:
            key, value = gather_kv(key, value, block_table, keys)
        key, value = _without_padding("key", key, keys), _without_padding("value", value, keys)
        value_size = value.shape[-1]
        if not len(query):
            return query.new_empty(0, query.shape[1], value_size)
        if value_size < key.shape[-1]:  # the fused kernels want K and V of one shape
            value = functional.pad(value, (0, key.shape[-1] - value_size))
        attend = _npu.attend if on_npu else _attend
        output = attend(query, key, value, queries, keys, causal, scale)
        return output[..., :value_size].contiguous()


def _check_tensors(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, kv_axes: tuple[str, ...]
) -> None:
    _arguments.tensor("query", query, _PACKED_AXES)
    _arguments.tensor("key", key, kv_axes)
    _arguments.tensor("value", value, kv_axes)
    _arguments.same_device(query=query, key=key, value=value)
    if query.dtype not in _DTYPES or not query.dtype == key.dtype == value.dtype:
        raise ValueError(
            f"query, key and value must share a floating dtype of 16 bits or more, not be "
            f"{query.dtype}, {key.dtype} and {value.dtype}"
        )
    heads, size = query.shape[1:]
    kv_heads, key_size = key.shape[-2:]
    value_heads, value_size = value.shape[-2:]
    if value_heads != kv_heads:
        raise ValueError(f"value has {value_heads} heads, but key has {kv_heads}")
    if not heads or not kv_heads or heads % kv_heads:
        raise ValueError(f"query's {heads} heads must be a multiple of key's {kv_heads}, from 1")
    if key_size != size:
        raise ValueError(f"key has head size {key_size}, but query has {size}")
    if not 1 <= value_size <= size:
        raise ValueError(f"value's head size must be from 1 to key's {size}, not {value_size}")


def _checked_scale(scale: object, head_size: int) -> float:
    if scale is None:
        return 1 / math.sqrt(head_size)
    if not isinstance(scale, Real) or isinstance(scale, bool) or not 0 < float(scale) < math.inf:
        raise ValueError(f"scale must be a finite number above 0, not {checks.brief(scale)}")
    return float(scale)


def _checked_lengths(query_lengths: object, kv_lengths: object) -> tuple[list[int], list[int]]:
    queries = _arguments.lengths("query_lengths", query_lengths)
    keys = queries if kv_lengths is None else _arguments.lengths("kv_lengths", kv_lengths)
    if len(keys) != len(queries):
        raise ValueError(f"kv_lengths has {len(keys)} sequences, but query_lengths {len(queries)}")
    for i, (new, total) in enumerate(zip(queries, keys, strict=True)):
        if total < new:
            raise ValueError(f"kv_lengths[{i}] is {total}, but must include the {new} new tokens")
    return queries, keys


def _without_padding(name: str, packed: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    tokens = sum(lengths)
    if len(packed) < tokens:
        raise ValueError(f"{name} has {len(packed)} tokens, but its lengths add up to {tokens}")
    return packed[:tokens]


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_lengths: list[int],
    kv_lengths: list[int],
    causal: bool,
    scale: float,
) -> torch.Tensor:
    """One sequence at a time, so that none is padded to the longest."""
    kv_heads = key.shape[1]
    group = query.shape[1] // kv_heads
    output = query.new_empty(query.shape)

    def by_head(packed: torch.Tensor, lengths: list[int]) -> tuple[torch.Tensor, ...]:
        # [KV heads, group, tokens, size], in which a group shares its K and V through a stride of
        # 0. With `enable_gqa`, CUDA would pass over its one fused kernel for large heads.
        grouped = torch.unflatten(packed, 1, (kv_heads, -1)).permute(1, 2, 0, 3)
        return grouped.expand(-1, group, -1, -1).split_with_sizes(lengths, dim=2)

    for out, q, k, v in zip(
        by_head(output, query_lengths),
        by_head(query, query_lengths),
        by_head(key, kv_lengths),
        by_head(value, kv_lengths),
        strict=True,
    ):
        if not q.shape[2]:
            continue
        if causal and q.shape[2] < k.shape[2]:
            _attend_after_history(out, q, k, v, scale)
        else:
            out[:] = functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)
    return output


def _attend_after_history(
    out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
) -> None:
    """`is_causal` would align the queries with the first keys, so this takes a mask.

    The queries go in bands, since a mask for all of them could take gigabytes.
    """
    new, total = q.shape[2], k.shape[2]
    cached = total - new
    band = max(1, _MASK_ELEMENTS_MAX // total)
    for start in range(0, new, band):
        end = min(start + band, new)
        seen = cached + end
        bias = q.new_zeros(end - start, seen)  # torch would turn a boolean mask into this
        bias[:, cached + start :].fill_(-math.inf).triu_(1)
        out[:, :, start:end] = functional.scaled_dot_product_attention(
            q[:, :, start:end], k[:, :, :seen], v[:, :, :seen], attn_mask=bias, scale=scale
        )
