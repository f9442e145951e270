"""The handles that `send`, `receive`, `save` and `load` return."""

import math
import time
from collections.abc import Sequence

from kvxferd._client.cache import Cache
from kvxferd._client.ledger import Ledger
from kvxferd._core import checks, limits, messages
from kvxferd._core.errors import Failure, Reason, TransferError, failed_load
from kvxferd._core.layout import blocks_for

# Python runs signal handlers between two waits, also those for signals that another thread took.
_WAIT_SLICE_SECONDS = 0.5


class Transfer:
    """One rank's part in moving one request. It ends exactly once. All methods are thread-safe."""

    _side = "receiver"
    _writes = True  # to its blocks
    _gated = False  # whether the daemon should hear of waits for it

    def __init__(self, ledger: Ledger, id: str, layers: range, timeout: float | None) -> None:
        self._ledger = ledger
        self._id = id
        self._layers = layers
        self._timeout = timeout
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._handle = 0
        self._cell = 0
        self._ended = False
        self._failure: Failure | None = None  # set before the end while the fence is awaited
        self._waits: list[int] = []  # how many leading layers each waiting thread needs

    @property
    def id(self) -> str:
        """The request's id. A save or load has a label, such as "load-3"."""
        return self._id

    def done(self) -> bool:
        """True once it has ended, in success or failure, and the blocks are the caller's again."""
        with self._ledger.lock:
            if ended := self._ledger.poll(self):
                self._on_told()
            return ended

    def wait(self, timeout: float | None = None) -> bool:
        """Waits up to `timeout` seconds for `done()`, and returns it."""
        return self._wait(None, timeout, raising=False)

    def result(self, timeout: float | None = None) -> None:
        """Returns on success. Raises TransferError on failure, TimeoutError while it is open."""
        if not self._wait(None, timeout, raising=True):
            raise TimeoutError(f"request {self._id!r} is still open after {timeout} s")

    def wait_layer(self, layer: int, timeout: float | None = None) -> bool:
        """True once that layer has arrived and been checked; False if `timeout` passes first.

        Raises TransferError on failure. A send or save learns of no single layer, so it waits
        for its end.
        """
        layer = checks.integer("layer", layer, self._layers[0], self._layers[-1])
        return self._wait(layer - self._layers[0], timeout, raising=True)

    def cancel(self) -> None:
        """Asks for the end. Safe at any time, and twice. The blocks stay held until `done()`."""
        with self._ledger.lock:
            self._ledger.abort(self, Failure(Reason.CANCELLED, f"the {self._side} cancelled it"))
            if self._ended:
                self._on_told()

    def __repr__(self) -> str:
        if not self._ended:
            state = "succeeded" if self._ledger.board.complete(self._cell) else "open"
        else:
            state = "succeeded" if self._failure is None else self._failure.reason.value
        kind = "Send" if isinstance(self, Send) else "Transfer"
        return f"<kvxferd.{kind} {self._id!r} {state}>"

    def _wait(self, layer_index: int | None, timeout: float | None, raising: bool) -> bool:
        deadline = math.inf
        if timeout is not None:
            deadline = time.monotonic() + (checks.seconds("timeout", timeout) or 0.0)
        ledger, board, per_layer = self._ledger, self._ledger.board, layer_index is not None
        # What has arrived stays awaited, so only a wait that gives up has anything to take back.
        needed = len(self._layers) if layer_index is None else layer_index + 1
        urged = not self._gated
        while True:
            with ledger.lock:
                seen = board.changes(self._cell, per_layer)
                if ledger.poll(self):
                    self._on_told()
                    break
                if layer_index is not None and board.has_layer(self._cell, layer_index):
                    return True
                left = deadline - time.monotonic()
                if left <= 0:
                    if urged and self._gated:
                        self._urge(needed, False)
                    return False
                if not urged:
                    self._urge(needed, urged := True)
                ledger.awaited.add(self)
            # What follows a wake-up is exposed time, and runs on cold caches. So the ledger's work
            # is left for later. Until the transfer has ended there, the cell is still its own.
            complete = board.wait(self._cell, per_layer, seen, min(left, _WAIT_SLICE_SECONDS))
            # And a failure is noted before the ledger looks at the cell for the last time.
            if complete and not self._ended and self._failure is None:
                return True
        if raising and self._failure is not None:
            raise TransferError(self._failure.reason.value, self._failure.detail)
        return True

    def _urge(self, layers: int, waiting: bool) -> None:
        """A copy that the engine is blocked on is never gated."""
        self._waits.append(layers) if waiting else self._waits.remove(layers)
        if not self._ended:
            self._ledger.show_awaited(self, max(self._waits, default=0))

    def _on_end(self) -> None:
        pass

    def _on_told(self) -> None:
        """The engine has seen that it has ended."""


