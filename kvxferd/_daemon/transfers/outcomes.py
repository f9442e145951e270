"""How transfers have ended: for the log, the metrics, `kvxferd status` and `doctor`."""

import time
from collections import defaultdict, deque
from typing import NamedTuple

from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import overview, pattern
from kvxferd._daemon.ranks.attached_rank import Transfer
from kvxferd._daemon.runtime import logs

_SAMPLE_SECONDS = 10
_ROUTINE = (Reason.CANCELLED, Reason.EVICTED, Reason.POOL_FULL)

_Outcome = tuple[str, Reason | None]  # a direction, and None for success


class _Latest(NamedTuple):
    """The latest failure of one reason in one direction."""

    at: float
    model: str
    detail: str
    successes: int  # since the start, by then


class Outcomes:
    """It has one entry for each direction and reason, however many transfers fail.

    A success only adds to its count. What is recent follows from earlier samples of the counts.
    """

    def __init__(self) -> None:
        self._counts = defaultdict[_Outcome, int](int)  # since the start
        # Apart, since the doctor's own transfers would hide what it looks for.
        self._of_pattern = defaultdict[_Outcome, int](int)
        self._latest: dict[tuple[str, Reason], _Latest] = {}
        self._samples = deque([(time.monotonic(), dict(self._counts))])  # of the recent time

    def total(self, direction: str, reason: Reason | None) -> int:
        return self._counts[direction, reason] + self._of_pattern[direction, reason]

    def count(self, transfer: Transfer, failure: Failure | None) -> None:
        record, direction = transfer.record, transfer.direction
        # One of no tokens only releases or probes the other side, as for a rejected request.
        if record.tokens or (failure is not None and failure.reason is not Reason.CANCELLED):
            self.add(direction, record.rank_desc.model, failure)
        if failure is not None:
            log = logs.debug if failure.reason in _ROUTINE else logs.warning
            log(
                f"{direction} failed",
                **({"request": record.request} if record.request else {}),
                model=record.rank_desc.model,
                reason=failure.reason.value,
                detail=failure.detail,
                seconds=round(time.monotonic() - record.opened_at, 3),
            )

    def add(self, direction: str, model: str, failure: Failure | None) -> None:
        counts = self._of_pattern if model == pattern.MODEL else self._counts
        counts[direction, failure.reason if failure else None] += 1
        if failure is not None and counts is self._counts:
            successes = counts[_success_of(direction)]
            latest = _Latest(time.monotonic(), model, failure.detail, successes)
            self._latest[direction, failure.reason] = latest

    def tick(self, now: float) -> None:
        if now >= self._samples[-1][0] + _SAMPLE_SECONDS:
            self._samples.append((now, dict(self._counts)))
        # By the next one's age, or the first sample after a pause would hide what came with it.
        oldest = now - overview.RECENT_SECONDS + _SAMPLE_SECONDS
        while len(self._samples) > 1 and self._samples[1][0] <= oldest:
            self._samples.popleft()

    def failures(self) -> list[overview.RecentFailure]:
        """Those of the last RECENT_SECONDS, to within one sample. The most frequent first."""
        now, found = time.monotonic(), []
        for (direction, reason), latest in self._latest.items():
            success = _success_of(direction)
            if count := self._recent((direction, reason)):
                found.append(
                    overview.RecentFailure(
                        direction=direction,
                        reason=reason.value,
                        count=count,
                        successes=self._recent(success),
                        succeeded_since=self._counts[success] > latest.successes,
                        age_seconds=round(now - latest.at, 3),
                        model=latest.model,
                        detail=latest.detail,
                    )
                )
        return sorted(found, key=lambda failure: -failure.count)

    def _recent(self, outcome: _Outcome) -> int:
        return self._counts[outcome] - self._samples[0][1].get(outcome, 0)


def _success_of(direction: str) -> _Outcome:
    return "send" if direction == "fetch" else direction, None  # a fetch succeeds as a send
