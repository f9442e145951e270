"""An attached rank that has a cache, and its open transfers."""

import asyncio
import heapq
import itertools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.layout.rank_descriptor import RankDescriptor, title_of
from kvxferd._core.protocol.client import Ended, Fallback
from kvxferd._core.protocol.framing import Message, ProtocolError
from kvxferd._core.transfer.lifecycle import Record, TransferRecord, in_turns
from kvxferd._daemon.ranks.direct import DirectEnd
from kvxferd._daemon.runtime import logs


class RankMemory(NamedTuple):
    """What a rank shares with the daemon."""

    cache: _native.KvCache
    device_progress: _native.DeviceProgress
    ring: _native.Ring | None  # if its cache is staged
    read_only_fds: list[int]  # of a mapped cache and the control table, for daemons on this host


class Transfer(Record):
    """An open send, receive, save or load: its state, and what it holds of its rank."""

    direction: ClassVar[str]

    record: TransferRecord
    attached: "AttachedRank"
    handle: int  # by which the client names it
    blocks: int
    cancel: Callable[[Failure], None]  # does nothing once it has ended
    stream: _native.Outbound | _native.Inbound | None

    def release(self, failure: Failure | None, payload: bytes | None = None) -> None:
        """Gives the blocks back to the engine. Call it behind the fence."""
        del self.attached.transfers[self.handle]
        self.attached.tell(Ended(self.handle, failure, payload))


class AttachedRank:
    def __init__(
        self,
        data_plane: _native.DataPlane,
        gate_rules: _native.GateRules,
        id: int,
        rank_desc: RankDescriptor,
        uid: int,
        memory: RankMemory,
        tell: Callable[[Message], None],
    ) -> None:
        self.id = id
        self.rank_desc = rank_desc
        self.uid = uid
        self.tell = tell
        self.device_progress = memory.device_progress
        self.staged = memory.ring is not None
        self.read_only_fds = memory.read_only_fds
        self.transfers: dict[int, Transfer] = {}  # by handle
        self.fallbacks: list[Fallback] = []
        self.direct: DirectEnd | None = None
        self.native = _native.AttachedRank(
            data_plane, id, memory.cache, memory.device_progress, gate_rules, memory.ring
        )
        self.outbound = _native.OutboundTable(self.native)
        self.thread = _native.RankThread(self.native)
        self.deferred: list[tuple[int, int, Callable[[], None]]] = []  # a heap; see `after`
        self._arrivals = itertools.count()

    @property
    def why_not_direct(self) -> str:
        if not self.staged:
            return "its cache is mapped"
        causes = (fallback.cause for fallback in self.fallbacks if fallback.feature == "direct")
        return next(causes, "it is still starting it, or its kvxferd is too old")

    def set_fallbacks(self, fallbacks: list[Fallback]) -> None:
        rank = title_of(self.rank_desc)
        for new in fallbacks:
            if new not in self.fallbacks:
                fields = {"feature": new.feature, "detail": new.cause, "fix": new.fix}
                logs.warning("a rank goes without a feature", rank=rank, **fields)
        self.fallbacks = fallbacks

    def has_passed(self, sequence: int) -> bool:
        """Whether the device progress has. Calls on a mapped cache all name 0."""
        return not sequence or self.device_progress.has_passed(sequence)

    def after(self, sequence: int, action: Callable[[], None]) -> None:
        """Acts once the device progress has passed that sequence number, which may be now.

        Raises ProtocolError if too much waits already."""
        if self.has_passed(sequence):
            action()
        elif len(self.deferred) >= limits.DEFERRED_CALLS_MAX:
            raise ProtocolError(
                f"at most {limits.DEFERRED_CALLS_MAX} calls may wait for the device"
            )
        else:
            heapq.heappush(self.deferred, (sequence, next(self._arrivals), action))
            self.thread.watch(self.deferred[0][0])

    def catch_up(self) -> None:
        """The device has got further. Does what waited for that."""
        for _ in range(limits.TRANSFERS_PER_TURN):
            if not self.deferred or not self.has_passed(self.deferred[0][0]):
                break
            heapq.heappop(self.deferred)[2]()
        if self.deferred:
            self.thread.watch(self.deferred[0][0])

    def cancel_in_turns(self, failure: Failure, then: Callable[[], None]) -> None:
        """Calls `then` when those that are open now have ended, which may be at once."""
        soon = asyncio.get_running_loop().call_soon
        in_turns(list(self.transfers), lambda handle: self.cancel(handle, failure), soon, then)

    def cancel(self, handle: int, failure: Failure) -> None:
        if transfer := self.transfers.get(handle):
            transfer.cancel(failure)

    def close(self, failure: Failure) -> None:
        for handle in list(self.transfers):
            self.cancel(handle, failure)
        self.deferred.clear()
        self.thread.close()
