"""What the parts of one daemon have in common."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kvxferd import _native
from kvxferd._core import messages
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.lifecycle import Life, Patience
from kvxferd._core.party import Party
from kvxferd._daemon import logs
from kvxferd._daemon.config import Config
from kvxferd._daemon.metrics import Metrics

_POPULATE_BYTES = 32 << 20


class Node:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.patience = Patience(config.stall_timeout_seconds, config.wait_timeout_seconds)
        self.hub = _native.Hub(config.send_rate_bytes_per_second)
        self.workers = _native.Workers(config.data_threads)
        self.metrics = Metrics()
        self.ids = itertools.count(1)  # of transfers, links and residents; none is used twice


@dataclass(eq=False)
class Resident:
    """An attached rank whose pool is mapped."""

    id: int
    party: Party
    pool: _native.Pool
    read_only_fds: list[int]  # of the pool and the board, for daemons on this host
    tell: Callable[[messages.Message], None]
    transfers: dict[int, int] = field(default_factory=dict)  # its handle for each, and our id


@dataclass(eq=False)
class Holding:
    """The blocks that one transfer holds, and whose they are."""

    resident: Resident
    handle: int
    blocks: int

    def release(self, node: Node, direction: str, life: Life, failure: Failure | None) -> None:
        """Call behind the fence."""
        del self.resident.transfers[self.handle]
        self.resident.tell(messages.Ended(self.handle, failure))
        node.metrics.count_end(direction, failure)
        if failure is not None:
            log = logs.debug if failure.reason is Reason.CANCELLED else logs.warning
            log(
                f"{direction} failed",
                request=life.request,
                model=life.party.model,
                reason=failure.reason.value,
                detail=failure.detail,
                seconds=round(time.monotonic() - life.opened_at, 3),
            )


async def populate(memory: _native.Pool | _native.Share) -> None:
    """Fills in the page tables in the background, so that first transfers take no page faults."""
    loop = asyncio.get_running_loop()
    for offset in range(0, memory.size, _POPULATE_BYTES):
        await loop.run_in_executor(None, memory.populate, offset, _POPULATE_BYTES)
