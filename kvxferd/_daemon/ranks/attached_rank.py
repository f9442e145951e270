"""An attached rank that has a cache, and what each of its transfers holds."""

import asyncio
import contextlib
import heapq
import itertools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from kvxferd import _native
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.framing import Message
from kvxferd._core.transfer.lifecycle import Life
from kvxferd._daemon.node import Node
from kvxferd._daemon.ranks.loads import Loads
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.affinity import threads_on

# How many of one rank's transfers are started or ended before the event loop serves others.
CALLS_PER_TURN = 128
_POPULATE_BYTES = 32 << 20
_ROUTINE = (Reason.CANCELLED, Reason.EVICTED, Reason.POOL_FULL)


class AttachedRank:
    def __init__(
        self,
        node: Node,
        rank_desc: RankDescriptor,
        uid: int,
        pool: _native.Pool,
        device_progress: _native.DeviceProgress,
        ring: _native.Ring | None,
        read_only_fds: list[int],
        tell: Callable[[Message], None],
    ) -> None:
        self.id = next(node.ids)
        self.rank_desc = rank_desc
        self.uid = uid
        self.device_progress = device_progress
        self.staged = ring is not None
        self.read_only_fds = (
            read_only_fds  # of a mapped pool and the control table, for daemons on this host
        )
        self.tell = tell
        self.transfers: dict[int, int] = {}  # its handle for each, and our id
        self.loads = Loads()
        self.native = _native.AttachedRank(
            node.data_plane, self.id, pool, device_progress, node.gate_rules, ring
        )
        with threads_on(node.cpus):
            self.scheduler = _native.RankThread(self.native)
        self.on_resumed: Callable[[AttachedRank], None] = lambda _: (
            None
        )  # after a device copier's pause
        self.sources_reassured_at = 0.0
        self._deferred: list[tuple[int, int, Callable[[], None]]] = []  # a heap, by mark
        self._order = itertools.count()

    def after(self, mark: int, action: Callable[[], None]) -> None:
        if self.device_progress.has_passed(mark):
            action()
        else:
            heapq.heappush(self._deferred, (mark, next(self._order), action))
            self.scheduler.watch(self._deferred[0][0])

    def catch_up(self) -> None:
        """The device has got further. Does what waited for that."""
        for _ in range(CALLS_PER_TURN):
            if not self._deferred or not self.device_progress.has_passed(self._deferred[0][0]):
                break
            heapq.heappop(self._deferred)[2]()
        if self._deferred:
            self.scheduler.watch(self._deferred[0][0])
        if self.scheduler.take_resumed():
            self.on_resumed(self)

    @property
    def deferred_count(self) -> int:
        return len(self._deferred)

    def close(self) -> None:
        """Call when its transfers have ended."""
        self._deferred.clear()
        self.scheduler.close()


@dataclass(eq=False)
class Holding:
    """The blocks that one transfer holds, and whose they are."""

    attached: AttachedRank
    handle: int
    blocks: int

    def release(self, node: Node, direction: str, life: Life, failure: Failure | None) -> None:
        """Call behind the fence."""
        del self.attached.transfers[self.handle]
        self.attached.tell(messages.Ended(self.handle, failure))
        # One of no tokens only releases or probes the other side, as for a rejected request.
        if life.tokens or (failure is not None and failure.reason is not Reason.CANCELLED):
            node.metrics.count_end(direction, failure)
            node.outcomes.note(direction, life.rank_desc.model, failure)
        if failure is not None:
            log = logs.debug if failure.reason in _ROUTINE else logs.warning
            log(
                f"{direction} failed",
                **({"request": life.request} if life.request else {}),
                model=life.rank_desc.model,
                reason=failure.reason.value,
                detail=failure.detail,
                seconds=round(time.monotonic() - life.opened_at, 3),
            )


async def populate(memory: _native.Pool | _native.Ring | _native.Share) -> None:
    """Fills in the page tables in the background, so that first transfers take no page faults."""
    loop = asyncio.get_running_loop()
    known = weakref.ref(memory)  # the executor keeps a call for which it could start no thread

    def fill_in(offset: int) -> None:
        if found := known():
            found.populate(offset, _POPULATE_BYTES)

    with contextlib.suppress(RuntimeError):  # that costs only speed
        for offset in range(0, memory.size, _POPULATE_BYTES):
            await loop.run_in_executor(None, fill_in, offset)