class Reader(Transfer):
    """A send or a save. Methods that start with an underscore need the ledger's lock."""

    _writes = False
    _gated = True

    def __init__(
        self,
        ledger: Ledger,
        id: str,
        cache: Cache,
        timeout: float | None,
        table: list[int],
        slot: int | None,
    ) -> None:
        super().__init__(ledger, id, cache.layers, timeout)
        self._table = table
        self._slot = slot
        self._loads: list[Transfer] = []  # that were filling its blocks

    def _follow(self, loads: Sequence[Transfer]) -> list[int]:
        """Returns their handles. If one has failed, nothing may be read from now on; the caller
        tells the daemon of the blocks, and then calls `_fail_with_loads`."""
        for load in loads:
            self._loads.append(load)
            if load._failure is not None:
                self._ledger.revoke(self)
            elif self._waits:
                load._urge(len(self._layers), True)
        return [load._handle for load in loads if not load._ended]

    def _fail_with_loads(self) -> None:
        for load in self._loads:
            if (failure := load._failure) is not None:
                self._ledger.abort(self, failed_load(failure, load.id))

    def _urge(self, layers: int, waiting: bool) -> None:
        was_waiting = bool(self._waits)
        super()._urge(layers, waiting)
        if was_waiting != bool(self._waits):
            for load in self._loads:
                if waiting or len(self._layers) in load._waits:
                    load._urge(len(self._layers), waiting)

    def _on_end(self) -> None:
        self._release_slot()
        self._ledger.fillings.readers.pop(self, None)

    def _release_slot(self) -> None:
        raise NotImplementedError


class Send(Reader):
    """A transfer whose block table may grow, and which can start over after a preemption."""

    _side = "sender"

    def __init__(
        self,
        ledger: Ledger,
        id: str,
        cache: Cache,
        timeout: float | None,
        table: list[int],
        slot: int | None,
        tokens: int,
    ) -> None:
        super().__init__(ledger, id, cache, timeout, table, slot)
        self._layout = cache.layout
        self._pool_blocks = cache.blocks
        self._tokens = tokens
        self._saves: list[Reader] = []  # that held its slot together with it

    def extend(self, blocks: Sequence[int]) -> None:
        """Appends blocks to the table. Does nothing once the send has ended."""
        table = checks.block_table(blocks, self._pool_blocks)
        with self._ledger.lock:
            if len(self._table) + len(table) > limits.TABLE_BLOCKS_MAX:
                raise ValueError(f"a block table holds at most {limits.TABLE_BLOCKS_MAX} blocks")
            self._table += table
            if not self._ended:
                loads = self._follow(self._ledger.fillings.loads_of(table))
                self._ledger.connection.post(messages.Extend(self._handle, table, loads))
                self._fail_with_loads()

    def restart(self, slot: int | None = None) -> None:
        """Starts over: the blocks are the engine's again at once, and the receiver stays open.

        `extend` gives the new table, and later steps send everything again. They name the request
        by `slot`, by default the one that it had. The request's saves in that slot are cancelled.
        """
        slot = self._slot if slot is None else checks.integer("slot", slot, 0, limits.INT32_MAX)
        ledger = self._ledger
        with ledger.lock:
            self._cancel_saves()
            if self._ended or self._failure is not None:
                return
            if slot is None:
                raise ValueError("this send has no slot for later steps: call restart(slot=...)")
            ledger.check_slot(slot, self)
            ticket = next(ledger.tickets)
            ledger.board.reissue(self._cell, ticket)
            self._release_slot()
            self._slot, self._table, self._loads = slot, [], []
            self._take_slot(slot)
            ledger.connection.post(messages.Restart(self._handle, ticket))

    def _cancel_saves(self) -> None:
        """They would store whatever the blocks hold next."""
        ledger = self._ledger
        sharing = (r for r in ledger.fillings.readers_of(self._table) if r._slot == self._slot)
        for reader in (*self._saves, *sharing):
            if not isinstance(reader, Send):
                ledger.abort(reader, Failure(Reason.CANCELLED, "its slot's send restarted"))
        self._saves = []

    def _check_covers(self, tokens: int) -> None:
        needed = blocks_for(self._layout, tokens)
        if len(self._table) < needed:
            raise ValueError(
                f"the block table of {self._id!r} is too short: {tokens} tokens need {needed} "
                f"blocks, and it has {len(self._table)}"
            )

    def _take_slot(self, slot: int) -> None:
        self._ledger.slots[slot] = self
        self._saves += self._ledger.saves.get(slot, ())

    def _release_slot(self) -> None:
        if self._slot is not None and self._ledger.slots.get(self._slot) is self:
            del self._ledger.slots[self._slot]
