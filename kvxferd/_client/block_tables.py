"""Checks the block tables that callers give, one for each cache group, against a rank's cache."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvxferd._core import checks, limits
from kvxferd._core.layout.layout import Group, Layout, groups_of, main_group
from kvxferd._core.layout.rank_descriptor import RankDescriptor

Blocks = Sequence[int | None] | Mapping[str, Sequence[int | None]]
Tables = list[list[int]]

_HOLE = -1


class CacheShape:
    """A rank's layers and groups, and how many blocks each group has. It holds no memory."""

    def __init__(self, rank_desc: RankDescriptor, block_counts: list[int]) -> None:
        self.rank_desc = rank_desc
        self.block_counts = block_counts
        self.layout, self.layers = rank_desc.layout, rank_desc.layers
        self.groups, self.main_group = groups_of(self.layout), main_group(self.layout)
        # One table with a block for each so many tokens, as most models have.
        self._plain = len(self.groups) == 1 and not (self.groups[0].window or self.groups[0].state)
        self.has_state = any(group.state for group in self.groups)

    def empty_tables(self) -> Tables:
        return [[] for _ in self.groups]

    def added_to_send(self, blocks: Any, known: Tables, tokens: int) -> Tables:
        """What `blocks` appends to the tables of a send. A group that it omits gets nothing."""
        tables = self._parsed(blocks, [])
        for group, table, before in zip(self.groups, tables, known, strict=True):
            if len(before) + len(table) > (1 if group.state else limits.TABLE_BLOCKS_MAX):
                raise ValueError(_too_long(group))
            if group.window is not None:
                _fill_holes(table, len(before), group, group.entries(0, tokens))
        return tables

    def for_receive(self, blocks: Any, have: int, tokens: int) -> Tables:
        tables = self._parsed(blocks, None)
        self.check_covers(tables, tokens, tokens)
        if self._plain and have == 0:
            del tables[0][-(-tokens // self.main_group.block_size) :]
            if len(set(tables[0])) == len(tables[0]):
                return tables
        for group, table in zip(self.groups, tables, strict=True):
            if group.state and len(table) > 1:
                raise ValueError(_too_long(group))
            if group.whole and have < tokens and have % group.block_size:
                raise ValueError(
                    f"have must be a multiple of {group.block_size}, not {have}: the blocks of "
                    f"group {group.name!r} move whole"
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

    def check_covers(
        self, tables: Tables, reached: int, tokens: int, id: str = "", promised: int = 0
    ) -> None:
        """Checks that the tables of a request of `tokens` have room for its first `reached`.

        The main group's table counts as at least `promised` blocks long.
        """
        if self._plain and len(tables[0]) * self.main_group.block_size >= reached:
            return
        for group, table in zip(self.groups, tables, strict=True):
            needed = group.entries(0, 0 if group.state and reached < tokens else reached).stop
            has = max(len(table), promised) if promised and group == self.main_group else len(table)
            if has < needed:
                whose = f" of {id!r}" if id else ""
                which = f" in group {group.name!r}" if len(tables) > 1 else ""
                need = (
                    "the state needs a block"
                    if group.state
                    else f"{reached} tokens need {needed} blocks"
                )
                raise ValueError(
                    f"the block table{whose} is too short{which}: {need}, and it has {has}"
                )

    def _parsed(self, blocks: Any, default: Any) -> Tables:
        if self._plain:
            named = type(blocks) is dict and len(blocks) == 1
            if type(table := blocks.get(self.main_group.name) if named else blocks) is list:
                return [checks.block_table(table, self.block_counts[0])]
        given = by_group(blocks, self.layout, default)
        return list(map(_table, given, self.groups, self.block_counts))


def by_group(blocks: Any, layout: Layout, default: Any = None) -> list[Any]:
    """The argument `blocks` for each group. One that is left out gets the default, if any."""
    groups = layout.groups
    if not isinstance(blocks, Mapping):
        if len(groups) == 1:
            return [blocks]
    elif set(blocks) <= set(groups) and (default is not None or len(blocks) == len(groups)):
        return [blocks.get(group, default) for group in groups]
    raise ValueError(
        f"blocks must be {'a list, or ' if len(groups) == 1 else ''}a dict with the groups "
        f"{list(groups)}, not {checks.brief(blocks)}"
    )


def _table(blocks: Any, group: Group, cache_blocks: int) -> list[int]:
    if not (group.window or group.state) or not isinstance(blocks, list | tuple):
        return checks.block_table(blocks, cache_blocks)
    table = checks.block_table([0 if block is None else block for block in blocks], cache_blocks)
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
