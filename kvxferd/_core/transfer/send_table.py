"""The sending daemon's state machine. It is the one judge of a request's outcome for all its ranks.

Inputs are method calls with the time; outputs are calls on `SendEffects`, which must not call back.
"""

from collections.abc import Callable
from typing import Protocol

from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.layout import is_sharded_by_token, version_of
from kvxferd._core.layout.rank_descriptor import (
    RankDescriptor,
    difference,
    inputs_problem,
    tokens_problem,
)
from kvxferd._core.planner import part_between, stage_problem
from kvxferd._core.protocol.framing import ProtocolError
from kvxferd._core.transfer.lifecycle import Event, Progress, State, Timeouts, in_turns
from kvxferd._core.transfer.rendezvous import (
    PullRecord,
    Rendezvous,
    RendezvousTable,
    SendRecord,
    all_acknowledged,
    all_present,
)

_TICK_SECONDS_MAX = 0.5  # of a longer gap between two ticks, the rest was a pause of this daemon
_WITHDRAWN = Failure(Reason.EVICTED, "the sender needed its blocks before any receiver had called")


class SendEffects(Protocol):
    def stream(self, send: SendRecord, pull: PullRecord) -> None:
        """Moves its part of the pulled tokens, each layer once this attempt has written it."""

    def progress(self, send: SendRecord, pull: PullRecord | None) -> Progress:
        """Of its stream to that pull, if it has one."""

    def end(self, send: SendRecord, failure: Failure | None) -> None:
        """Fences the send's blocks, and only then tells its engine."""

    def refuse(self, pull: PullRecord, failure: Failure, met_a_send: bool = False) -> None:
        """Tells the receiver."""

    def report_unsent(self, pull: PullRecord) -> None:
        """Tells the receiver that no rank has called. It may have other sources, so it judges."""

    def pass_payload(self, pull: PullRecord) -> None:
        """Gives the receiver its rendezvous's payload."""

    def distrust(self, link: int, failure: Failure) -> Failure:
        """Ends a link on which bytes do not move, so that the next request gets a new one. Returns
        that failure, or else its cause if the link is broken."""

    def soon(self, work: Callable[[], None]) -> None:
        """Calls it once the daemon's other work has had a turn."""


