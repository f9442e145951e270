"""A request's block tables, one for each cache group, as callers give them and as they are sent."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvxferd._client.cache import Cache, by_group
from kvxferd._core import checks, limits
from kvxferd._core.layout.layout import Group, groups_of

Blocks = Sequence[int | None] | Mapping[str, Sequence[int | None]]
Tables = list[list[int]]

_HOLE = -1


def added_to_send(blocks: Any, cache: Cache, known: Tables, tokens: int) -> Tables:
    """What `blocks` appends to the tables of a send. A group that it leaves out gets nothing."""
    tables = _parsed(blocks, cache, [])
    for group, table, before in zip(groups_of(cache.layout), tables, known, strict=True):
        if len(before) + len(table) > (1 if group.state else limits.TABLE_BLOCKS_MAX):
            raise ValueError(_too_long(group))
        if group.window is not None:
            _fill_holes(table, len(before), group, group.entries(0, tokens))
    return tables


def check_covers(tables: Tables, cache: Cache, reached: int, tokens: int, owner: str) -> None:
    """Whether the tables of a request of `tokens` have room for its first `reached`."""
    for group, table in zip(groups_of(cache.layout), tables, strict=True):
        needed = group.entries(0, 0 if group.state and reached < tokens else reached).stop
        if len(table) < needed:
            which = f" in group {group.name!r}" if len(tables) > 1 else ""
            need = (
                "the state needs a block"
                if group.state
                else f"{reached} tokens need {needed} blocks"
            )
            raise ValueError(
                f"the block table{owner} is too short{which}: {need}, and it has {len(table)}"
            )


def for_receive(blocks: Any, cache: Cache, have: int, tokens: int) -> Tables:
    tables = _parsed(blocks, cache, None)
    check_covers(tables, cache, tokens, tokens, "")
    for group, table in zip(groups_of(cache.layout), tables, strict=True):
        if group.state and len(table) > 1:
            raise ValueError(_too_long(group))
        if group.whole and have < tokens and have % group.block_size:
            raise ValueError(
                f"have must be a multiple of {group.block_size}, not {have}: the blocks of group "
                f"{group.name!r} move whole"
            )
        entries = group.entries(have, tokens)
        del table[entries.stop :]
        # Blocks that lie before a window may have gone back to the engine, and be listed again.
        kept = table[group.entries(0, tokens).start : entries.start]
        written = set(table[entries.start :])
        if group.window is not None:
            _fill_holes(table, 0, group, entries)
        if len(written) < len(entries) or not written.isdisjoint(kept):
            raise ValueError("a block that is to be written stands twice in the block table")
    return tables


def _parsed(blocks: Any, cache: Cache, default: Any) -> Tables:
    groups, given = groups_of(cache.layout), by_group(blocks, cache.layout, default)
    return list(map(_table, given, groups, cache._block_counts))


def _table(blocks: Any, group: Group, pool_blocks: int) -> list[int]:
    if not (group.window or group.state) or not isinstance(blocks, list | tuple):
        return checks.block_table(blocks, pool_blocks)
    table = checks.block_table([0 if block is None else block for block in blocks], pool_blocks)
    marked = [_HOLE if given is None else block for given, block in zip(blocks, table, strict=True)]
    return [block for block in marked if block != _HOLE] if group.state else marked


def _fill_holes(table: list[int], first: int, group: Group, needed: range) -> None:
    """`table` starts at entry `first`. What does not move is sent as block 0."""
    for index, block in enumerate(table):
        if block == _HOLE:
            if first + index in needed:
                raise ValueError(
                    f"entry {first + index} of the block table of group {group.name!r} is None, "
                    f"and lies in the last window"
                )
            table[index] = 0


def _too_long(group: Group) -> str:
    if group.state:
        return f"a request has one block in group {group.name!r}, which is a recurrent state"
    return f"a block table holds at most {limits.TABLE_BLOCKS_MAX} blocks"
