"""The prefix pool's own memory, and the native index of what it holds."""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.prefix.entry_plan import GRAIN_BYTES, entry_bytes
from kvxferd._daemon.prefix.placements import LocalGroup
from kvxferd._daemon.prefix.turns import Turns, Work, keys_in, positions, slices
from kvxferd._daemon.prefix.watchers import Watchers
from kvxferd._daemon.runtime.errors import memory_for
from kvxferd._memory import new_shared

_HINTS_MAX = 4096
_SCOPES_MIN = 64  # before empty ones are looked for


@dataclass(eq=False)
class Scope:
    """The entries of one cache group of one model and layout."""

    model: str
    native: _native.Scope
    tp_size: int  # that arranges their heads; see entry_plan.py

    @property
    def idle(self) -> bool:
        return not (self.native.entries or self.native.reservations)


class HostPool:
    def __init__(self, size: int, catch_up: Callable[[], None]) -> None:
        """Raises StartError if its memory cannot be had. `catch_up` ends the loads that are
        complete: an engine sees that before we do, and counts on their room."""
        self.index = _native.HostIndex(size - size % GRAIN_BYTES, limits.POOL_ENTRIES_MAX)
        self.turns = Turns()
        self.watchers = Watchers()
        self._catch_up = catch_up
        self._scopes: dict[bytes, Scope] = {}  # by label
        self._scopes_max = _SCOPES_MIN
        self._releasing = 0
        # A save that starts in mid-request does not name the block before. These suggest its key.
        self._hints: OrderedDict[Hashable, bytes] = OrderedDict()
        if size:
            with memory_for("pool.host_bytes"):
                fd, self.memory = new_shared("prefix pool", size)
            os.close(fd)

    def scope(self, local: LocalGroup) -> Scope:
        """It stays the group's for as long as it has an entry or a reservation, or is flushed."""
        if (scope := self._scopes.get(local.label)) is None:
            if len(self._scopes) >= self._scopes_max:
                self._scopes = {label: s for label, s in self._scopes.items() if not s.idle}
                self._scopes_max = 2 * len(self._scopes) + _SCOPES_MIN
            size, chained = entry_bytes(local.layout, local.number), local.group.chained
            native = self.index.new_scope(local.label, size, local.head_bytes, chained)
            scope = self._scopes[local.label] = Scope(local.model, native, local.tp_size)
        if scope.idle:
            scope.tp_size = local.tp_size
        return scope

    def models(self) -> list[str]:
        return sorted({scope.model for scope in self._scopes.values() if scope.native.entries})

    def hint(self, sign: Hashable, key: bytes) -> None:
        self._hints[sign] = key
        self._hints.move_to_end(sign)
        if len(self._hints) > _HINTS_MAX:
            self._hints.popitem(last=False)

    def hinted(self, sign: Hashable) -> bytes | None:
        return self._hints.get(sign)

    def find(self, local: LocalGroup, keys: bytes, use: bool) -> Work[bytearray]:
        """Where each block is. With `use`, those that are here become the most recently used."""
        scope, found = self.scope(local).native, bytearray()
        for part in slices(positions(keys)):
            first = max(part.start - 1, 0)  # so that the index sees which block it continues
            found[first:] = self.index.find(
                scope, keys_in(keys, range(first, part.stop)), local.heads, use
            )
            yield len(part)
        return found

    def write(self, reservation: _native.Reservation, keys: bytes) -> Work[list[range]]:
        """Adds as many leading keys as there is room for. Returns those that it is to fill, by
        their numbers in the reservation."""
        index, first, claimed, retried = self.index, reservation.keys, list[range](), False
        while rest := positions(keys)[reservation.keys - first :][: limits.KEYS_PER_TURN]:
            before = reservation.keys + index.evictions
            index.reports_losses = bool(self.watchers)
            runs = index.write(reservation, keys_in(keys, rest), limits.KEYS_PER_TURN)
            claimed += (range(*run) for run in runs)
            self._report_losses()
            yield reservation.keys + index.evictions - before
            if reservation.full:
                if retried:
                    break
                self._catch_up()
                while self._releasing:
                    yield limits.KEYS_PER_TURN
            retried = reservation.full
        return claimed

    def commit(
        self, local: LocalGroup, reservation: _native.Reservation, gained: Callable[[bytes], None]
    ) -> Work[None]:
        """Its bytes are all there. `gained` gets those of its keys that are now hits."""
        step = limits.KEYS_PER_TURN
        while (keys := self.index.commit(reservation, local.heads, step)) is not None:
            if keys:
                self.watchers.tell(local.label, "host", True, keys)
                gained(keys)
            yield min(reservation.keys, step)

    def release(self, reservations: list[_native.Reservation]) -> Work[None]:
        self._releasing += 1
        for reservation in reservations:
            while self.index.release(reservation, limits.KEYS_PER_TURN):
                yield limits.KEYS_PER_TURN
            self._report_losses()
            if reservation is not reservations[-1]:
                yield reservation.keys % limits.KEYS_PER_TURN
        self._releasing -= 1

    def flush(self, model: str) -> Work[tuple[int, int]]:
        """Forgets the model's entries at once, also those being saved, and then frees them. Returns
        their number and bytes."""
        labels = [label for label, scope in self._scopes.items() if scope.model == model]
        doomed = [self._scopes.pop(label).native for label in labels]
        for scope in doomed:
            scope.flushed = True
        entries, size = (
            sum(s.entries for s in doomed),
            sum(s.entries * s.entry_bytes for s in doomed),
        )
        for part in slices(range(self.index.numbers_used if entries else 0)):
            self.index.reports_losses = bool(self.watchers)
            self.index.sweep(part.start, part.stop)
            self._report_losses()
            yield len(part)
        return entries, size

    def _report_losses(self) -> None:
        for label, keys in self.index.take_losses():
            self.watchers.tell(label, "host", False, keys)
