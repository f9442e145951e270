"""Where the sends and the receives of one request id find each other, on the sending daemon.

Either side may come first, a rank at a time, and an id may be used again once it is done. So an id
has a list of meetings, and a rank joins the oldest one that it has not been to. A meeting that has
ended is kept, with its outcome, for the ranks that have not called yet.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.lifecycle import Life
from kvxferd._core.parts import part_between
from kvxferd._core.party import EngineKey, Party, Shard, difference


@dataclass(eq=False, kw_only=True)
class Send(Life):
    meeting: "Meeting" = field(init=False)


@dataclass(eq=False, kw_only=True)
class Want:
    """A receiving rank's request, known to its daemon as `transfer`."""

    link: int
    transfer: int
    request: str
    party: Party
    have: int
    tokens: int
    tag: bytes | None
    inputs: dict[str, bytes] | None = None
    sender_timeout: float | None = None
    acknowledged: bool = field(default=False, init=False)
    meeting: "Meeting" = field(init=False)


Member = TypeVar("Member", Send, Want)


@dataclass(eq=False)
class Side(Generic[Member]):
    engine: EngineKey | None = None
    members: dict[Shard, Member] = field(default_factory=dict)
    closed: bool = False  # no further rank may join

    @property
    def party(self) -> Party | None:
        """That of its first member."""
        return next((member.party for member in self.members.values()), None)

    def shares_ids_with(self, party: Party) -> bool:
        first = self.party
        return first is not None and first.shares_ids_with(party)

    def admits(self, party: Party) -> bool:
        joined = party.shard in self.members
        return self.engine in (None, party.engine) and not joined and not self.closed

    def fits(self, tag: bytes | None) -> bool:
        return tag is None or all(member.tag in (None, tag) for member in self.members.values())


@dataclass(eq=False)
class Meeting:
    request: str
    senders: Side[Send] = field(default_factory=Side)
    receivers: Side[Want] = field(default_factory=Side)
    failure: Failure | None = None
    delivered: bool = False  # every receiving rank has acknowledged

    @property
    def ended(self) -> bool:
        return self.delivered or self.failure is not None

    def sides(self, sending: bool) -> tuple[Side[Send] | Side[Want], Side[Send] | Side[Want]]:
        """The caller's side, then the other."""
        return (self.senders, self.receivers) if sending else (self.receivers, self.senders)


