"""What becomes of a staged rank's transfers when its device copier pauses, goes on, or fails.

Frames for a paused device copier are dropped, so that its links stay free, and are asked for again
afterwards.
"""

import weakref
from collections.abc import Iterator

from kvxferd import _native
from kvxferd._core.errors import Failure, Reason
from kvxferd._daemon.ranks.attached_rank import AttachedRank, Transfer
from kvxferd._daemon.transfers.receives import Incoming, Receives
from kvxferd._daemon.transfers.sends import Outgoing

_Repeats = list[tuple[int, int, int, list[tuple[int, int, int]]]]


class DeviceCopiers:
    def __init__(self, receives: Receives, stall_seconds: float, heartbeat_seconds: float) -> None:
        self._receives = receives
        self._stall_seconds, self._reassure_seconds = stall_seconds, heartbeat_seconds / 3
        self._failing: set[AttachedRank] = set()
        self._reassured_at = weakref.WeakKeyDictionary[AttachedRank, float]()

    def check(self, attached: AttachedRank, now: float) -> None:
        copying, stall = attached.thread.copying(), self._stall_seconds
        if copying.fault is not None:
            if attached not in self._failing:
                self._failing.add(attached)
                failure = Failure(Reason.DEVICE, copying.fault.decode(errors="replace"))
                attached.cancel_in_turns(failure, lambda: self._failing.remove(attached))
            return
        silence = copying.to_device_silence
        for seconds, waits in (silence, _waits_to_write), (copying.to_host_silence, _waits_to_read):
            for transfer in list(attached.transfers.values()) if seconds >= stall else ():
                record = transfer.record  # its own timeout replaces the config's limits
                due = record.open and record.timeout is None and record.opened_at <= now - stall
                if due and waits(transfer):
                    transfer.cancel(_silent(seconds))
        # This daemon judges its own rank's device. The sources must not end their links meanwhile.
        slow = copying.paused or silence >= self._reassure_seconds
        if slow and now >= self._reassured_at.get(attached, 0.0) + self._reassure_seconds:
            self._reassured_at[attached] = now
            for id, stream in _incoming(attached):
                self._ask(id, stream.last_bytes())

    def ask_again_if_resumed(self, attached: AttachedRank) -> None:
        if attached.thread.take_resumed():
            for id, stream in _incoming(attached):
                self._ask(id, stream.take_dropped())

    def _ask(self, id: int, repeats: _Repeats) -> None:
        for link, stream, attempt, gaps in repeats:
            if source := self._receives.links.get(link):  # or it is lost, and they are ending
                source.ask_again(id, stream, attempt, gaps)


def _incoming(attached: AttachedRank) -> Iterator[tuple[int, _native.Inbound]]:
    for transfer in list(attached.transfers.values()):
        if isinstance(transfer, Incoming) and transfer.record.open and transfer.stream is not None:
            yield transfer.record.id, transfer.stream


def _waits_to_write(transfer: Transfer) -> bool:
    stream = transfer.stream
    return transfer.direction == "load" or (
        isinstance(stream, _native.Inbound) and stream.obstacle()[0]
    )


def _waits_to_read(transfer: Transfer) -> bool:
    streams = [transfer.stream]
    if isinstance(transfer, Outgoing):
        streams = [branch.stream for branch in transfer.branches.values()]
    return any(isinstance(s, _native.Outbound) and s.obstacle()[0] == "staging" for s in streams)


def _silent(seconds: float) -> Failure:
    return Failure(Reason.DEVICE, f"no device copy has finished for {seconds * 1000:.0f} ms")
