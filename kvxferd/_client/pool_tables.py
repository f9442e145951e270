"""Checks the block tables of a save or a load, which have entries for each key."""

import itertools
from typing import Any

from kvxferd._client.block_tables import CacheShape, Tables, by_group
from kvxferd._core import checks, limits
from kvxferd._core.prefix.hits import PoolGroup, key_tokens, keys_max, pool_groups

Spans = list[tuple[int, int]]


def checked_first_block(shape: CacheShape, keys: int, first_block: Any) -> int:
    if keys > (most := keys_max(shape.layout)):
        raise ValueError(f"a call takes at most {most} keys with this layout, not {keys}")
    most = limits.INT32_MAX // key_tokens(shape.layout) - keys
    return checks.integer("first_block", first_block, 0, most)


def tables_to_save(shape: CacheShape, keys: int, blocks: Any) -> tuple[Tables, list[Spans]]:
    """For each group, the blocks that are given, and where they lie in its table."""
    tables, spans = [], []
    for group, given in zip(
        pool_groups(shape.layout), by_group(blocks, shape.layout, ()), strict=True
    ):
        left_out = len(shape.groups) > 1 and isinstance(given, list | tuple) and not given
        table = [] if left_out else _table(shape, group, keys, given)
        tables.append(_distinct([block for block in table if block is not None]))
        spans.append(
            _spans(table) if len(tables[-1]) < len(table) else [(0, len(table))] * bool(table)
        )
    return tables, spans


def tables_to_load(shape: CacheShape, keys: int, first_key: int, blocks: Any) -> Tables:
    """For each group, the blocks that are to be filled."""
    tables = []
    for group, given in zip(pool_groups(shape.layout), by_group(blocks, shape.layout), strict=True):
        needed, first = group.needed(first_key, first_key + keys), first_key * group.per_key
        table = _table(shape, group, keys, given)[needed.start - first : needed.stop - first]
        if None in table:
            raise ValueError(
                f"entry {needed.start - first + table.index(None)} of the block table of group "
                f"{group.group.name!r} is None, and the load has to fill it"
            )
        tables.append(_distinct([block for block in table if block is not None]))
    return tables


def _table(shape: CacheShape, group: PoolGroup, keys: int, given: Any) -> list[int | None]:
    size, table = shape.block_counts[group.number], list[int | None]()
    if group.chained or not isinstance(given, list | tuple):
        table += checks.block_table(given, size)
    else:
        ids = checks.block_table([0 if block is None else block for block in given], size)
        table += (None if block is None else id for block, id in zip(given, ids, strict=True))
    if group.group.state and 0 < keys != len(table) and len(table) - table.count(None) == 1:
        return [*[None] * (keys - 1), next(block for block in table if block is not None)]
    if len(table) != keys * group.per_key:
        each = "one block" if group.per_key == 1 else f"{group.per_key} blocks"
        where = f" in group {group.group.name!r}" * (len(shape.groups) > 1)
        only = ", or only the last key's state" * group.group.state
        raise ValueError(f"give {each} for each key{where}{only}, not {len(table)} for {keys}")
    return table


def _distinct(table: list[int]) -> list[int]:
    if len(set(table)) < len(table):
        raise ValueError("a block stands twice in the block table")
    return table


def _spans(table: list[int | None]) -> Spans:
    spans, at = [], 0
    for given, alike in itertools.groupby(block is not None for block in table):
        start, at = at, at + len(list(alike))
        if given:
            spans.append((start, at))
    if len(spans) > limits.SAVE_SPANS_MAX:
        raise ValueError(f"None may divide a table into at most {limits.SAVE_SPANS_MAX} parts")
    return spans
