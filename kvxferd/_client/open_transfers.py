"""A rank's open transfers: their ids, slots and control entries, and the one place where each ends.

Everything here needs the session's lock.
"""

import array
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal

from kvxferd import _native
from kvxferd._client.block_tables import CacheShape, Tables
from kvxferd._client.connection import Connection
from kvxferd._client.readers import ReadersByBlock
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason, failed_load
from kvxferd._core.protocol import client as messages
from kvxferd._core.transfer.lifecycle import timed_out

_BLOCKS_KEPT = 64  # of an ended send's table, by which a restart still knows its request's saves


class TransferState:
    """What the client knows of one transfer. The engine sees it through a `kvxferd.Transfer`."""

    handle = 0  # what messages call it; 0 if the daemon was never told
    entry = 0  # in the control table
    ended = False
    failure: Failure | None = None  # set before the end while the fence is awaited

    # Of a send.
    promised_blocks = 0  # that its main table will have when a step's metadata is on the host
    saves: Sequence["TransferState"] = ()  # that held its slot together with it
    first_blocks: Sequence[int] = ()  # of its table, once it has ended

    first_block = 0  # of a save or a load: which of its request's blocks its table starts with

    # Of a receive. One that wants the payload succeeds only by the daemon's message, which has it.
    wants_payload = False
    payload: bytes | None = None

    # Of a save.
    reached = 0  # by its slot's steps, in the request's tokens
    ends_with_state = False  # which a step beyond its last token would change

    def __init__(
        self,
        kind: Literal["send", "receive", "save", "load"],
        id: str,
        shape: CacheShape,
        timeout: float | None,
        tables: Tables,
        tokens: int = 0,
        slot: int | None = None,
    ) -> None:
        self.kind, self.id, self.shape, self.timeout = kind, id, shape, timeout
        self.tables, self.tokens, self.slot = tables, tokens, slot
        self.reads = kind == "send" or kind == "save"  # its blocks; the others write them
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.waits: list[int] = []  # how many leading layers each waiting thread needs
        self.loads: list[TransferState] = []  # that were filling the blocks that it reads


PendingLoads = dict[int, TransferState]  # by block, as `_blocks_in` numbers them


