"""How transfers have ended: for the log, the metrics, `kvxferd status` and `doctor`."""

import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import overview, pattern
from kvxferd._daemon.ranks.attached_rank import Transfer
from kvxferd._daemon.runtime import logs

_BUCKET_SECONDS = 10
_BUCKETS = overview.RECENT_SECONDS // _BUCKET_SECONDS
_ROUTINE = (Reason.CANCELLED, Reason.EVICTED, Reason.POOL_FULL)


class _RecentCount:
    """Of the last RECENT_SECONDS, to within one bucket."""

    def __init__(self) -> None:
        self._buckets: deque[list[int]] = deque(maxlen=_BUCKETS)  # each its number and count

    def add(self, now: float) -> None:
        number = int(now // _BUCKET_SECONDS)
        if not self._buckets or self._buckets[-1][0] != number:
            self._buckets.append([number, 0])
        self._buckets[-1][1] += 1

    def total(self, now: float) -> int:
        expired = now // _BUCKET_SECONDS - _BUCKETS
        return sum(count for number, count in self._buckets if number > expired)


@dataclass
class _Cause:
    """One reason in one direction, with the latest such failure."""

    count: _RecentCount = field(default_factory=_RecentCount)
    at: float = 0.0
    model: str = ""
    detail: str = ""


class Outcomes:
    """It has one entry for each direction and reason, however many transfers fail."""

    def __init__(self) -> None:
        self.totals = Counter[tuple[str, Reason | None]]()  # since the start
        self._causes: dict[tuple[str, Reason], _Cause] = defaultdict(_Cause)
        self._successes: dict[str, _RecentCount] = defaultdict(_RecentCount)
        self._succeeded_at: dict[str, float] = {}

    def count(self, transfer: Transfer, failure: Failure | None) -> None:
        record, direction = transfer.record, transfer.direction
        # One of no tokens only releases or probes the other side, as for a rejected request.
        if record.tokens or (failure is not None and failure.reason is not Reason.CANCELLED):
            self.totals[direction, failure.reason if failure else None] += 1
            self.remember(direction, record.rank_desc.model, failure)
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

    def remember(self, direction: str, model: str, failure: Failure | None) -> None:
        """Among the recent outcomes only."""
        if model == pattern.MODEL:  # the doctor's own transfers would hide what it looks for
            return
        now = time.monotonic()
        if failure is None:
            self._successes[direction].add(now)
            self._succeeded_at[direction] = now
        else:
            cause = self._causes[direction, failure.reason]
            cause.count.add(now)
            cause.at, cause.model, cause.detail = now, model, failure.detail

    def failures(self) -> list[overview.RecentFailure]:
        """The most frequent first."""
        now, found = time.monotonic(), []
        for (direction, reason), cause in self._causes.items():
            served = "send" if direction == "fetch" else direction  # a fetch succeeds as a send
            if count := cause.count.total(now):
                found.append(
                    overview.RecentFailure(
                        direction=direction,
                        reason=reason.value,
                        count=count,
                        successes=self._successes[served].total(now),
                        succeeded_since=self._succeeded_at.get(served, 0.0) > cause.at,
                        age_seconds=round(now - cause.at, 3),
                        model=cause.model,
                        detail=cause.detail,
                    )
                )
        return sorted(found, key=lambda failure: -failure.count)
