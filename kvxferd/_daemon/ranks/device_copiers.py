"""What becomes of a staged rank's transfers when its device copier pauses, goes on, or fails.

Frames for a paused device copier are dropped, so that its links stay free, and asked for again
afterwards.
"""

import time
from collections.abc import Iterator

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import peer as messages
from kvxferd._core.transfer.lifecycle import Life
from kvxferd._daemon.node import Node
from kvxferd._daemon.prefix.pool import PrefixPool
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.ranks.calls import Calls
from kvxferd._daemon.ranks.endings import end_in_turns
from kvxferd._daemon.transfers.receives import Receives
from kvxferd._daemon.transfers.sends import Sends

# A source before protocol 3 cannot send a frame again, so its data connection waits, for this long
# at most.
_HOLD_UP_SECONDS = 2.0

_Repeats = list[tuple[int, int, int, list[tuple[int, int, int]]]]


class DeviceCopiers:
    def __init__(self, node: Node, sends: Sends, receives: Receives, pool: PrefixPool) -> None:
        self._node = node
        self._sends = sends
        self._receives = receives
        self._pool = pool
        self._failing: set[Calls] = set()

    def check(self, calls: Calls) -> None:
        attached, now = calls.attached, time.monotonic()
        copying, stall = attached.scheduler.copying(), self._node.timeouts.stall_seconds
        if copying.fault is not None:
            self._fail(calls, Failure(Reason.DEVICE, copying.fault.decode(errors="replace")))
            return
        silence = copying.to_device_silence
        held_up = copying.paused and copying.holds_up_a_data_connection
        if held_up and silence >= min(_HOLD_UP_SECONDS, stall / 2):
            for id, _ in self._incoming(attached):
                self._receives.table.settle(id, _silent(silence))
        if silence >= stall:
            self._end_writes(attached, now - stall, _silent(silence))
        if copying.to_host_silence >= stall:
            self._end_reads(attached, now - stall, _silent(copying.to_host_silence))
        # This daemon judges its own rank's device. The sources must not end their links meanwhile.
        interval = self._node.heartbeat_seconds / 3
        if (copying.paused or silence >= interval) and (
            now >= attached.sources_reassured_at + interval
        ):
            attached.sources_reassured_at = now
            for id, stream in self._incoming(attached):
                self._ask(id, stream.last_bytes())

    def ask_again(self, attached: AttachedRank) -> None:
        for id, stream in self._incoming(attached):
            self._ask(id, stream.take_dropped())

    def _fail(self, calls: Calls, failure: Failure) -> None:
        if calls not in self._failing:
            self._failing.add(calls)
            end_in_turns(calls, failure, lambda: self._failing.remove(calls))

    def _ask(self, id: int, repeats: _Repeats) -> None:
        step = limits.GAPS_PER_MESSAGE_MAX
        for link, stream, attempt, gaps in repeats:
            for at in range(0, len(gaps) or 1, step):
                missing = messages.Missing(id, stream, attempt, gaps[at : at + step])
                self._receives.tell(link, missing)

    def _incoming(self, attached: AttachedRank) -> Iterator[tuple[int, _native.Inbound]]:
        for id in list(attached.transfers.values()):
            if (held := self._receives.holdings.get(id)) and held.stream is not None:
                yield id, held.stream

    def _end_writes(self, attached: AttachedRank, opened_by: float, failure: Failure) -> None:
        for id, stream in self._incoming(attached):
            if _is_due(self._receives.table.receives[id], opened_by) and stream.obstacle()[0]:
                self._receives.table.settle(id, failure)
        for id in list(attached.transfers.values()):
            job = self._pool.jobs.get(id)
            if job and job.direction == "load" and _is_due(job.life, opened_by):
                self._pool.end(id, failure)

    def _end_reads(self, attached: AttachedRank, opened_by: float, failure: Failure) -> None:
        for id in list(attached.transfers.values()):
            if held := self._sends.holdings.get(id):
                due = _is_due(self._sends.table.sends[id], opened_by)
                if due and any(_waits_to_be_read(leg.stream) for leg in held.legs.values()):
                    self._sends.cancel(id, failure)
            elif (job := self._pool.jobs.get(id)) and (
                _is_due(job.life, opened_by) and _waits_to_be_read(job.stream)
            ):
                self._pool.end(id, failure)


def _is_due(life: Life, opened_by: float) -> bool:
    """A transfer's own timeout replaces the config's limits."""
    return life.timeout is None and life.opened_at <= opened_by


def _waits_to_be_read(stream: _native.Outbound | _native.Inbound | None) -> bool:
    return isinstance(stream, _native.Outbound) and stream.obstacle()[0] == "staging"


def _silent(seconds: float) -> Failure:
    return Failure(Reason.DEVICE, f"no device copy has finished for {seconds * 1000:.0f} ms")
