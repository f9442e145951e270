"""The handle that `send`, `receive`, `save` and `load` return."""

import math
import time

from kvxferd._client.open_transfers import OpenTransfers
from kvxferd._core import checks
from kvxferd._core.errors import Failure, Reason, TransferError

# Python runs signal handlers between two waits, also those for signals that another thread took.
_WAIT_SLICE_SECONDS = 0.5


class Transfer:
    """One rank's part in moving one request. It ends exactly once. All methods are thread-safe."""

    _public_name = "Transfer"
    _side = "receiver"
    _writes = True  # to its blocks
    _gated = False  # whether the daemon should hear of waits for it

    def __init__(
        self, open_transfers: OpenTransfers, id: str, layers: range, timeout: float | None
    ) -> None:
        self._open_transfers = open_transfers
        self._id = id
        self._layers = layers
        self._timeout = timeout
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._handle = 0
        self._control_entry = 0
        self._ended = False
        self._failure: Failure | None = None  # set before the end while the fence is awaited
        self._waits: list[int] = []  # how many leading layers each waiting thread needs

    @property
    def id(self) -> str:
        """The request's id. A save or load has a label, such as "load-3"."""
        return self._id

    def done(self) -> bool:
        """True once it has ended, in success or failure, and the blocks are the caller's again."""
        with self._open_transfers.lock:
            if ended := self._open_transfers.poll(self):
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
        with self._open_transfers.lock:
            self._open_transfers.abort(
                self, Failure(Reason.CANCELLED, f"the {self._side} cancelled it")
            )
            if self._ended:
                self._on_told()

    def __repr__(self) -> str:
        if not self._ended:
            state = (
                "succeeded"
                if self._open_transfers.control_table.complete(self._control_entry)
                else "open"
            )
        else:
            state = "succeeded" if self._failure is None else self._failure.reason.value
        return f"<kvxferd.{self._public_name} {self._id!r} {state}>"

    def _wait(self, layer_index: int | None, timeout: float | None, raising: bool) -> bool:
        deadline = math.inf
        if timeout is not None:
            deadline = time.monotonic() + (checks.seconds("timeout", timeout) or 0.0)
        open_transfers, control_table, per_layer = (
            self._open_transfers,
            self._open_transfers.control_table,
            layer_index is not None,
        )
        # What has arrived stays awaited, so only a wait that gives up has anything to take back.
        needed = len(self._layers) if layer_index is None else layer_index + 1
        urged = not self._gated
        while True:
            with open_transfers.lock:
                seen = control_table.changes(self._control_entry, per_layer)
                if open_transfers.poll(self):
                    self._on_told()
                    break
                if layer_index is not None and control_table.has_layer(
                    self._control_entry, layer_index
                ):
                    return True
                if open_transfers.connection.inherited:
                    raise RuntimeError("a forked child cannot wait for its parent's transfer")
                left = deadline - time.monotonic()
                if left <= 0:
                    if urged and self._gated:
                        self._stop_urging(needed)
                    return False
                if not urged:
                    self._urge(needed)
                    urged = True
                open_transfers.awaited.add(self)
            # What follows a wake-up is exposed time, and runs on cold caches. So the ledger's work
            # is left for later. Until the transfer has ended there, the control entry is still its
            # own.
            complete = control_table.wait(
                self._control_entry, per_layer, seen, min(left, _WAIT_SLICE_SECONDS)
            )
            # And a failure is noted before the ledger looks at the control entry for the last time.
            if complete and not self._ended and self._failure is None:
                return True
        if raising and self._failure is not None:
            raise TransferError(self._failure.reason.value, self._failure.detail)
        return True

    def _urge(self, layers: int) -> None:
        """A copy that the engine is blocked on is never gated."""
        self._waits.append(layers)
        self._show_waits()

    def _stop_urging(self, layers: int) -> None:
        self._waits.remove(layers)
        self._show_waits()

    def _show_waits(self) -> None:
        if not self._ended:
            self._open_transfers.show_awaited(self, max(self._waits, default=0))

    def _on_end(self) -> None:
        pass

    def _on_told(self) -> None:
        """The engine has seen that it has ended."""
