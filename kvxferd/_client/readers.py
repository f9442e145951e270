"""The transfers that read a rank's blocks: what sends and saves share, and sends."""

import array
from collections.abc import Sequence

from kvxferd._client import tables
from kvxferd._client.cache import Cache
from kvxferd._client.open_transfers import OpenTransfers
from kvxferd._client.transfer import Transfer
from kvxferd._core import checks, limits
from kvxferd._core.errors import Failure, Reason, failed_load
from kvxferd._core.layout.layout import groups_of
from kvxferd._core.protocol import client as messages

_BLOCKS_KEPT = 64  # of an ended send's table, by which a restart still knows its request's saves


class Reader(Transfer):
    """A send or a save. Methods that start with an underscore need the ledger's lock."""

    _writes = False
    _gated = True
    _first_block = 0  # which of its request's blocks its table starts with

    def __init__(
        self,
        open_transfers: OpenTransfers,
        id: str,
        cache: Cache,
        timeout: float | None,
        table: list[int],
        slot: int | None,
    ) -> None:
        super().__init__(open_transfers, id, cache.layers, timeout)
        self._table = table  # of the first group; a layout that can be loaded has no other
        self._slot = slot
        self._loads: list[Transfer] = []  # that were filling its blocks

    def _begin(self) -> list[int]:
        """Counts it among the rank's readers, and follows the loads of its blocks."""
        self._open_transfers.pending_loads.readers[self] = None
        return self._follow(self._open_transfers.pending_loads.loads_of(self._table))

    def _follow(self, loads: Sequence[Transfer]) -> list[int]:
        """Returns their handles. If one has failed, nothing may be read from now on; the caller
        tells the daemon of the blocks, and then calls `_fail_with_loads`."""
        for load in loads:
            self._loads.append(load)
            if load._failure is not None:
                self._open_transfers.revoke(self)
            elif self._waits:
                load._urge(len(self._layers))
        return [load._handle for load in loads if not load._ended]

    def _fail_with_loads(self) -> None:
        for load in self._loads:
            if (failure := load._failure) is not None:
                self._open_transfers.abort(self, failed_load(failure, load.id))

    def _urge(self, layers: int) -> None:
        if not self._waits:
            for load in self._loads:
                load._urge(len(self._layers))
        super()._urge(layers)

    def _stop_urging(self, layers: int) -> None:
        super()._stop_urging(layers)
        if not self._waits:
            for load in self._loads:
                if len(self._layers) in load._waits:
                    load._stop_urging(len(self._layers))

    def _on_end(self) -> None:
        self._release_slot()
        self._open_transfers.pending_loads.readers.pop(self, None)
        self._table, self._loads = [], []  # `finished()` may keep it for long

    def _release_slot(self) -> None:
        raise NotImplementedError


class Send(Reader):
    """A transfer whose block table may grow, and which can start over after a preemption."""

    _public_name = "Send"
    _side = "sender"

    def __init__(
        self,
        open_transfers: OpenTransfers,
        id: str,
        cache: Cache,
        timeout: float | None,
        blocks: tables.Blocks,
        slot: int | None,
        tokens: int,
    ) -> None:
        self._tables = tables.added_to_send(blocks, cache, _no_blocks(cache), tokens)
        super().__init__(open_transfers, id, cache, timeout, self._tables[0], slot)
        self._cache = cache
        self._tokens = tokens
        self._saves: list[Reader] = []  # that held its slot together with it
        self._first_blocks: Sequence[int] = ()  # once it has ended

    def extend(self, blocks: tables.Blocks) -> None:
        """Appends to the table, or to those of some groups. Does nothing once it has ended."""
        with self._open_transfers.lock:
            if not self._ended:
                self._append(tables.added_to_send(blocks, self._cache, self._tables, self._tokens))

    def restart(self, slot: int | None = None) -> None:
        """Starts over: the blocks are the engine's again at once, and the receiver stays open.

        `extend` gives the new table, and later steps send everything again. They name the request
        by `slot`, by default the one that it had. The request's saves in that slot are cancelled.
        """
        slot = self._slot if slot is None else checks.integer("slot", slot, 0, limits.INT32_MAX)
        open_transfers = self._open_transfers
        with open_transfers.lock:
            self._cancel_saves()
            if self._ended or self._failure is not None or open_transfers.connection.inherited:
                return
            if slot is None:
                raise ValueError("this send has no slot for later steps: call restart(slot=...)")
            open_transfers.check_slot(slot, self)
            generation = next(open_transfers.generations)
            open_transfers.control_table.reissue(self._control_entry, generation)
            self._release_slot()
            self._slot, self._tables, self._loads = slot, _no_blocks(self._cache), []
            self._table = self._tables[0]
            self._take_slot(slot)
            open_transfers.connection.post(messages.Restart(self._handle, generation))

    def withdraw(self) -> None:
        """Cancels it as `evicted`, on all its ranks, unless a receiver has asked for it.

        For an engine that is short of blocks. They stay held until `done()`.
        """
        connection = self._open_transfers.connection
        with self._open_transfers.lock:
            if not self._ended and connection.version >= 4:
                connection.post(messages.Withdraw(self._handle))

    def _cancel_saves(self) -> None:
        """They would store whatever the blocks hold next."""
        open_transfers = self._open_transfers
        in_slot = (r for r in open_transfers.pending_loads.readers if r._slot == self._slot)
        for reader in (*self._saves, *filter(self._may_share_blocks, in_slot)):
            if not isinstance(reader, Send):
                open_transfers.abort(reader, Failure(Reason.CANCELLED, "its slot's send restarted"))
        self._saves = []

    def _may_share_blocks(self, reader: Reader) -> bool:
        """In doubt it does: a cancelled save is only a miss."""
        if not self._ended:
            return not set(self._table).isdisjoint(reader._table)
        kept = self._first_blocks
        beyond = reader._first_block >= len(kept) == _BLOCKS_KEPT
        return beyond or not set(kept).isdisjoint(reader._table)

    def _on_end(self) -> None:
        self._first_blocks = array.array("i", self._table[:_BLOCKS_KEPT])
        self._tables = []
        if self._saves:
            self._saves = [save for save in self._saves if not save._ended]
        super()._on_end()

    def _append(self, added: tables.Tables) -> None:
        for table, more in zip(self._tables, added, strict=True):
            table += more
        if any(added) and not self._ended:
            loads = self._follow(self._open_transfers.pending_loads.loads_of(added[0]))
            self._open_transfers.connection.post(
                messages.Extend(self._handle, added[0], loads, added[1:])
            )
            self._fail_with_loads()

    def _check_covers(self, tokens: int) -> None:
        tables.check_covers(self._tables, self._cache, tokens, self._tokens, f" of {self._id!r}")

    def _check_step(self, end: int) -> None:
        """For a step that takes its request to `end` tokens."""
        if end > self._tokens and any(group.state for group in groups_of(self._cache.layout)):
            raise ValueError(
                f"the step takes {self._id!r} to {end} tokens, and its send needs the recurrent "
                f"state at {self._tokens}"
            )

    def _take_slot(self, slot: int) -> None:
        self._open_transfers.slots[slot] = self
        self._saves += self._open_transfers.saves.get(slot, ())

    def _release_slot(self) -> None:
        if self._slot is not None and self._open_transfers.slots.get(self._slot) is self:
            del self._open_transfers.slots[self._slot]


def _no_blocks(cache: Cache) -> tables.Tables:
    return [[] for _ in cache._block_counts]
