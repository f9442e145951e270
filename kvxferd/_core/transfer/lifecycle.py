"""A transfer's states and deadlines, the same for a send, a receive, a save and a load."""

from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple, TypeVar

from msgspec import Struct

from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.rank_descriptor import RankDescriptor

_T = TypeVar("_T")


class State(IntEnum):
    ALONE = auto()  # no rank of the other side is known to take these bytes
    PAIRED = auto()
    SUCCEEDED = auto()
    FAILED = auto()


class Event(IntEnum):
    PAIR = auto()
    RESTART = auto()
    COMPLETE = auto()
    FAIL = auto()


# Nothing leads out of SUCCEEDED or FAILED, so a transfer ends once. Both are entered only behind
# the fence: see the `end` effect of each table.
_TRANSITIONS = {
    (State.ALONE, Event.PAIR): State.PAIRED,
    (State.ALONE, Event.RESTART): State.ALONE,
    (State.ALONE, Event.COMPLETE): State.SUCCEEDED,  # nobody needed this rank's bytes
    (State.ALONE, Event.FAIL): State.FAILED,
    (State.PAIRED, Event.PAIR): State.PAIRED,  # with a further rank
    (State.PAIRED, Event.RESTART): State.ALONE,
    (State.PAIRED, Event.COMPLETE): State.SUCCEEDED,
    (State.PAIRED, Event.FAIL): State.FAILED,
}
_OPEN = State.ALONE, State.PAIRED


class Timeouts(NamedTuple):
    stall_seconds: float
    wait_seconds: float


class Progress(NamedTuple):
    ready: bool  # there are bytes that should be moving
    at: float  # when the transfer last got anywhere
    drained: bool = False  # every byte is on its way


class Record(Struct, eq=False):
    """Each request makes a dozen of these. A Struct is made in C, and a dataclass in Python."""


class TransferRecord(Record, kw_only=True):
    id: int
    rank_desc: RankDescriptor
    request: str = ""  # a save or a load has none
    tokens: int
    tag: bytes | None = None
    opened_at: float
    timeout: float | None
    inputs: dict[str, bytes] | None = None
    state: State = State.ALONE
    check_at: float = 0.0  # no deadline can pass before this

    @property
    def open(self) -> bool:
        return self.state in _OPEN

    def advance(self, event: Event) -> None:
        try:
            self.state = _TRANSITIONS[self.state, event]
        except KeyError:
            raise AssertionError(f"{event.name} in state {self.state.name}") from None

    def start_clock(self, timeouts: Timeouts) -> None:
        self.check_at = self.opened_at + (min(timeouts) if self.timeout is None else self.timeout)

    def overdue(
        self, now: float, progress: Progress, timeouts: Timeouts, awaited: str
    ) -> Failure | None:
        """The deadline that has passed, if any. Otherwise moves `check_at` on."""
        if self.timeout is not None:
            self.check_at = self.opened_at + self.timeout
            return timed_out(self.timeout) if now >= self.check_at else None
        limit = timeouts.stall_seconds if progress.ready else timeouts.wait_seconds
        if now < progress.at + limit:
            self.check_at = min(progress.at + limit, now + min(timeouts))
            return None
        if progress.ready:
            return Failure(Reason.STALLED, f"bytes were ready and did not move for {limit:g} s")
        return Failure(Reason.TIMEOUT, f"waited {limit:g} s for {awaited}")


def timed_out(timeout: float) -> Failure:
    return Failure(Reason.TIMEOUT, f"its timeout of {timeout:g} s passed")


def in_turns(
    items: list[_T],
    end: Callable[[_T], None],
    soon: Callable[[Callable[[], None]], object],
    then: Callable[[], None] = lambda: None,
) -> None:
    """Ends the first few now and the others `soon`: thousands at once would hold up the daemon."""
    for item in items[: limits.TRANSFERS_PER_TURN]:
        end(item)
    if rest := items[limits.TRANSFERS_PER_TURN :]:
        soon(lambda: in_turns(rest, end, soon, then))
    else:
        then()
