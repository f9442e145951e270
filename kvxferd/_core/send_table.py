"""The sending daemon's state machine. It is the one judge of a request's outcome for all its ranks.

Inputs are method calls with the time; outputs are calls on `SendEffects`, which must not call back.
"""

from typing import Protocol

from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.lifecycle import Event, Patience, Progress, State
from kvxferd._core.meetings import Meeting, Meetings, Send, Want, all_present
from kvxferd._core.messages import ProtocolError
from kvxferd._core.parts import held_by, part_between, stage_problem
from kvxferd._core.party import Party, difference, inputs_problem, tokens_problem

_TICK_SECONDS_MAX = 0.5  # of a longer gap between two ticks, the rest was a pause of this daemon
_WITHDRAWN = Failure(Reason.EVICTED, "the sender needed its blocks before any receiver had called")


class SendEffects(Protocol):
    def stream(self, send: Send, want: Want) -> None:
        """Moves its part of the wanted tokens, each layer once this attempt has written it."""

    def progress(self, send: Send, want: Want | None) -> Progress:
        """Of its stream to that want, if it has one."""

    def end(self, send: Send, failure: Failure | None) -> None:
        """Fences the send's blocks, and only then tells its engine."""

    def refuse(self, want: Want, failure: Failure) -> None:
        """Tells the receiver."""

    def report_unsent(self, want: Want) -> None:
        """Tells the receiver that no rank has called. It may have other sources, so it judges."""

    def distrust(self, link: int, failure: Failure) -> None:
        """Ends a link on which bytes do not move, so that the next request gets a new one."""


