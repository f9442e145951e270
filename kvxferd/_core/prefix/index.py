"""What the prefix pool holds, and what it evicts. It knows places in the pool, never its bytes.

The least recently used entry goes first, but never one that is in use or that a longer prefix
continues: a tail without its beginning could not be a hit.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from kvxferd._core import limits
from kvxferd._core.layout.layout import Layout
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.prefix.entry_plan import all_head_bits, entry_bytes, head_bits
from kvxferd._core.prefix.extents import Extents, Run

_HINTS_MAX = 4096


class Scope:
    """The entries of one model and layout. `tp_size` arranges their heads; see entry_plan.py."""

    def __init__(self, desc: RankDescriptor) -> None:
        self.name = desc.model, desc.layout
        self.tp_size = desc.rank.tp_size
        self.entry_bytes = entry_bytes(desc.layout)
        self.whole = all_head_bits(desc.layout)
        self.entries: dict[bytes, Entry] = {}


@dataclass(eq=False, slots=True)
class Entry:
    scope: Scope
    key: bytes
    depth: int  # its block's number in a request
    runs: list[Run]
    stored: int = 0  # bits, as in head_bits
    writing: int = 0
    users: int = 0
    parent: "Entry | None" = None
    children: int = 0
    listed: bool = True  # False once it can no longer be found
    coming: bool = False  # the cluster store is filling it

    @property
    def whole(self) -> bool:
        return self.stored == self.scope.whole


@dataclass(eq=False)
class Reservation:
    """The entries that one save or load uses. None of them is evicted until it is released."""

    scope: Scope
    entries: list[Entry] = field(default_factory=list)  # for the leading keys
    heads: int = 0  # bits, as in head_bits
    written: list[int] = field(default_factory=list)  # which of them a save has to fill


class PrefixIndex:
    def __init__(self, size: int) -> None:
        self.size = size
        self.evictions = 0
        self._extents = Extents(size)
        self._scopes: dict[tuple[str, Layout], Scope] = {}
        self._by_age: OrderedDict[Entry, None] = OrderedDict()
        # A save that starts in mid-request does not name the block before. These suggest it.
        self._hints: OrderedDict[Hashable, Entry] = OrderedDict()

    @property
    def used_bytes(self) -> int:
        return self.size - self._extents.free_bytes

    def __len__(self) -> int:
        return len(self._by_age)

    def lookup(self, model: str, layout: Layout, keys: Sequence[bytes]) -> int:
        found = self._leading(self._scopes.get((model, layout)), keys)
        self._touch(found)
        if 0 < len(found) < len(keys):
            self._hint((found[-1].scope, keys[len(found)]), found[-1])
        return len(found)

    def begin_load(self, desc: RankDescriptor, keys: Sequence[bytes]) -> Reservation | int:
        """The reservation, or the position of the first key that the pool lacks."""
        found = self._leading(self._scopes.get((desc.model, desc.layout)), keys)
        if len(found) < len(keys):
            return len(found)
        self._touch(found)
        return self.hold(found)

    def hold(self, entries: list[Entry]) -> Reservation:
        for entry in entries:
            entry.users += 1
        return Reservation(entries[0].scope, entries)

    def survey(self, model: str, layout: Layout, keys: Sequence[bytes]) -> list[bool]:
        """For each leading key that `begin_fetch` could take: whether it is here, or coming."""
        scope, here = self._scopes.get((model, layout)), []
        for key in keys[: min(self.size // entry_bytes(layout), limits.POOL_ENTRIES_MAX)]:
            entry = scope.entries.get(key) if scope else None
            if entry is not None and entry.writing and not entry.coming:
                break
            here.append(entry is not None and (entry.coming or entry.whole))
        return here

    def begin_fetch(
        self, desc: RankDescriptor, keys: Sequence[bytes], first_block: int
    ) -> tuple[Reservation, Reservation] | None:
        """A load's reservation, and one on those of its entries that the caller is to fill. None
        if a save is writing one, or there is no room."""
        if len(self.survey(desc.model, desc.layout, keys)) < len(keys):
            return None
        scope = self._scopes.get((desc.model, desc.layout)) or Scope(desc)
        known = [entry for key in keys if (entry := scope.entries.get(key))]
        self._make_room(len(keys) - len(known), scope.entry_bytes, spared={*known})
        held, filling = Reservation(scope), Reservation(scope, heads=scope.whole)
        for position, key in enumerate(keys):
            entry = scope.entries.get(key) or self._add(scope, key, first_block + position)
            if entry is None:
                self.release(held, False)
                return None
            entry.users += 1
            held.entries.append(entry)
        for entry in held.entries:
            if not (entry.coming or entry.whole):
                entry.stored, entry.writing, entry.coming = 0, scope.whole, True
                entry.users += 1
                filling.written.append(len(filling.entries))
                filling.entries.append(entry)
        self._touch(held.entries)
        return held, filling

    def begin_save(
        self, desc: RankDescriptor, keys: Sequence[bytes], first_block: int, slot: int | None
    ) -> Reservation:
        """Covers as many leading keys as there is room for."""
        scope = self._scopes.get((desc.model, desc.layout)) or Scope(desc)
        label = desc.engine, slot
        hinted = map(self._hints.get, [(scope, keys[0]), (label, first_block)])
        before = next((entry for entry in hinted if entry is not None and entry.listed), None)
        known = [entry for key in keys if (entry := scope.entries.get(key))]
        self._make_room(len(keys) - len(known), scope.entry_bytes, spared={*known, before})
        held = Reservation(scope, heads=head_bits(desc))
        for position, key in enumerate(keys):
            entry = scope.entries.get(key) or self._add(scope, key, first_block + position)
            if entry is None:
                break
            entry.users += 1
            held.entries.append(entry)
            # Only a whole entry is ever read, so parts of any other may be written again.
            if held.heads & ~entry.stored and not held.heads & entry.writing:
                entry.stored &= ~held.heads
                entry.writing |= held.heads
                held.written.append(position)
        if held.entries:
            if before is not None and held.entries[0].parent is None:
                _link(held.entries[0], before)
            self._touch(held.entries)
            self._hint((label, first_block + len(held.entries)), held.entries[-1])
        return held

    def release(self, held: Reservation, succeeded: bool) -> None:
        for position in held.written:
            entry = held.entries[position]
            entry.writing &= ~held.heads
            entry.coming = False
            if succeeded:
                entry.stored |= held.heads
        for entry in held.entries:
            entry.users -= 1
            if entry.users:
                continue
            if not entry.listed:
                self._extents.give_back(entry.runs)
            elif not entry.stored:
                self._drop(entry)

    def flush(self, model: str) -> tuple[int, int]:
        """Forgets the model's entries, also those being saved. Returns their number and bytes."""
        doomed = [entry for entry in self._by_age if entry.scope.name[0] == model]
        for entry in doomed:
            self._drop(entry)
        return len(doomed), sum(entry.scope.entry_bytes for entry in doomed)

    def models(self) -> list[str]:
        return sorted({model for model, _ in self._scopes})

    def _leading(self, scope: Scope | None, keys: Sequence[bytes]) -> list[Entry]:
        found: list[Entry] = []
        if scope is not None:
            for key in keys:
                entry = scope.entries.get(key)
                if entry is None or not entry.whole:
                    break
                found.append(entry)
        return found

    def _touch(self, chain: list[Entry]) -> None:
        """Makes a prefix the most recently used, and each block younger than those after it."""
        for child, parent in zip(chain[1:], chain, strict=False):
            if child.parent is not parent:
                _link(child, parent)
        for entry in reversed(chain):
            self._by_age.move_to_end(entry)
        ancestor = chain[0].parent if chain else None
        while ancestor is not None and ancestor.listed:
            self._by_age.move_to_end(ancestor)
            ancestor = ancestor.parent

    def _hint(self, sign: Hashable, entry: Entry) -> None:
        self._hints[sign] = entry
        self._hints.move_to_end(sign)
        if len(self._hints) > _HINTS_MAX:
            self._hints.popitem(last=False)

    def _make_room(self, count: int, size: int, spared: set[Entry | None]) -> None:
        if size > self.size:
            return  # no eviction would help
        missing_bytes = count * size - self._extents.free_bytes
        missing_entries = len(self) + count - limits.POOL_ENTRIES_MAX
        victims = []
        for entry in self._by_age:
            if missing_bytes <= 0 and missing_entries <= 0:
                break
            if not (entry.users or entry.children or entry in spared):
                _unlink(entry)
                victims.append(entry)
                missing_bytes -= entry.scope.entry_bytes
                missing_entries -= 1
        for entry in victims:
            self._drop(entry)
        self.evictions += len(victims)

    def _add(self, scope: Scope, key: bytes, depth: int) -> Entry | None:
        if self._extents.free_bytes < scope.entry_bytes or len(self) >= limits.POOL_ENTRIES_MAX:
            return None
        entry = scope.entries[key] = Entry(scope, key, depth, self._extents.take(scope.entry_bytes))
        self._scopes[scope.name] = scope
        self._by_age[entry] = None
        return entry

    def _drop(self, entry: Entry) -> None:
        _unlink(entry)
        entry.listed = False
        del self._by_age[entry], entry.scope.entries[entry.key]
        if not entry.scope.entries:
            del self._scopes[entry.scope.name]
        if not entry.users:
            self._extents.give_back(entry.runs)


def _link(child: Entry, parent: Entry) -> None:
    """Depths keep wrong keys from forming a cycle."""
    if parent.listed and parent.scope is child.scope and parent.depth < child.depth:
        _unlink(child)
        child.parent = parent
        parent.children += 1


def _unlink(child: Entry) -> None:
    if child.parent is not None:
        child.parent.children -= 1
        child.parent = None
