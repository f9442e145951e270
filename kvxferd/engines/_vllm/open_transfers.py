"""The scheduler's record of the transfers that workers have open, and of the blocks that they read.

A reader takes a reference of its own on each block. So whatever becomes of its request, be it
finished, preempted or past a window, vLLM cannot reuse the block until every rank has let go.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from kvxferd.engines._vllm import metadata


@dataclass
class _Entry:
    ranks_left: int
    ended: Callable[[bool], None] | None
    blocks: list[Any] = field(default_factory=list)
    failed: bool = False


class OpenTransfers:
    def __init__(self, block_pool: Any, ranks: int) -> None:
        self._block_pool = block_pool
        self._ranks = ranks
        self._numbers = itertools.count()
        self._open: dict[int, _Entry] = {}
        self._calls: list[metadata.Call] = []
        self._new_sends: dict[int, tuple[int, metadata.Send]] = {}  # with their places in `_calls`
        self._early: set[int] = set()  # sends whose requests have yet to run, or to run again

    def __bool__(self) -> bool:
        """Whether the engine must keep stepping. A queued request's send does not make it, or vLLM
        could not pause with requests in its queue."""
        return bool(self._calls) or len(self._open) > len(self._early)

    def __contains__(self, number: int) -> bool:
        return number in self._open

    def new_slot(self) -> int:
        return next(self._numbers) % (1 << 31)  # the most that the client takes

    def open(self, ended: Callable[[bool], None] | None = None, early: bool = False) -> int:
        """The number for the call that opens a transfer. `ended` hears whether it succeeded."""
        self._open[number := next(self._numbers)] = _Entry(self._ranks, ended)
        if early:
            self._early.add(number)
        return number

    def call(self, call: metadata.Call) -> None:
        """A send's first blocks go with it if it is still here, which saves each rank a call."""
        if (number := call.number) not in self._open:
            return
        at, send = self._new_sends.pop(number, (0, None))
        if send is not None and isinstance(call, metadata.Extend):
            self._calls[at] = metadata.Send(*send[:-1], call.blocks)
        else:
            self._calls.append(call)
        if isinstance(call, metadata.Send):
            self._new_sends[number] = len(self._calls) - 1, call
        elif isinstance(call, metadata.Restart):
            self._early.add(number)
        else:
            self._early.discard(number)

    def hold(self, number: int, block_ids: Iterable[int]) -> None:
        self._early.discard(number)
        if entry := self._open.get(number):
            entry.blocks = [self._block_pool.blocks[id] for id in block_ids]
            self._block_pool.touch(entry.blocks)

    def release(self, number: int) -> None:
        """Undoes `hold`, once no worker can read the blocks."""
        if entry := self._open.get(number):
            self._block_pool.free_blocks(reversed(entry.blocks))  # a tail is evicted first
            entry.blocks = []

    def take_calls(self) -> list[metadata.Call]:
        calls, self._calls = self._calls, []
        self._new_sends.clear()
        return calls

    def update(self, report: metadata.WorkerMetadata) -> dict[int, bool]:
        """The transfers that have now ended on every rank, and whether each succeeded on all."""
        outcomes = {}
        for number, ranks in report.ended.items():
            entry = self._open[number]
            entry.ranks_left -= ranks
            entry.failed |= number in report.failed
            if not entry.ranks_left:
                self.release(number)
                del self._open[number]
                self._early.discard(number)
                outcomes[number] = not entry.failed
                if entry.ended is not None:
                    entry.ended(not entry.failed)
        return outcomes