class Meetings:
    def __init__(self, keep_seconds: float) -> None:
        self._keep_seconds = keep_seconds
        self._by_request: dict[str, list[Meeting]] = {}
        self._by_link: dict[int, dict[Meeting, None]] = {}  # those with a want that came on it
        # Meetings in which nobody waits, oldest first, with the time to forget each.
        self._idle: OrderedDict[Meeting, float] = OrderedDict()
        self._local_ranks: dict[EngineKey, set[Party]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._by_request.values()))

    def all(self) -> list[Meeting]:
        return [meeting for meetings in self._by_request.values() for meeting in meetings]

    def open_on(self, link: int) -> list[Meeting]:
        return [meeting for meeting in self._by_link.get(link, ()) if not meeting.ended]

    def seat(self, want: Want, meeting: Meeting) -> None:
        want.meeting = meeting
        meeting.receivers.engine = want.party.engine
        meeting.receivers.members[want.party.shard] = want
        self._by_link.setdefault(want.link, {})[meeting] = None

    def rank_attached(self, party: Party) -> None:
        self._local_ranks.setdefault(party.engine, set()).add(party)

    def rank_detached(self, party: Party) -> None:
        self._local_ranks[party.engine].discard(party)
        if not self._local_ranks[party.engine]:
            del self._local_ranks[party.engine]

    def could_be_unneeded(self, wants: list[Want]) -> bool:
        """Whether some engine has ranks here that fit these wants, none with bytes for them."""
        pairs = (itertools.product(ranks, wants) for ranks in self._local_ranks.values())
        return any(
            all(not difference(p, w.party) and not part_between(p, w.party) for p, w in of_engine)
            for of_engine in pairs
        )

    def find(self, caller: Send | Want) -> Meeting | None:
        """The meeting that this rank's call belongs to, if there is one already."""
        party, sending = caller.party, isinstance(caller, Send)
        meetings = self._by_request.get(caller.request, [])
        for meeting in list(meetings):
            mine, other = meeting.sides(sending)
            if mine.admits(party) and (mine.engine or other.shares_ids_with(party)):
                if not meeting.ended or mine.members or _is_owed(meeting, caller):
                    return meeting
            elif meeting.failure is not None and not other.members and mine.shares_ids_with(party):
                # A retry. The other side never heard of that failure, and now it should not.
                other.closed = True
                self._forget_if_told(meeting)
        strays = (m for m in meetings if self._is_wrong_model(m, party, sending))
        return next(strays, None)

    def _is_wrong_model(self, meeting: Meeting, party: Party, sending: bool) -> bool:
        """Ids are scoped by model. But a receiver that names a model which nobody here serves means
        the send of that id, and both should hear why they do not fit."""
        mine, other = meeting.sides(sending)
        if meeting.ended or mine.members or other.engine is None:
            return False
        wanted = other.party if sending else party
        return wanted is not None and not self.local_engines_of(wanted)

    def local_engines_of(self, party: Party) -> list[Party]:
        """A rank of each engine on this node that serves that party's model."""
        ranks = (next(iter(ranks)) for ranks in self._local_ranks.values())
        return [rank for rank in ranks if rank.shares_ids_with(party)]

    def is_taken(self, want: Want) -> bool:
        """Whether another receiving engine is being served under this id."""
        for meeting in self._by_request.get(want.request, []):
            receivers = meeting.receivers
            if meeting.ended or not receivers.shares_ids_with(want.party):
                continue
            twin = receivers.members.get(want.party.shard)
            if receivers.engine != want.party.engine or (twin and twin.link != want.link):
                return True
        return False

    def start(self, request: str) -> Meeting:
        meeting = Meeting(request)
        self._by_request.setdefault(request, []).append(meeting)
        return meeting

    def review(self, meeting: Meeting, now: float) -> None:
        """Call after each change: forgets a meeting that is of no more use, or starts its time."""
        if self._forget_if_told(meeting):
            return
        waiting = not meeting.ended and (
            bool(meeting.senders.members)
            or not all(want.acknowledged for want in meeting.receivers.members.values())
        )
        if waiting:
            self._idle.pop(meeting, None)
            return
        self._idle.setdefault(meeting, now + self._keep_seconds)
        if len(self._idle) > limits.KEPT_OUTCOMES_MAX:
            self._forget(next(iter(self._idle)))

    def expire(self, now: float) -> None:
        while self._idle and next(iter(self._idle.values())) <= now:
            self._forget(next(iter(self._idle)))

    def _forget_if_told(self, meeting: Meeting) -> bool:
        senders, receivers = meeting.senders, meeting.receivers
        told = (
            meeting.ended
            and (
                senders.closed
                or (
                    senders.engine is not None
                    and len(senders.members) >= len(self._local_ranks.get(senders.engine, ()))
                )
            )
            and (receivers.closed or all_present(receivers))
        )
        if told:
            self._forget(meeting)
        return told

    def _forget(self, meeting: Meeting) -> None:
        self._idle.pop(meeting, None)
        meetings = self._by_request.get(meeting.request, [])
        if meeting in meetings:
            meetings.remove(meeting)
            if not meetings:
                del self._by_request[meeting.request]
        for link in {want.link for want in meeting.receivers.members.values()}:
            del self._by_link[link][meeting]
            if not self._by_link[link]:
                del self._by_link[link]
        # Members point back at their meeting; without this only the cycle collector frees them.
        meeting.senders.members, meeting.receivers.members = {}, {}


def _is_owed(meeting: Meeting, caller: Send | Want) -> bool:
    """Whether a kept outcome is this caller's. It is not if it was kept for another prompt, or is a
    success that would have needed this rank's bytes."""
    sending = isinstance(caller, Send)
    wants = meeting.receivers.members.values() if sending and meeting.delivered else ()
    needed = any(
        w.have < w.tokens
        and (difference(caller.party, w.party) or part_between(caller.party, w.party))
        for w in wants
    )
    return not needed and meeting.sides(sending)[1].fits(caller.tag)


def all_present(receivers: Side[Want]) -> bool:
    wants = receivers.members
    return bool(wants) and len(wants) >= next(iter(wants.values())).party.shard_count
