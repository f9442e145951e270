"""Which blocks of each cache group a prefix needs, and the longest prefix that has them all."""

import bisect
import functools
import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

from kvxferd._core import limits
from kvxferd._core.layout.layout import Group, Layout, groups_of
from kvxferd._core.prefix.entry_plan import entry_bytes

# Where a block is. The first four are those of native/prefix/host_index.h.
ABSENT = 0
BUSY = 1  # it is being saved, so no tier can bring it either
HERE = 2
COMING = 3  # from a tier
ON_DISK = 4
IN_STORE = 5


class PoolGroup(NamedTuple):
    """A cache group. A state counts as having one block for each key: the state at its end."""

    number: int
    group: Group
    per_key: int  # blocks

    @property
    def chained(self) -> bool:
        """Whether a block is of use only with all those before it."""
        return self.group.window is None and not self.group.state

    def needed(self, first_key: int, end_key: int) -> range:
        """The blocks that take a request from the one number of keys to the other."""
        if self.group.state:
            return range(max(first_key, end_key - 1), end_key)
        tokens = self.per_key * self.group.block_size
        return self.group.entries(first_key * tokens, end_key * tokens)

    def needed_at_most(self, keys: int) -> int:
        """By that many keys, or fewer."""
        if self.group.chunked and self.group.window:
            return min(keys * self.per_key, -(-self.group.window // self.group.block_size) + 1)
        return len(self.needed(0, keys))


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def key_tokens(layout: Layout) -> int:
    """The tokens that one key stands for: the fewest that fill whole blocks in every group."""
    sizes = [group.block_size for group in groups_of(layout) if not group.state]
    return math.lcm(*sizes) if sizes else layout.block_size


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def pool_groups(layout: Layout) -> tuple[PoolGroup, ...]:
    return tuple(
        PoolGroup(number, group, 1 if group.state else key_tokens(layout) // group.block_size)
        for number, group in enumerate(groups_of(layout))
    )


def is_plain(layout: Layout) -> bool:
    """Whether daemons before client protocol 5 pool it too."""
    first, *others = pool_groups(layout)
    return first.chained and not others and first.group.dcp_size == 1


def keys_max(layout: Layout) -> int:
    """In one call."""
    return limits.KEYS_MAX // max(group.per_key for group in pool_groups(layout))


def keys_that_fit(layout: Layout, groups: Sequence[PoolGroup], keys: int, room: int) -> int:
    """The longest prefix of so many keys that a pool of `room` bytes could load."""

    def size(count: int) -> int:
        return sum(g.needed_at_most(count) * entry_bytes(layout, g.number) for g in groups)

    return keys if size(keys) <= room else bisect.bisect(range(1, keys), room, key=size)


def longest_hit(
    groups: Sequence[tuple[PoolGroup, bytearray]], keys: int, farthest: int
) -> Generator[int, None, int]:
    """The most keys, up to `keys`, at which every group can resume with blocks from no farther
    away. Each group comes with where its blocks are. It yields as it works; see turns.py."""
    usable = bytes(HERE <= place <= farthest for place in range(farthest + 1)).ljust(256, b"\0")
    held = [(group, places.translate(usable)) for group, places in groups]
    settled = False
    while keys and not settled:
        settled = True
        for group, flags in held:
            needed = group.needed(0, keys)
            if (lacking := flags.find(0, needed.start, needed.stop)) >= 0:
                # Only a chunk's end needs no block before it.
                end = lacking if group.group.chunked else flags.rfind(1, 0, lacking) + 1
                keys, settled = end // group.per_key, False
            yield 4 + len(needed) // 1024
    return keys
