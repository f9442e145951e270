"""A save: finds room for its blocks, and plans the copy of those that the pool lacks."""

import bisect
import functools
from collections.abc import Sequence

from msgspec import field

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import Segment
from kvxferd._core.planner import plan_blocks
from kvxferd._core.prefix.entry_plan import entry_bytes, rank_bits, rank_plan
from kvxferd._core.prefix.hits import key_tokens, pool_groups
from kvxferd._core.protocol import client
from kvxferd._core.protocol.framing import ProtocolError
from kvxferd._core.transfer.lifecycle import Record
from kvxferd._daemon.prefix.host import HostPool, Scope
from kvxferd._daemon.prefix.placements import LocalGroup
from kvxferd._daemon.prefix.turns import KEY_BYTES, Work, key_at, keys_in
from kvxferd._daemon.ranks.attached_rank import Transfer


class SavedGroup(Record):
    local: LocalGroup
    scope: Scope
    reservation: _native.Reservation
    keys: bytes  # of its blocks
    blocks: list[int]
    spans: list[range]  # where those lie in the caller's table
    after_lookup: bool = False  # it continues a prefix that an earlier request saved
    claimed: list[range] = field(default_factory=list)  # those of its blocks that it is to copy

    def blocks_before(self, position: int) -> int:
        return sum(len(range(span.start, min(span.stop, position))) for span in self.spans)


class Save(Transfer):
    direction = "save"

    stream: _native.Outbound | None = None
    groups: list[SavedGroup] = field(default_factory=list)  # once it has reserved their entries
    outcome: Failure | None = None  # how it ends when all its bytes have moved


def spans_of(desc: RankDescriptor, call: client.Save) -> list[list[range]]:
    """For each group, where the call's blocks lie in its table. Raises ProtocolError."""
    groups, tables = pool_groups(desc.layout), [call.blocks, *call.more_blocks]
    given = call.spans or [[(0, len(table))] if table else [] for table in tables]
    spans = [[range(*span) for span in each] for each in given]
    fits = len(groups) == len(tables) == len(spans)
    for group, table, own in zip(groups, tables, spans, strict=False):
        length = len(call.keys) // KEY_BYTES * group.per_key
        edges = [edge for span in own for edge in (span.start, span.stop)]
        fits &= [*edges, length] == sorted([*edges, length]) and sum(map(len, own)) == len(table)
        fits &= not group.chained or len(table) in (0, length)
    if not fits or not any(tables):
        raise ProtocolError("the keys of a call do not match its blocks")
    return spans


def groups_of_save(
    host: HostPool,
    desc: RankDescriptor,
    held: Sequence[LocalGroup],
    left_out: frozenset[Segment],
    call: client.Save,
    spans: list[list[range]],
) -> list[SavedGroup]:
    """Those of which the call has blocks, and the rank some heads."""
    tables, groups = [call.blocks, *call.more_blocks], []
    for local in held:
        number = local.number
        if tables[number] and (bits := rank_bits(desc, number, left_out)):
            scope, depth = host.scope(local), call.first_block * local.group.per_key
            reservation = _native.Reservation(scope.native, local.heads_of(bits), depth)
            every = local.block_keys(call.keys)
            keys = b"".join(keys_in(every, span) for span in spans[number])
            groups.append(
                SavedGroup(local, scope, reservation, keys, tables[number], spans[number])
            )
    return groups


def reserve(
    host: HostPool, groups: list[SavedGroup], engine: object, call: client.Save
) -> Work[None]:
    """Covers as many leading keys as there is room for."""
    count = len(call.keys) // KEY_BYTES
    fitting = _keys_that_fit(groups, count, host.index.size)
    slot_parents = [_follow(host, group, engine, call) for group in groups]
    for group, parent in zip(groups, slot_parents, strict=True):
        local, reservation = group.local, group.reservation
        wanted = range(group.blocks_before(fitting * local.group.per_key))
        group.claimed = yield from host.write(reservation, keys_in(group.keys, wanted))
        # The next chunk keeps the prefix's beginning in the pool, even if this one found no room.
        last = key_at(group.keys, reservation.keys - 1) if reservation.keys else parent
        if local.group.chained and last is not None:
            host.hint((local.label, engine, call.slot, call.first_block + count), last)


def lack_of_room(groups: list[SavedGroup], size: int) -> str | None:
    for group in groups:
        if (kept := group.reservation.keys) < len(group.blocks):
            local = group.local
            which = f" of group {local.group.group.name!r}" * (len(local.layout.groups) > 1)
            return (
                f"only the first {kept} of {len(group.blocks)} blocks{which} were saved: a block "
                f"takes {entry_bytes(local.layout, local.number)} of the pool's {size} bytes"
            )
    return None


def plan_copy(
    host: HostPool, desc: RankDescriptor, left_out: frozenset[Segment], groups: list[SavedGroup]
) -> tuple[list[list[int]], _native.Plan, _native.PoolEntries]:
    """The stream's tables, its plan and its entries.

    A group's blocks count as the last of those that have room. That makes one span of them, and at
    worst has a block wait for a later chunk than it needs.
    """
    count = len(desc.layout.groups)
    tables: list[list[int]] = [[] for _ in range(count)]
    entries = [range(0)] * count
    for group in groups:
        blocks = [block for run in group.claimed for block in group.blocks[run.start : run.stop]]
        end = group.spans[-1].stop - (len(group.blocks) - group.reservation.keys)
        if blocks:
            tables[group.local.number] = [0] * (end - len(blocks)) + blocks
            entries[group.local.number] = range(end - len(blocks), end)
    plan = plan_blocks(desc, entries, key_tokens(desc.layout), left_out)
    held = {g.local.number: (g.scope, g.reservation) for g in groups}
    return tables, _native.Plan(*plan), pool_entries(host, desc, held, left_out)


def pool_entries(
    host: HostPool,
    desc: RankDescriptor,
    groups: dict[int, tuple[Scope, _native.Reservation]],
    left_out: frozenset[Segment] = frozenset(),
) -> _native.PoolEntries:
    """Where the rank's part of each group's reserved entries lies in the pool."""
    every = [groups.get(number) for number in range(len(desc.layout.groups))]
    tp_sizes = tuple(held[0].tp_size if held else 1 for held in every)
    places = [held[1].places if held else None for held in every]
    return _native.PoolEntries(host.memory, _entry_plan(desc, tp_sizes, left_out), places)


@functools.lru_cache(maxsize=2 * limits.ENGINE_CONNECTIONS_MAX)
def _entry_plan(
    desc: RankDescriptor, tp_sizes: tuple[int, ...], left_out: frozenset[Segment]
) -> _native.EntryPlan:
    return _native.EntryPlan(*rank_plan(desc, tp_sizes, left_out))


def _follow(host: HostPool, group: SavedGroup, engine: object, call: client.Save) -> bytes | None:
    """Has it continue the block that a lookup found before it, or else its slot's last."""
    label = group.local.label
    if not group.local.group.chained:
        return None
    parent = host.hinted((label, key_at(group.keys, 0)))
    group.after_lookup = parent is not None
    if parent := parent or host.hinted((label, engine, call.slot, call.first_block)):
        host.index.follow(group.reservation, parent)
    return parent


def _keys_that_fit(groups: list[SavedGroup], count: int, room: int) -> int:
    """So that one group does not take the room that the others need for the same tokens."""

    def size(keys: int) -> int:
        return sum(
            g.blocks_before(keys * g.local.group.per_key) * g.scope.native.entry_bytes
            for g in groups
        )

    return count if size(count) <= room else bisect.bisect(range(1, count), room, key=size)