class SendTable:
    def __init__(self, effects: SendEffects, timeouts: Timeouts) -> None:
        self._effects = effects
        self._timeouts = timeouts
        self.rendezvous = RendezvousTable(keep_seconds=timeouts.wait_seconds)
        self.sends: dict[int, SendRecord] = {}
        self._pulls: dict[int, dict[int, PullRecord]] = {}  # unanswered ones, by link and transfer
        self.refusal: Failure | None = None  # for requests that are not known here yet
        # Pulls that came before any send, and how long each has left of its `sender_timeout`.
        self._early: dict[PullRecord, float] = {}
        self._ticked_at = 0.0

    # From this node's engines.

    def attach(self, rank_desc: RankDescriptor) -> None:
        self.rendezvous.rank_attached(rank_desc)

    def detach(self, rank_desc: RankDescriptor, failure: Failure, now: float) -> None:
        """The rank is gone, and with it every request of its engine."""
        self.rendezvous.rank_detached(rank_desc)
        for rendezvous in self.rendezvous.all():
            if rendezvous.senders.engine == rank_desc.engine:
                rendezvous.senders.closed = True
                self._fail(rendezvous, failure, now)

    def open(self, send: SendRecord, now: float) -> None:
        send.rendezvous = rendezvous = self.rendezvous.find(send) or self._start(send.request)
        senders, receivers, desc = rendezvous.senders, rendezvous.receivers, send.rank_desc
        self.sends[send.id] = send
        send.start_clock(self._timeouts)
        is_new_kind = senders.join(send)
        if receivers.members:
            if is_new_kind or len(senders.members) == desc.shard_count:  # now the stages are known
                for pull in receivers.one_of_each_kind():
                    _compare(send, pull)
            for pull in () if rendezvous.ended else receivers.candidates(desc, other_sends=True):
                self._meet(send, pull)
        self._proceed(rendezvous, now, send)

    def restart(self, send: SendRecord) -> None:
        """The send has a new attempt. Its receiver stays open and gets everything again."""
        send.advance(Event.RESTART)
        for pull in () if send.rendezvous.ended else send.served:
            self._pair(send, pull)

    def cancel(self, send: SendRecord, failure: Failure, now: float) -> None:
        self._fail(send.rendezvous, failure, now)

    def withdraw(self, send: SendRecord, now: float) -> None:
        if not send.rendezvous.receivers.members:
            self._fail(send.rendezvous, _WITHDRAWN, now)

    def set_payload(self, send: SendRecord, payload: bytes, now: float) -> None:
        if send.rendezvous.payload is None:
            send.rendezvous.payload = payload
            for pull in send.rendezvous.receivers.members.values():
                self._pass_payload(pull, now)
            self._proceed(send.rendezvous, now)

    # From receiving daemons.

    def pull(self, pull: PullRecord, now: float) -> None:
        unanswered = self._pulls.setdefault(pull.link, {})
        if pull.transfer in unanswered:
            raise ProtocolError("a transfer was asked for twice")
        if len(unanswered) >= limits.PULLS_PER_PEER_MAX:
            detail = f"a peer may have {limits.PULLS_PER_PEER_MAX} receives open at one source"
            self._effects.refuse(pull, Failure(Reason.OVERLOADED, detail))
            return
        rendezvous = self.rendezvous.find(pull)
        if rendezvous is None and self.rendezvous.is_taken(pull):
            detail = "another engine is already receiving this request"
            self._effects.refuse(pull, Failure(Reason.TAKEN, detail))
            return
        rendezvous = rendezvous or self._start(pull.request)
        if not self.rendezvous.add_pull(pull, rendezvous):
            raise ProtocolError("a transfer was asked for twice")
        unanswered[pull.transfer], senders = pull, rendezvous.senders
        if pull.sender_timeout is not None and not senders.members:
            # The next tick counts from the last one, which was before the pull came.
            self._early[pull] = pull.sender_timeout + min(now - self._ticked_at, _TICK_SECONDS_MAX)
        if rendezvous.receivers.join(pull):
            for send in senders.one_of_each_kind():
                _compare(send, pull)
        if not rendezvous.ended:
            for send in senders.candidates(pull.rank_desc, other_sends=False):
                self._meet(send, pull)
            self._pass_payload(pull, now)
        self._proceed(rendezvous, now, pull)

    def acknowledge(self, link: int, transfer: int, now: float) -> None:
        pull = self._pulls.get(link, {}).pop(transfer, None)
        if pull is None:
            return  # it crossed a failure
        pull.acknowledged = True
        pull.rendezvous.acknowledgements += 1
        receivers = pull.rendezvous.receivers
        if all_present(receivers) and all_acknowledged(pull.rendezvous):
            pull.rendezvous.delivered = True
            # Bytes came, and none from here: this daemon was listed as a source and was not one.
            # But it may be one whose ranks hold only copies of heads, and have yet to call.
            if (
                pull.have < pull.tokens
                and not pull.rendezvous.senders.members
                and not self.rendezvous.could_be_unneeded(list(receivers.members.values()))
            ):
                pull.rendezvous.senders.closed = True
        self._proceed(pull.rendezvous, now)

    def give_up(self, link: int, transfer: int, failure: Failure, now: float) -> None:
        pull = self._pulls.get(link, {}).pop(transfer, None)
        if pull is not None:
            self._fail(pull.rendezvous, failure, now)

    def receiver_detached(
        self, link: int, rank_desc: RankDescriptor, failure: Failure, now: float
    ) -> None:
        for rendezvous in self.rendezvous.open_on(link):
            receivers = rendezvous.receivers
            if receivers.engine == rank_desc.engine and rank_desc.shard not in receivers.members:
                self._abandon(rendezvous, failure, now)

    def link_lost(self, link: int, failure: Failure, now: float) -> None:
        unanswered = {pull.rendezvous for pull in self._pulls.pop(link, {}).values()}
        on_link = self.rendezvous.open_on(link)
        lost = [r for r in on_link if r in unanswered or not all_present(r.receivers)]
        for rendezvous in lost:
            rendezvous.receivers.closed, rendezvous.failure = True, failure
        in_turns(lost, lambda rendezvous: self._proceed(rendezvous, now), self._effects.soon)

    def serving(self, link: int, transfer: int) -> list[SendRecord]:
        """The sends that have a part of an unanswered pull."""
        pull = self._pulls.get(link, {}).get(transfer)
        return list(pull.serving) if pull else []

    def waiting_on(self, link: int) -> dict[int, float | None]:
        """For each unanswered pull, since when bytes have been ready for it, if any are."""
        found: dict[int, float | None] = {}
        for transfer, pull in self._pulls.get(link, {}).items():
            streams = (self._towards(send, pull) for send in self.serving(link, transfer))
            found[transfer] = min((s.at for s in streams if s.ready), default=None)
        return found

    def depends_on(self, link: int) -> bool:
        return bool(self._pulls.get(link))

    # From the daemon itself.

    def tick(self, now: float) -> None:
        # After a pause, the calls for which outcomes were kept may be waiting to be read.
        self.rendezvous.expire(min(now, self._ticked_at + _TICK_SECONDS_MAX))
        self._watch_early_pulls(min(now - self._ticked_at, _TICK_SECONDS_MAX))
        self._ticked_at = now
        due = [send for send in self.sends.values() if send.check_at <= now]
        in_turns(due, lambda send: self._check(send, now), self._effects.soon)

    def _check(self, send: SendRecord, now: float) -> None:
        if send.open and not send.rendezvous.ended:
            progress, awaited, pull = self._progress(send)
            if failure := send.overdue(now, progress, self._timeouts, awaited):
                if failure.reason is Reason.STALLED and pull is not None:
                    failure = self._effects.distrust(pull.link, failure)
                self._fail(send.rendezvous, failure, now)

    def fail_all(self, failure: Failure, now: float) -> None:
        for rendezvous in self.rendezvous.all():
            self._fail(rendezvous, failure, now)

    def _watch_early_pulls(self, elapsed: float) -> None:
        for pull, left in list(self._early.items()):
            unanswered = self._pulls.get(pull.link, {}).get(pull.transfer) is pull
            if not unanswered or pull.rendezvous.senders.members:
                del self._early[pull]
            elif left > elapsed:
                self._early[pull] = left - elapsed
            else:
                del self._early[pull]
                # An engine that does not announce may have the request in its queue.
                if all(desc.announces for desc in self.rendezvous.local_engines_of(pull.rank_desc)):
                    self._effects.report_unsent(pull)

    def _abandon(self, rendezvous: Rendezvous, failure: Failure, now: float) -> None:
        """Some receiving ranks cannot call any more. When they are back, they all start afresh."""
        rendezvous.receivers.closed = True
        self._fail(rendezvous, failure, now)

    def _start(self, request: str) -> Rendezvous:
        rendezvous = self.rendezvous.start(request)
        rendezvous.failure = self.refusal
        return rendezvous

    def _progress(self, send: SendRecord) -> tuple[Progress, str, PullRecord | None]:
        """How the send gets on, what it waits for, and the pull whose bytes have waited longest."""
        progress_of, served = self._effects.progress, send.served
        streams = [(self._towards(send, pull), pull) for pull in served if not pull.acknowledged]
        if ready := [stream for stream in streams if stream[0].ready]:
            progress, pull = min(ready, key=lambda stream: stream[0].at)
            return progress, "the link", pull
        if streams:
            progress = max(progress for progress, _ in streams)
            sent = all(stream.drained for stream, _ in streams)
            owed = sent and any(_lacks_payload(pull) for _, pull in streams)
            return progress, f"the engine to {'set the payload' if owed else 'write the KV'}", None
        if not served and not all_present(send.rendezvous.receivers):
            return progress_of(send, None), "the receiver to call", None
        # This rank's part is over. It waits for as long as another rank may still get on.
        senders = (s for s in send.rendezvous.senders.members.values() if s.state is State.PAIRED)
        moments = [progress_of(other, pull).at for other in senders for pull in other.served]
        latest = max([progress_of(send, None).at, *moments])
        return Progress(ready=False, at=latest), "the request's other ranks", None

    def _towards(self, send: SendRecord, pull: PullRecord) -> Progress:
        """A rank that has sent its part is owed an answer only when all parts have gone, and the
        payload too."""
        own, part = self._effects.progress(send, pull), part_between(send.rank_desc, pull.rank_desc)
        if own.drained and _lacks_payload(pull):
            return own._replace(ready=False)
        payload_at = pull.payload_sent_at or 0.0
        own = own._replace(at=max(own.at, payload_at))
        if not own.drained or (part is not None and part.whole):
            return own
        senders = send.rendezvous.senders.members
        parts = [self._effects.progress(other, pull) for other in pull.serving]
        all_gone = len(senders) == send.rank_desc.shard_count and all(p.drained for p in parts)
        return Progress(all_gone, max(payload_at, *(part.at for part in parts)))

    def _fail(self, rendezvous: Rendezvous, failure: Failure, now: float) -> None:
        if not rendezvous.ended:
            rendezvous.failure = failure
        self._proceed(rendezvous, now)

    def _proceed(
        self, rendezvous: Rendezvous, now: float, newcomer: SendRecord | PullRecord | None = None
    ) -> None:
        if rendezvous.ended:
            rendezvous.payload = None
            if not rendezvous.announced:
                rendezvous.announced = True
                for send in rendezvous.senders.members.values():
                    self._tell_sender(send)
                for pull in rendezvous.receivers.members.values():
                    self._tell_receiver(pull)
            elif isinstance(newcomer, SendRecord):
                self._tell_sender(newcomer)
            elif newcomer is not None:
                self._tell_receiver(newcomer)
        self.rendezvous.review(rendezvous, now)

    def _meet(self, send: SendRecord, pull: PullRecord) -> None:
        if pull.is_served_by(send.rank_desc):
            send.served.append(pull)
            pull.serving.append(send)
            self._pair(send, pull)

    def _pair(self, send: SendRecord, pull: PullRecord) -> None:
        if pull.have < pull.tokens and not pull.acknowledged:
            send.advance(Event.PAIR)
            self._effects.stream(send, pull)

    def _pass_payload(self, pull: PullRecord, now: float) -> None:
        rendezvous = pull.rendezvous
        if rendezvous.payload is not None and not rendezvous.ended and _lacks_payload(pull):
            pull.payload_sent_at = now
            self._effects.pass_payload(pull)

    def _tell_sender(self, send: SendRecord) -> None:
        failure = send.rendezvous.failure
        send.advance(Event.COMPLETE if failure is None else Event.FAIL)
        del self.sends[send.id]
        self._effects.end(send, failure)

    def _tell_receiver(self, pull: PullRecord) -> None:
        if (failure := pull.rendezvous.failure) is None:
            return
        unanswered = self._pulls.get(pull.link, {})
        if unanswered.get(pull.transfer) is pull:
            del unanswered[pull.transfer]
            self._effects.refuse(pull, failure, bool(pull.rendezvous.senders.members))