class SendTable:
    def __init__(self, effects: SendEffects, patience: Patience) -> None:
        self._effects = effects
        self._patience = patience
        self.meetings = Meetings(keep_seconds=patience.wait_seconds)
        self.sends: dict[int, Send] = {}
        self._wants: dict[int, dict[int, Want]] = {}  # unanswered ones, by link and transfer
        self._refusal: Failure | None = None
        # Wants that came before any send, and how long each has left of its `sender_timeout`.
        self._early: dict[Want, float] = {}
        self._ticked_at = 0.0

    # From this node's engines.

    def attach(self, party: Party) -> None:
        self.meetings.rank_attached(party)

    def detach(self, party: Party, failure: Failure, now: float) -> None:
        """The rank is gone, and with it every request of its engine."""
        self.meetings.rank_detached(party)
        for meeting in self.meetings.all():
            if meeting.senders.engine == party.engine:
                meeting.senders.closed = True
                self._fail(meeting, failure, now)

    def open(self, send: Send, now: float) -> None:
        meeting = self.meetings.find(send)
        send.meeting = meeting = meeting or self._start(send.request)
        meeting.senders.engine = send.party.engine
        meeting.senders.members[send.party.shard] = send
        self.sends[send.id] = send
        self._proceed(meeting, [(send, want) for want in meeting.receivers.members.values()], now)

    def restart(self, send: Send) -> None:
        """The send has a new attempt. Its receiver stays open and gets everything again."""
        send.advance(Event.RESTART)
        for want in _served_by(send):
            self._pair(send, want)

    def cancel(self, send: Send, failure: Failure, now: float) -> None:
        self._fail(send.meeting, failure, now)

    def withdraw(self, send: Send, now: float) -> None:
        if not send.meeting.receivers.members:
            self._fail(send.meeting, _WITHDRAWN, now)

    # From receiving daemons.

    def want(self, want: Want, now: float) -> None:
        unanswered = self._wants.setdefault(want.link, {})
        if want.transfer in unanswered:
            raise ProtocolError("a transfer was asked for twice")
        if len(unanswered) >= limits.WANTS_PER_PEER_MAX:
            detail = f"a peer may have {limits.WANTS_PER_PEER_MAX} receives open at one source"
            self._effects.refuse(want, Failure(Reason.OVERLOADED, detail))
            return
        meeting = self.meetings.find(want)
        if meeting is None and self.meetings.is_taken(want):
            detail = "another engine is already receiving this request"
            self._effects.refuse(want, Failure(Reason.TAKEN, detail))
            return
        if meeting is not None and any(
            (other.link, other.transfer) == (want.link, want.transfer)
            for other in meeting.receivers.members.values()
        ):
            raise ProtocolError("a transfer was asked for twice")
        meeting = meeting or self._start(want.request)
        self.meetings.seat(want, meeting)
        unanswered[want.transfer] = want
        if want.sender_timeout is not None and not meeting.senders.members:
            # The next tick counts from the last one, which was before the want came.
            self._early[want] = want.sender_timeout + min(now - self._ticked_at, _TICK_SECONDS_MAX)
        self._proceed(meeting, [(send, want) for send in meeting.senders.members.values()], now)

    def acknowledge(self, link: int, transfer: int, now: float) -> None:
        want = self._wants.get(link, {}).pop(transfer, None)
        if want is None:
            return  # it crossed a failure
        want.acknowledged = True
        receivers = want.meeting.receivers
        if all_present(receivers) and all(w.acknowledged for w in receivers.members.values()):
            want.meeting.delivered = True
            # Bytes came, and none from here: this daemon was listed as a source and was not one.
            # But it may be one whose ranks hold only copies of heads, and have yet to call.
            if (
                want.have < want.tokens
                and not want.meeting.senders.members
                and not self.meetings.could_be_unneeded(list(receivers.members.values()))
            ):
                want.meeting.senders.closed = True
        self._proceed(want.meeting, [], now)

    def give_up(self, link: int, transfer: int, failure: Failure, now: float) -> None:
        want = self._wants.get(link, {}).pop(transfer, None)
        if want is not None:
            self._fail(want.meeting, failure, now)

    def receiver_detached(self, link: int, party: Party, failure: Failure, now: float) -> None:
        for meeting in self.meetings.open_on(link):
            receivers = meeting.receivers
            if receivers.engine == party.engine and party.shard not in receivers.members:
                self._abandon(meeting, failure, now)

    def link_lost(self, link: int, failure: Failure, now: float) -> None:
        unanswered = {want.meeting for want in self._wants.pop(link, {}).values()}
        for meeting in self.meetings.open_on(link):
            if meeting in unanswered or not all_present(meeting.receivers):
                self._abandon(meeting, failure, now)

    def serving(self, link: int, transfer: int) -> list[Send]:
        """The sends that an unanswered want has met."""
        want = self._wants.get(link, {}).get(transfer)
        return list(want.meeting.senders.members.values()) if want else []

    def waiting_on(self, link: int) -> dict[int, float | None]:
        """For each unanswered want, since when bytes have been ready for it, if any are."""
        found: dict[int, float | None] = {}
        for transfer, want in self._wants.get(link, {}).items():
            streams = (self._towards(send, want) for send in self.serving(link, transfer))
            found[transfer] = min((s.at for s in streams if s.ready), default=None)
        return found

    def depends_on(self, link: int) -> bool:
        return bool(self._wants.get(link))

    # From the daemon itself.

    def tick(self, now: float) -> None:
        self.meetings.expire(now)
        self._watch_early_wants(min(now - self._ticked_at, _TICK_SECONDS_MAX))
        self._ticked_at = now
        for send in [send for send in self.sends.values() if send.check_at <= now]:
            if not send.open:
                continue
            progress, awaited, want = self._standing(send)
            if failure := send.overdue(now, progress, self._patience, awaited):
                if failure.reason is Reason.STALLED and want is not None:
                    self._effects.distrust(want.link, failure)
                self._fail(send.meeting, failure, now)

    def refuse_new(self, failure: Failure) -> None:
        """Requests that are known here go on; any other fails at once."""
        self._refusal = failure

    def fail_all(self, failure: Failure, now: float) -> None:
        for meeting in self.meetings.all():
            self._fail(meeting, failure, now)

    def _watch_early_wants(self, elapsed: float) -> None:
        for want, left in list(self._early.items()):
            unanswered = self._wants.get(want.link, {}).get(want.transfer) is want
            if not unanswered or want.meeting.senders.members:
                del self._early[want]
            elif left > elapsed:
                self._early[want] = left - elapsed
            else:
                del self._early[want]
                # An engine that does not announce may have the request in its queue.
                if all(rank.announces for rank in self.meetings.local_engines_of(want.party)):
                    self._effects.report_unsent(want)

    def _abandon(self, meeting: Meeting, failure: Failure, now: float) -> None:
        """Some receiving ranks cannot call any more. When they are back, they all start afresh."""
        meeting.receivers.closed = True
        self._fail(meeting, failure, now)

    def _start(self, request: str) -> Meeting:
        meeting = self.meetings.start(request)
        meeting.failure = self._refusal
        return meeting

    def _standing(self, send: Send) -> tuple[Progress, str, Want | None]:
        """How the send gets on, what it waits for, and the want whose bytes have waited longest."""
        progress_of, served = self._effects.progress, _served_by(send)
        streams = [(self._towards(send, want), want) for want in served if not want.acknowledged]
        if ready := [stream for stream in streams if stream[0].ready]:
            progress, want = min(ready, key=lambda stream: stream[0].at)
            return progress, "the link", want
        if streams:
            return max(progress for progress, _ in streams), "the engine to write the KV", None
        if not served and not all_present(send.meeting.receivers):
            return progress_of(send, None), "the receiver to call", None
        # This rank's part is over. It waits for as long as another rank may still get on.
        senders = (s for s in send.meeting.senders.members.values() if s.state is State.PAIRED)
        moments = [progress_of(other, want).at for other in senders for want in _served_by(other)]
        latest = max([progress_of(send, None).at, *moments])
        return Progress(ready=False, at=latest), "the request's other ranks", None

    def _towards(self, send: Send, want: Want) -> Progress:
        """A rank that has sent its part is owed an answer only when all parts have gone."""
        own = self._effects.progress(send, want)
        if not own.drained or part_between(send.party, want.party) == held_by(want.party):
            return own
        senders = send.meeting.senders.members.values()
        parts = [
            self._effects.progress(s, want) for s in senders if part_between(s.party, want.party)
        ]
        all_gone = len(senders) == send.party.shard_count and all(part.drained for part in parts)
        return Progress(all_gone, max(part.at for part in parts))

    def _fail(self, meeting: Meeting, failure: Failure, now: float) -> None:
        if not meeting.ended:
            meeting.failure = failure
        self._proceed(meeting, [], now)

    def _proceed(self, meeting: Meeting, new_pairs: list[tuple[Send, Want]], now: float) -> None:
        for send, want in new_pairs:
            if meeting.failure is None and (problem := _misfit(send, want)):
                meeting.failure = Failure(Reason.MISMATCH, problem)
        if meeting.ended:
            self._tell_everyone(meeting)
        else:
            for send, want in new_pairs:
                if part_between(send.party, want.party):
                    self._pair(send, want)
        self.meetings.review(meeting, now)

    def _pair(self, send: Send, want: Want) -> None:
        if want.have < want.tokens and not want.acknowledged:
            send.advance(Event.PAIR)
            self._effects.stream(send, want)

    def _tell_everyone(self, meeting: Meeting) -> None:
        failure = meeting.failure
        for send in meeting.senders.members.values():
            if send.open:
                send.advance(Event.COMPLETE if failure is None else Event.FAIL)
                del self.sends[send.id]
                self._effects.end(send, failure)
        for want in meeting.receivers.members.values():
            unanswered = self._wants.get(want.link, {})
            if failure is not None and unanswered.get(want.transfer) is want:
                del unanswered[want.transfer]
                self._effects.refuse(want, failure)


def _served_by(send: Send) -> list[Want]:
    wants = send.meeting.receivers.members.values()
    return [want for want in wants if part_between(send.party, want.party)]


def _misfit(send: Send, want: Want) -> str | None:
    if problem := difference(send.party, want.party):
        return problem
    senders = send.meeting.senders.members
    first_send = next(iter(senders.values()))
    first_want = next(iter(send.meeting.receivers.members.values()))
    for one, other in ((first_send.party, send.party), (first_want.party, want.party)):
        if (one.rank.tp_size, one.rank.pp_size) != (other.rank.tp_size, other.rank.pp_size):
            return f"tp_size or pp_size differs between two ranks of the engine {one.name!r}"
    plain = send.party.rank.pp_size == 1 and send.party.layers == want.party.layers
    if (
        len(senders) == send.party.shard_count
        and not plain
        and (problem := stage_problem((other.party for other in senders.values()), want.party))
    ):
        return problem
    if send.tag is not None and want.tag is not None and send.tag != want.tag:
        return "tag differs: the two sides mean different prompts"
    if problem := inputs_problem(send.inputs, want.inputs):
        return problem
    return tokens_problem(send.party.layout, send.tokens, want.have, want.tokens)
