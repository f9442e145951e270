"""The handles that `send` and `receive` return."""

import math
import time
from collections.abc import Sequence

from kvxferd._client.cache import Cache
from kvxferd._client.ledger import Ledger
from kvxferd._core import checks, limits, messages
from kvxferd._core.errors import Failure, Reason, TransferError
from kvxferd._core.layout import blocks_for

# Python runs signal handlers between two waits, also those for signals that another thread took.
_WAIT_SLICE_SECONDS = 0.5


class Transfer:
    """One rank's part in moving one request. It ends exactly once. All methods are thread-safe."""

    _side = "receiver"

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

    @property
    def id(self) -> str:
        """The request's id."""
        return self._id

    def done(self) -> bool:
        """True once it has ended, in success or failure, and the blocks are the caller's again."""
        with self._ledger.lock:
            return self._ledger.poll(self)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits up to `timeout` seconds for `done()`, and returns it."""
        return self._wait(None, timeout, raising=False)

    def result(self, timeout: float | None = None) -> None:
        """Returns on success. Raises TransferError on failure, TimeoutError while it is open."""
        if not self._wait(None, timeout, raising=True):
            raise TimeoutError(f"request {self._id!r} is still open after {timeout} s")

    def wait_layer(self, layer: int, timeout: float | None = None) -> bool:
        """True once that layer has arrived and been checked; False if `timeout` passes first.

        Raises TransferError on failure. A send learns of no single layer, so it waits for its end.
        """
        layer = checks.integer("layer", layer, self._layers[0], self._layers[-1])
        return self._wait(layer - self._layers[0], timeout, raising=True)

    def cancel(self) -> None:
        """Asks for the end. Safe at any time, and twice. The blocks stay held until `done()`."""
        with self._ledger.lock:
            self._ledger.abort(self, Failure(Reason.CANCELLED, f"the {self._side} cancelled it"))

    def __repr__(self) -> str:
        if not self._ended:
            state = "open"
        else:
            state = "succeeded" if self._failure is None else self._failure.reason.value
        return f"<kvxferd.{type(self).__name__} {self._id!r} {state}>"

    def _wait(self, layer_index: int | None, timeout: float | None, raising: bool) -> bool:
        deadline = math.inf
        if timeout is not None:
            deadline = time.monotonic() + (checks.seconds("timeout", timeout) or 0.0)
        ledger, board, per_layer = self._ledger, self._ledger.board, layer_index is not None
        while True:
            with ledger.lock:
                seen = board.changes(self._cell, per_layer)
                if ledger.poll(self):
                    break
                if layer_index is not None and board.has_layer(self._cell, layer_index):
                    return True
                left = deadline - time.monotonic()
                if left <= 0:
                    return False
                ledger.awaited.add(self)
            # What follows a wake-up is exposed time, and runs on cold caches. So the ledger's work
            # is left for later. Until the transfer has ended there, the cell is still its own.
            complete = board.wait(self._cell, per_layer, seen, min(left, _WAIT_SLICE_SECONDS))
            if complete and not self._ended:
                return True
        if raising and self._failure is not None:
            raise TransferError(self._failure.reason.value, self._failure.detail)
        return True

    def _release_slot(self) -> None:
        pass


class Send(Transfer):
    """A transfer whose block table may grow, and which can start over after a preemption."""

    _side = "sender"

    def __init__(
        self,
        ledger: Ledger,
        id: str,
        cache: Cache,
        timeout: float | None,
        *,
        tokens: int,
        table_blocks: int,
        slot: int | None,
    ) -> None:
        super().__init__(ledger, id, cache.layers, timeout)
        self._layout = cache.layout
        self._pool_blocks = cache.blocks
        self._tokens = tokens
        self._table_blocks = table_blocks
        self._slot = slot

    def extend(self, blocks: Sequence[int]) -> None:
        """Appends blocks to the table. Does nothing once the send has ended."""
        table = checks.block_table(blocks, self._pool_blocks)
        with self._ledger.lock:
            if self._table_blocks + len(table) > limits.TABLE_BLOCKS_MAX:
                raise ValueError(f"a block table holds at most {limits.TABLE_BLOCKS_MAX} blocks")
            self._table_blocks += len(table)
            if not self._ended:
                self._ledger.connection.post(messages.Extend(self._handle, table))

    def restart(self, slot: int | None = None) -> None:
        """Starts over: the blocks are the engine's again at once, and the receiver stays open.

        `extend` gives the new table, and later steps send everything again. They name the request
        by `slot`, by default the one that it had.
        """
        slot = self._slot if slot is None else checks.integer("slot", slot, 0, limits.INT32_MAX)
        ledger = self._ledger
        with ledger.lock:
            if self._ended or self._failure is not None:
                return
            if slot is None:
                raise ValueError("this send has no slot for later steps: call restart(slot=...)")
            ledger.check_slot(slot, self)
            ticket = next(ledger.tickets)
            ledger.board.reissue(self._cell, ticket)
            self._release_slot()
            self._slot, self._table_blocks = slot, 0
            ledger.slots[slot] = self
            ledger.connection.post(messages.Restart(self._handle, ticket))

    def _check_covers(self, tokens: int) -> None:
        needed = blocks_for(self._layout, tokens)
        if self._table_blocks < needed:
            raise ValueError(
                f"the block table of {self._id!r} is too short: {tokens} tokens need {needed} "
                f"blocks, and it has {self._table_blocks}"
            )

    def _release_slot(self) -> None:
        if self._slot is not None and self._ledger.slots.get(self._slot) is self:
            del self._ledger.slots[self._slot]