def _lacks_payload(pull: PullRecord) -> bool:
    return pull.wants_payload and pull.payload_sent_at is None and not pull.acknowledged


def _compare(send: SendRecord, pull: PullRecord) -> None:
    if send.rendezvous.failure is None and (problem := _misfit(send, pull)):
        send.rendezvous.failure = Failure(Reason.MISMATCH, problem)


def _misfit(send: SendRecord, pull: PullRecord) -> str | None:
    sender, receiver = send.rank_desc, pull.rank_desc
    if version_of(sender.layout) > pull.layout_version:
        return "the receiver's daemon is too old for the sender's layout: upgrade it"
    if problem := difference(sender, receiver):
        return problem
    senders, receivers = send.rendezvous.senders, send.rendezvous.receivers
    for one, other in (senders.rank_desc, sender), (receivers.rank_desc, receiver):
        if one is None or one is other:
            continue
        if (one.rank.tp_size, one.rank.pp_size) != (other.rank.tp_size, other.rank.pp_size):
            return f"tp_size or pp_size differs between two ranks of the engine {one.name!r}"
        if is_sharded_by_token(one.layout) != is_sharded_by_token(other.layout):
            return f"dcp_size differs between two ranks of the engine {one.name!r}"
    one_stage = sender.rank.pp_size == 1 and sender.layers == receiver.layers
    if len(senders.members) == sender.shard_count and not one_stage:
        descs = (other.rank_desc for other in senders.members.values())
        if problem := stage_problem(descs, receiver):
            return problem
    if send.tag is not None and pull.tag is not None and send.tag != pull.tag:
        return "tag differs: the two sides mean different prompts"
    if problem := inputs_problem(send.inputs, pull.inputs):
        return problem
    return tokens_problem(sender.layout, send.tokens, pull.have, pull.tokens)
