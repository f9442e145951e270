"""From a paged cache to dense K and V, touching only the valid tokens."""

import torch
from torch.autograd import forward_ad

from kvxferd import _native
from kvxferd.ops import _arguments

CACHE_AXES = ("blocks", "block size", "KV heads", "head size")


def gather_kv(
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: _arguments.Lengths,
) -> tuple[torch.Tensor, torch.Tensor]:
    """New K and V, shaped [sum of lengths, KV heads, head size], sequence after sequence.

    The caches are [blocks, block size, KV heads, head size], with any strides. Row i of the table
    lists the blocks of sequence i; entries that no valid token needs are not read. With `lengths`
    on the host, the call does not wait for the device.
    """
    _arguments.tensor("key_cache", key_cache, CACHE_AXES)
    _arguments.tensor("value_cache", value_cache, CACHE_AXES)
    _arguments.same_device(key_cache=key_cache, value_cache=value_cache)
    if key_cache.shape[:3] != value_cache.shape[:3]:
        raise ValueError(
            f"key_cache {list(key_cache.shape)} and value_cache {list(value_cache.shape)} may "
            f"differ only in head size"
        )
    counts = _arguments.lengths("lengths", lengths)
    _check_table(block_table, key_cache, counts)
    if _is_plain_memory(key_cache) and _is_plain_memory(value_cache):
        used = _used_blocks(block_table, key_cache, counts)
        return _copy(key_cache, used, counts), _copy(value_cache, used, counts)
    blocks, offsets = _locate(block_table, key_cache, counts)
    return _select(key_cache, blocks, offsets), _select(value_cache, blocks, offsets)


def _check_table(table: torch.Tensor, cache: torch.Tensor, lengths: list[int]) -> None:
    _arguments.tensor("block_table", table, ("sequences", "blocks"))
    if table.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"block_table must hold int32 or int64, not {table.dtype}")
    if table.device.type != "cpu":
        _arguments.same_device(key_cache=cache, block_table=table)
    rows, width = table.shape
    if rows < len(lengths):
        raise ValueError(f"block_table has {rows} rows for {len(lengths)} sequences")
    longest = max(lengths, default=0)
    if longest > width * cache.shape[1]:
        raise ValueError(
            f"sequence {lengths.index(longest)} has {longest} tokens, but a row of block_table "
            f"holds {width} blocks of {cache.shape[1]}"
        )


def _is_plain_memory(cache: torch.Tensor) -> bool:
    """Whether its values are bytes on the host, and torch need not see them being copied."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    if type(cache) is not torch.Tensor or cache.device.type != "cpu" or cache.is_quantized:
        return False
    if cache.requires_grad and torch.is_grad_enabled():
        return False
    if cache.is_conj() or cache.is_neg():
        return False
    try:  # under torch.func, the cache or a tensor made from it has no storage
        addresses = [t.untyped_storage().data_ptr() for t in (cache, cache.new_empty(1))]
    except RuntimeError:
        return False
    tangent = forward_ad.unpack_dual(cache).tangent  # type: ignore[no-untyped-call]
    return all(addresses) and cache.numel() > 0 and tangent is None


def _used_blocks(table: torch.Tensor, cache: torch.Tensor, lengths: list[int]) -> list[int]:
    rows, columns = _enumerate([-(-length // cache.shape[1]) for length in lengths])
    return _checked_blocks(table, rows, columns, len(cache)).tolist()


def _copy(cache: torch.Tensor, blocks: list[int], lengths: list[int]) -> torch.Tensor:
    dense = cache.new_empty(sum(lengths), *cache.shape[2:])
    item = cache.element_size()
    axes = [(size, step * item) for size, step in zip(cache.shape, cache.stride(), strict=True)]
    _native.gather_blocks(
        cache.data_ptr(), item, axes, blocks, lengths, dense.data_ptr(), torch.get_num_threads()
    )
    return dense


def _locate(
    table: torch.Tensor, cache: torch.Tensor, lengths: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's block and its offset in that block, on the cache's device.

    All that decides a size is computed on the host: asking the device would wait for it.
    """
    pool_blocks, block_size = cache.shape[:2]
    rows, positions = _enumerate(lengths)
    columns, offsets = positions // block_size, positions % block_size
    if table.device.type != "cpu":
        rows, columns, offsets = _upload([rows, columns, offsets], cache.device)
        return table[rows, columns].long(), offsets
    blocks = _checked_blocks(table, rows, columns, pool_blocks)
    if cache.device.type != "cpu":
        blocks, offsets = _upload([blocks, offsets], cache.device)
    return blocks, offsets


def _enumerate(sizes: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """For rows of these sizes, each entry's row and its place in that row."""
    counts = torch.tensor(sizes, dtype=torch.int64, device="cpu")
    rows = torch.repeat_interleave(counts)
    return rows, torch.arange(len(rows), device="cpu") - (counts.cumsum(0) - counts)[rows]


def _checked_blocks(
    table: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, pool_blocks: int
) -> torch.Tensor:
    blocks = table[rows, columns].long()
    wrong = (blocks < 0) | (blocks >= pool_blocks)
    if wrong.any():
        at = int(wrong.nonzero()[0])
        raise ValueError(
            f"block_table[{int(rows[at])}, {int(columns[at])}] is {int(blocks[at])}, "
            f"but the cache has {pool_blocks} blocks"
        )
    return blocks


def _upload(indices: list[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, ...]:
    stacked = torch.stack(indices)
    if device.type in ("cuda", "npu"):
        stacked = stacked.pin_memory()  # a copy from pageable memory may wait for the stream
    return stacked.to(device, non_blocking=True).unbind()


def _select(cache: torch.Tensor, blocks: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    # Not every device can index fp8.
    plain = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    if plain.is_contiguous():
        dense = plain.flatten(0, 1).index_select(0, offsets.add(blocks, alpha=cache.shape[1]))
    else:  # flattening would copy the whole cache
        dense = plain[blocks, offsets].contiguous()
    return dense if plain is cache else dense.view(cache.dtype)