class OpenTransfers:
    def __init__(
        self, lock: threading.Lock, connection: Connection, control_table: _native.ControlTable
    ) -> None:
        self.lock = lock
        self.connection = connection
        self.control_table = control_table
        self.device_progress: _native.DeviceProgress | None = None
        self.device_copier: _native.DeviceCopier | None = None  # of a registered cache
        self.sends: dict[int, TransferState] = {}  # by slot
        self.saves: dict[int, list[TransferState]] = {}  # by slot
        # A load stays until it has succeeded. One that has failed stays until the engine
        # has seen that, since until then the engine takes its blocks to be filling.
        self.pending_loads: PendingLoads = {}
        self.awaited: set[TransferState] = set()  # a waiter may see these succeed before we do
        self._generations = itertools.count(1)
        self._open: dict[TransferState, Any] = {}  # to the object that the engine has for it
        self._readers: ReadersByBlock[TransferState] | None = None  # once loads are to be expected
        self._open_saves: dict[int | None, dict[TransferState, None]] = {}  # by the slot they named
        self._finished: deque[tuple[TransferState, Any]] = deque(maxlen=limits.FINISHED_MAX)
        self._requests: dict[str, TransferState] = {}  # the open sends and receives, by id
        self._draining: set[TransferState] = set()  # revoked, but the device copier still writes
        # By handle, those that the daemon knows. Each keeps its control entry, even once ended.
        self._posted: dict[int, TransferState] = {}
        self._free_entries = list(reversed(range(_native.CONTROL_ENTRY_COUNT)))
        self._next_deadline = math.inf

    def __bool__(self) -> bool:
        return bool(self._open)

    def expect_loads(self) -> ReadersByBlock[TransferState]:
        """From now on each send and save pays for its own blocks, so that no load pays for all."""
        if self._readers is None:
            self._readers = ReadersByBlock()
            for state in self._open:
                if state.reads:
                    self._readers.add(state, _blocks_in(state.tables))
        return self._readers

    # Opening.

    def open_request(self, state: TransferState, public: object) -> bool:
        """`open`, for a send or a receive. Raises ValueError if its id or its slot is taken."""
        if state.id in self._requests and not self.poll(self._requests[state.id]):
            raise ValueError(f"request {state.id!r} is already open on this rank")
        if state.slot is not None:
            self._check_slot(state.slot, state)
        self._requests[state.id] = state
        return self.open(state, public)

    def open(self, state: TransferState, public: object, empty: bool = False) -> bool:
        """Gives it a handle and a control entry, or else ends it and returns False."""
        self._open[state] = public
        if state.reads and self._readers is not None:
            self._readers.add(state, _blocks_in(state.tables))
        if state.kind == "save":
            self._open_saves.setdefault(state.slot, {})[state] = None
        if empty:
            self._end(state, None)
        elif not self.connection.up:
            self._end(state, Failure(Reason.DAEMON_LOST, "the daemon is not running"))
        elif not self._free_entries:
            detail = f"a rank may have {_native.CONTROL_ENTRY_COUNT} transfers open"
            self._end(state, Failure(Reason.OVERLOADED, detail))
        else:
            state.handle, state.entry = next(self._generations), self._free_entries.pop()
            self._posted[state.handle] = state
            self.control_table.open(state.entry, state.handle)
            if state.deadline < self._next_deadline:
                self._next_deadline = state.deadline
                self.connection.wake()
        return not state.ended

    # Slots, by which steps name their sends and saves.

    def take_slot(self, state: TransferState, slot: int) -> None:
        if state.kind == "send":
            self.sends[slot] = state
            if slot in self.saves:
                state.saves = [*state.saves, *self.saves[slot]]
        else:
            self.saves.setdefault(slot, []).append(state)
            if send := self.sends.get(slot):
                send.saves = [*send.saves, state]

    def release_slot(self, state: TransferState) -> None:
        if (slot := state.slot) is None:
            return
        if self.sends.get(slot) is state:
            del self.sends[slot]
        elif state in (saves := self.saves.get(slot, [])):
            saves.remove(state)
            if not saves:
                del self.saves[slot]

    def _check_slot(self, slot: int, send: TransferState) -> None:
        if (holder := self.sends.get(slot, send)) is not send:
            raise ValueError(f"slot {slot} is held by request {holder.id!r}")

    # Changing a send.

    def extend(self, send: TransferState, added: Tables) -> None:
        for table, more in zip(send.tables, added, strict=True):
            table += more
        if self._readers is not None:
            self._readers.add(send, _blocks_in(added))
        if any(added):
            self.post_read(send, messages.Extend(send.handle, added[0], [], added[1:]))

    def extend_late(self, send: TransferState, added: Tables, pending: PendingLoads) -> None:
        """`pending` is `pending_loads` as it was when the engine gave these blocks."""
        self._fail_with(send, _loads_of(pending, added))
        if not send.ended:
            self.extend(send, added)

    def restart(self, send: TransferState, slot: int | None) -> None:
        self._cancel_saves(send)
        if send.ended or send.failure is not None or self.connection.inherited:
            return
        if slot is None:
            raise ValueError("this send has no slot for later steps: call restart(slot=...)")
        self._check_slot(slot, send)
        generation = next(self._generations)
        self.control_table.reissue(send.entry, generation)
        self.release_slot(send)
        if self._readers is not None:
            self._readers.remove(send, _blocks_in(send.tables))
        send.slot, send.tables = slot, send.shape.empty_tables()
        send.loads, send.promised_blocks = [], 0
        self.take_slot(send, slot)
        self.connection.post(messages.Restart(send.handle, generation))

    def daemon_carries_payloads(self, state: TransferState) -> bool:
        """Fails it if not."""
        if self.connection.version < 5:
            detail = "this node's daemon is too old for a payload: upgrade it"
            self.abort(state, Failure(Reason.MISMATCH, detail))
        return self.connection.version >= 5

    def _cancel_saves(self, send: TransferState) -> None:
        """They would store whatever the blocks hold next."""
        in_slot = self._open_saves.get(send.slot, ())
        for save in (*send.saves, *(s for s in in_slot if _may_share_blocks(send, s))):
            self.abort(save, Failure(Reason.CANCELLED, "its slot's send restarted"))
        send.saves = ()

    # A send or save waits for the loads that fill its blocks, and fails with them. The client only
    # finds those pairs. _daemon/clients/pending_loads.py describes the whole mechanism.

    def post_read(
        self, reader: TransferState, call: messages.Send | messages.Save | messages.Extend
    ) -> None:
        """Tells the daemon of blocks to read, and of the loads that are filling them."""
        pending = self.pending_loads
        if pending and (loads := _loads_of(pending, [call.blocks, *call.more_blocks])):
            call.loads = [load.handle for load in loads if not load.ended]
            self._follow(reader, loads)
        self.connection.post(call)
        if reader.loads:
            self._fail_with(reader, reader.loads)

    def open_load(self, load: TransferState, public: object, keys: bytes, after: int) -> None:
        """Tells the daemon of blocks to fill, and of their open readers. Raises ValueError if
        another load is filling some."""
        table, *others = load.tables
        for other in _loads_of(self.pending_loads, load.tables):
            if not self.poll(other):
                raise ValueError(f"some of these blocks are still being filled, by {other.id}")
        blocks = set(_blocks_in(load.tables))
        self.pending_loads.update(dict.fromkeys(blocks, load))
        readers = sorted(self.expect_loads().of(blocks), key=lambda reader: reader.handle)
        if self.open(load, public, empty=not blocks):
            for reader in readers:
                self.control_table.expect_load(reader.entry)
            call = keys, table, load.timeout, after, [r.handle for r in readers], load.first_block
            self.connection.post(messages.Load(load.handle, load.entry, *call, others))
        for reader in readers:
            self._follow(reader, [load])
            self._fail_with(reader, reader.loads)

    def _follow(self, reader: TransferState, loads: list[TransferState]) -> None:
        """If one has failed, nothing is read from now on, even before `_fail_with` is called."""
        for load in loads:
            reader.loads.append(load)
            if load.failure is not None:
                if not self.connection.inherited:  # the control table is the parent's too
                    self.control_table.revoke(reader.entry)
            elif reader.waits:
                self.begin_wait(load, len(reader.shape.layers))

    def _fail_with(self, reader: TransferState, loads: list[TransferState]) -> None:
        for load in loads:
            if load.failure is not None:
                self.abort(reader, failed_load(load.failure, load.id))

    def end_was_seen(self, state: TransferState) -> None:
        if state.kind == "load":
            for block in _blocks_in(state.tables):
                if self.pending_loads.get(block) is state:
                    del self.pending_loads[block]
            state.tables = [[]]

    # A copy that the engine is blocked on is never gated, so the daemon hears of waits.

    def begin_wait(self, state: TransferState, layers: int) -> None:
        if not state.waits:
            for load in state.loads:
                self.begin_wait(load, len(state.shape.layers))
        state.waits.append(layers)
        self._show_waits(state)

    def give_up_wait(self, state: TransferState, layers: int) -> None:
        state.waits.remove(layers)
        self._show_waits(state)
        if not state.waits:
            for load in state.loads:
                if len(state.shape.layers) in load.waits:
                    self.give_up_wait(load, len(state.shape.layers))

    def _show_waits(self, state: TransferState) -> None:
        if not state.ended:
            self.control_table.await_layers(state.entry, max(state.waits, default=0))
            if self.device_progress is not None:
                self.device_progress.nudge()

    # Ending.

    def poll(self, state: TransferState) -> bool:
        """Whether it has ended. The control table shows a receive's success before any message."""
        if not (state.ended or state.wants_payload) and self.control_table.complete(state.entry):
            self._end(state, None)
        elif state in self._draining and not self._device_copier_writes(state):
            self._end(state, state.failure)
            self.control_table.announce_end(state.entry)
        return state.ended

    def abort(self, state: TransferState, failure: Failure) -> None:
        """Ends it now, unless the daemon or the device copier is in the middle of a write.

        A read that is under way does not matter, since the daemon will discard it.
        """
        if self.connection.inherited or self.poll(state):
            return
        daemon_copies = not self.control_table.revoke(state.entry)
        if state.failure is None:
            state.failure = failure
            self.connection.post(messages.Cancel(state.handle, failure))
        if state.reads or not daemon_copies or self.device_copier is not None:
            self._end_fenced(state, state.failure)

    def abort_all(self, failure: Failure) -> None:
        for state in list(self._open):
            self.abort(state, failure)

    def release(self, handle: int, failure: Failure | None, payload: bytes | None = None) -> None:
        """The daemon has let go of this transfer."""
        state = self._posted.get(handle)
        if state is None:
            return
        self.control_table.revoke(state.entry)  # a daemon on the same host may still be reading
        if not state.ended:
            state.payload = payload
            self._end_fenced(state, failure and (state.failure or failure))
        del self._posted[handle]
        if state.ended:
            self._free_entries.append(state.entry)

    def release_all(self, failure: Failure) -> None:
        for handle in list(self._posted):
            self.release(handle, failure)

    def take_finished(self) -> list[Any]:
        for state in [*self.awaited, *self._draining]:
            self.poll(state)
        finished = []
        while self._finished:
            state, public = self._finished.popleft()
            self.end_was_seen(state)
            finished.append(public)
        return finished

    def expire(self, now: float) -> float:
        """Enforces hard timeouts here too, as the daemon may be frozen. Returns the next one."""
        for state in list(self._draining):
            self.poll(state)
        if now >= self._next_deadline:
            for state in [s for s in self._open if s.deadline <= now]:
                self.abort(state, timed_out(state.timeout or 0.0))
            later = (s.deadline for s in self._open if s.deadline > now)
            self._next_deadline = max(min(later, default=math.inf), now + 0.005)
        return self._next_deadline

    def _device_copier_writes(self, state: TransferState) -> bool:
        copier = self.device_copier
        return not state.reads and copier is not None and copier.writes(state.entry)

    def _end_fenced(self, state: TransferState, failure: Failure | None) -> None:
        """Call when the lease is revoked and the daemon writes no more."""
        awaited = state in self.awaited
        if not self.poll(state):
            if failure is not None and self._device_copier_writes(state):
                state.failure = failure
                self._draining.add(state)  # the device copier wakes its waiters
            else:
                self._end(state, failure)
        if awaited:
            self.control_table.announce_end(state.entry)

    def _end(self, state: TransferState, failure: Failure | None) -> None:
        state.failure = failure
        state.ended = True
        if state.reads:  # `finished()` may keep it for long, so it keeps only what `restart` needs
            if state.kind == "send":
                state.first_blocks = array.array("i", state.tables[0][:_BLOCKS_KEPT])
            else:
                del (in_slot := self._open_saves[state.slot])[state]
                if not in_slot:
                    del self._open_saves[state.slot]
            if self._readers is not None:
                self._readers.remove(state, _blocks_in(state.tables))
            if state.saves:
                state.saves = [save for save in state.saves if not save.ended]
            state.tables, state.loads = [[]], []
            self.release_slot(state)
        elif failure is None:
            self.end_was_seen(state)
        if self._requests.get(state.id) is state:
            del self._requests[state.id]
        self.awaited.discard(state)
        self._draining.discard(state)
        if state.handle and state.handle not in self._posted:
            self._free_entries.append(state.entry)
        self._finished.append((state, self._open.pop(state)))


def _blocks_in(tables: Tables) -> Sequence[int]:
    """Each group has its own numbers, so those of a later group are moved up."""
    if len(tables) == 1:
        return tables[0]
    step = limits.CACHE_BLOCKS_MAX
    return [group * step + block for group, table in enumerate(tables) for block in table]


def _loads_of(pending_loads: PendingLoads, tables: Tables) -> list[TransferState]:
    if not pending_loads:
        return []
    loads = dict.fromkeys(map(pending_loads.get, _blocks_in(tables)))
    return [load for load in loads if load is not None]


def _may_share_blocks(send: TransferState, save: TransferState) -> bool:
    """In doubt they do: a cancelled save is only a miss."""
    if not send.ended:
        return not set(_blocks_in(send.tables)).isdisjoint(_blocks_in(save.tables))
    if len(save.tables) > 1:
        return True
    beyond = save.first_block >= len(send.first_blocks) == _BLOCKS_KEPT
    return beyond or not set(send.first_blocks).isdisjoint(save.tables[0])
