"""What `send`, `receive`, `save` and `load` return, and how a caller waits for it."""

import math
import time

from kvxferd._client.block_tables import Blocks
from kvxferd._client.open_transfers import OpenTransfers, TransferState
from kvxferd._core import checks, limits
from kvxferd._core.errors import Failure, Reason, TransferError
from kvxferd._core.protocol import client as messages

# Python runs signal handlers between two waits, also those for signals that another thread took.
_WAIT_SLICE_SECONDS = 0.5
_SIDES = {"send": "sender", "receive": "receiver", "save": "engine", "load": "engine"}


class Transfer:
    """One rank's part in moving one request. It ends exactly once. All methods are thread-safe."""

    def __init__(self, transfers: OpenTransfers, state: TransferState) -> None:
        self._transfers, self._state = transfers, state

    @property
    def id(self) -> str:
        """The request's id. A save or load has a label, such as "load-3"."""
        return self._state.id

    @property
    def payload(self) -> bytes | None:
        """What the sender has set, once a receive with `wants_payload` has succeeded."""
        return self._state.payload

    def done(self) -> bool:
        """True once it has ended, in success or failure, and the blocks are the caller's again."""
        with self._transfers.lock:
            if ended := self._transfers.poll(self._state):
                self._transfers.end_was_seen(self._state)
            return ended

    def wait(self, timeout: float | None = None) -> bool:
        """Waits up to `timeout` seconds for `done()`, and returns it."""
        return self._wait(None, timeout, raising=False)

    def result(self, timeout: float | None = None) -> None:
        """Returns on success. Raises TransferError on failure, TimeoutError while it is open."""
        if not self._wait(None, timeout, raising=True):
            raise TimeoutError(f"request {self.id!r} is still open after {timeout} s")

    def wait_layer(self, layer: int, timeout: float | None = None) -> bool:
        """True once that layer has arrived and been checked; False if `timeout` passes first.

        Raises TransferError on failure. A send or save learns of no single layer, so it waits
        for its end.
        """
        layers = self._state.shape.layers
        layer = checks.integer("layer", layer, layers[0], layers[-1])
        return self._wait(layer - layers[0], timeout, raising=True)

    def cancel(self) -> None:
        """Asks for the end. Safe at any time, and twice. The blocks stay held until `done()`."""
        state = self._state
        failure = Failure(Reason.CANCELLED, f"the {_SIDES[state.kind]} cancelled it")
        with self._transfers.lock:
            self._transfers.abort(state, failure)
            if state.ended:
                self._transfers.end_was_seen(state)

    def __repr__(self) -> str:
        state = self._state
        if state.ended:
            outcome = "succeeded" if state.failure is None else state.failure.reason.value
        else:
            complete = self._transfers.control_table.complete(state.entry)
            outcome = "succeeded" if complete and not state.wants_payload else "open"
        return f"<kvxferd.{type(self).__name__} {state.id!r} {outcome}>"

    def _wait(self, layer_index: int | None, timeout: float | None, raising: bool) -> bool:
        deadline = math.inf
        if timeout is not None:
            deadline = time.monotonic() + (checks.seconds("timeout", timeout) or 0.0)
        transfers, state, table = self._transfers, self._state, self._transfers.control_table
        if state.ended and state.failure is None:
            return True
        per_layer = layer_index is not None
        needed = len(state.shape.layers) if layer_index is None else layer_index + 1
        shown = False  # to the daemon, which gates every kind but a receive
        while True:
            with transfers.lock:
                seen = table.changes(state.entry, per_layer)
                if transfers.poll(state):
                    transfers.end_was_seen(state)
                    break
                if layer_index is not None and table.has_layer(state.entry, layer_index):
                    return True
                if transfers.connection.inherited:
                    raise RuntimeError("a forked child cannot wait for its parent's transfer")
                transfers.connection.send_held()
                left = deadline - time.monotonic()
                if left <= 0:
                    if shown:  # a wait that succeeds takes nothing back: its layers have arrived
                        transfers.give_up_wait(state, needed)
                    return False
                if not shown and state.kind != "receive":
                    transfers.begin_wait(state, needed)
                    shown = True
                transfers.awaited.add(state)
            # What follows a wake-up is exposed time, and runs on cold caches, so the bookkeeping is
            # left for later. Until that has ended the transfer, the control entry is still its own.
            complete = table.wait(state.entry, per_layer, seen, min(left, _WAIT_SLICE_SECONDS))
            # And a failure is recorded before the control entry is read for the last time.
            if complete and not (state.ended or state.wants_payload) and state.failure is None:
                return True
        if raising and state.failure is not None:
            raise TransferError(state.failure.reason.value, state.failure.detail)
        return True


class Send(Transfer):
    """A transfer whose block table may grow, and which can start over after a preemption."""

    def extend(self, blocks: Blocks) -> None:
        """Appends to the table, or to those of some groups. Does nothing once it has ended."""
        send = self._state
        with self._transfers.lock:
            if not send.ended:
                added = send.shape.added_to_send(blocks, send.tables, send.tokens)
                self._transfers.extend(send, added)

    def restart(self, slot: int | None = None) -> None:
        """Starts over: the blocks are the engine's again at once, and the receiver stays open.

        `extend` gives the new table, and later steps send everything again. They name the request
        by `slot`, by default the one that it had. The request's saves in that slot are cancelled.
        """
        send = self._state
        slot = send.slot if slot is None else checks.integer("slot", slot, 0, limits.INT32_MAX)
        with self._transfers.lock:
            self._transfers.restart(send, slot)

    def set_payload(self, data: bytes) -> None:
        """Gives a few bytes, such as the first token, to every receiving rank that wants them.

        One sending rank's call is enough, and the first counts. Does nothing once it has ended.
        """
        if not isinstance(data, bytes) or len(data) > limits.PAYLOAD_BYTES_MAX:
            given = f"{len(data)} bytes" if isinstance(data, bytes) else checks.brief(data)
            most = limits.PAYLOAD_BYTES_MAX
            raise ValueError(f"a payload must be bytes, and at most {most}, not {given}")
        transfers, send = self._transfers, self._state
        with transfers.lock:
            if not send.ended and transfers.daemon_carries_payloads(send):
                transfers.connection.post(messages.SetPayload(send.handle, data))

    def withdraw(self) -> None:
        """Cancels it as `evicted`, on all its ranks, unless a receiver has asked for it.

        For an engine that is short of blocks. They stay held until `done()`.
        """
        connection = self._transfers.connection
        with self._transfers.lock:
            if not self._state.ended and connection.version >= 4:
                connection.post(messages.Withdraw(self._state.handle))
