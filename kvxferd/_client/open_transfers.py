"""A rank's open transfers: their ids, slots and control entries, and the one place where each ends.

Every method needs `lock`.
"""

import itertools
import math
import threading
from collections import deque
from typing import TYPE_CHECKING

from kvxferd import _native
from kvxferd._client.connection import Connection
from kvxferd._client.pending_loads import PendingLoads
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import client as messages
from kvxferd._core.transfer.lifecycle import timed_out

if TYPE_CHECKING:
    from kvxferd._client.prefix import Save
    from kvxferd._client.readers import Send
    from kvxferd._client.transfer import Transfer


class OpenTransfers:
    def __init__(
        self, lock: threading.Lock, connection: Connection, control_table: _native.ControlTable
    ) -> None:
        self.lock = lock
        self.connection = connection
        self.control_table = control_table
        self.generations = itertools.count(1)
        self.labels = itertools.count(1)  # of saves and loads
        self.device_progress: _native.DeviceProgress | None = None
        self.device_copier: _native.DeviceCopier | None = None  # of a registered cache
        self.requests: dict[str, Transfer] = {}  # the open sends and receives
        self.slots: dict[int, Send] = {}
        self.saves: dict[int, list[Save]] = {}  # by slot
        self.pending_loads = PendingLoads()
        self.awaited: set[Transfer] = set()  # a waiter may have seen these succeed before we do
        self._finished: deque[Transfer] = deque(maxlen=limits.FINISHED_MAX)
        self._open: dict[Transfer, None] = {}
        self._draining: set[Transfer] = (
            set()
        )  # revoked, while the device copier still writes their blocks
        # Transfers that the daemon still knows. Their control entries are taken, even if they have
        # ended.
        self._posted: dict[int, Transfer] = {}
        self._free_control_entries = list(reversed(range(_native.CONTROL_ENTRY_COUNT)))
        self._next_deadline = math.inf

    def __bool__(self) -> bool:
        return bool(self._open)

    def check_id(self, id: str) -> None:
        if id in self.requests and not self.poll(self.requests[id]):
            raise ValueError(f"request {id!r} is already open on this rank")

    def check_slot(self, slot: int, claimant: "Send | None" = None) -> None:
        holder = self.slots.get(slot, claimant)
        if holder is not None and holder is not claimant:
            raise ValueError(f"slot {slot} is held by request {holder.id!r}")

    def open(self, transfer: "Transfer", empty: bool = False) -> bool:
        """Gives the transfer a control entry. If it needs none or gets none, ends it and returns
        False."""
        self._open[transfer] = None
        if empty:
            self._end(transfer, None)
            return False
        if not self.connection.up:
            self._end(transfer, Failure(Reason.DAEMON_LOST, "the daemon is not running"))
            return False
        if not self._free_control_entries:
            detail = f"a rank may have {_native.CONTROL_ENTRY_COUNT} transfers open"
            self._end(transfer, Failure(Reason.OVERLOADED, detail))
            return False
        transfer._handle, transfer._control_entry = (
            next(self.generations),
            self._free_control_entries.pop(),
        )
        self._posted[transfer._handle] = transfer
        self.control_table.open(transfer._control_entry, transfer._handle)
        if transfer._deadline < self._next_deadline:
            self._next_deadline = transfer._deadline
            self.connection.wake()
        return True

    def open_request(self, transfer: "Transfer") -> bool:
        self.requests[transfer.id] = transfer
        return self.open(transfer)

    def poll(self, transfer: "Transfer") -> bool:
        """Whether it has ended. A receive's success shows on the control table before any message
        comes."""
        if not transfer._ended and self.control_table.complete(transfer._control_entry):
            self._end(transfer, None)
        elif transfer in self._draining and not self._device_copier_writes(transfer):
            self._end(transfer, transfer._failure)
            self.control_table.announce_end(transfer._control_entry)
        return transfer._ended

    def revoke(self, transfer: "Transfer") -> None:
        if not self.connection.inherited:  # the control table is the parent's too
            self.control_table.revoke(transfer._control_entry)

    def show_awaited(self, transfer: "Transfer", layers: int) -> None:
        self.control_table.await_layers(transfer._control_entry, layers)
        if self.device_progress is not None:
            self.device_progress.nudge()

    def abort(self, transfer: "Transfer", failure: Failure) -> None:
        """Ends it now, unless the daemon or the device copier is in the middle of a write to its
        blocks.

        A read that is under way does not matter, since the daemon will discard it.
        """
        if self.connection.inherited or self.poll(transfer):
            return
        daemon_copies = not self.control_table.revoke(transfer._control_entry)
        if transfer._failure is None:
            transfer._failure = failure
            self.connection.post(messages.Cancel(transfer._handle, failure))
        if not (daemon_copies and transfer._writes and self.device_copier is None):
            self._end_fenced(transfer, transfer._failure)

    def abort_all(self, failure: Failure) -> None:
        for transfer in list(self._open):
            self.abort(transfer, failure)

    def release(self, handle: int, failure: Failure | None) -> None:
        """The daemon has let go of this transfer."""
        transfer = self._posted.get(handle)
        if transfer is None:
            return
        self.control_table.revoke(
            transfer._control_entry
        )  # a daemon on the same host may still be reading
        if not transfer._ended:
            self._end_fenced(transfer, failure and (transfer._failure or failure))
        del self._posted[handle]
        if transfer._ended:
            self._free_control_entries.append(transfer._control_entry)

    def release_all(self, failure: Failure) -> None:
        for handle in list(self._posted):
            self.release(handle, failure)

    def take_finished(self) -> "list[Transfer]":
        for transfer in [*self.awaited, *self._draining]:
            self.poll(transfer)
        ended = list(self._finished)
        self._finished.clear()
        for transfer in ended:
            transfer._on_told()
        return ended

    def expire(self, now: float) -> float:
        """Enforces hard timeouts here too, as the daemon may be frozen. Returns the next one."""
        for transfer in list(self._draining):
            self.poll(transfer)
        if now >= self._next_deadline:
            for transfer in [t for t in self._open if t._deadline <= now]:
                self.abort(transfer, timed_out(transfer._timeout or 0.0))
            later = (t._deadline for t in self._open if t._deadline > now)
            self._next_deadline = max(min(later, default=math.inf), now + 0.005)
        return self._next_deadline

    def _device_copier_writes(self, transfer: "Transfer") -> bool:
        return (
            transfer._writes
            and self.device_copier is not None
            and self.device_copier.writes(transfer._control_entry)
        )

    def _end_fenced(self, transfer: "Transfer", failure: Failure | None) -> None:
        """Call when the lease is revoked and the daemon writes no more."""
        if not self.poll(transfer):
            if failure is not None and self._device_copier_writes(transfer):
                transfer._failure = failure
                self._draining.add(transfer)  # the device copier wakes its waiters
            else:
                self._end(transfer, failure)
        self.control_table.announce_end(transfer._control_entry)

    def _end(self, transfer: "Transfer", failure: Failure | None) -> None:
        transfer._failure = failure
        transfer._ended = True
        transfer._on_end()
        del self._open[transfer]
        if self.requests.get(transfer.id) is transfer:
            del self.requests[transfer.id]
        self.awaited.discard(transfer)
        self._draining.discard(transfer)
        if transfer._handle and transfer._handle not in self._posted:
            self._free_control_entries.append(transfer._control_entry)
        self._finished.append(transfer)
