"""From a paged cache to dense K and V, touching only the valid tokens."""

import torch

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


def _locate(
    table: torch.Tensor, cache: torch.Tensor, lengths: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's block and its offset in that block, on the cache's device.

    All that decides a size is computed on the host: asking the device would wait for it.
    """
    pool_blocks, block_size = cache.shape[:2]
    counts = torch.tensor(lengths, dtype=torch.int64, device="cpu")
    rows = torch.repeat_interleave(counts)
    positions = torch.arange(len(rows), device="cpu") - (counts.cumsum(0) - counts)[rows]
    columns, offsets = positions // block_size, positions % block_size
    if table.device.type != "cpu":
        rows, columns, offsets = _upload([rows, columns, offsets], cache.device)
        return table[rows, columns].long(), offsets
    blocks = table[rows, columns].long()
    wrong = (blocks < 0) | (blocks >= pool_blocks)
    if wrong.any():
        token = int(wrong.nonzero()[0])
        raise ValueError(
            f"block_table[{int(rows[token])}, {int(columns[token])}] is {int(blocks[token])}, "
            f"but the cache has {pool_blocks} blocks"
        )
    if cache.device.type != "cpu":
        blocks, offsets = _upload([blocks, offsets], cache.device)
    return blocks, offsets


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
