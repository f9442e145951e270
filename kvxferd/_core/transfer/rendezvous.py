"""Where the sends and the receives of one request id find each other, on the sending daemon.

Either side may come first, a rank at a time, and an id may be used again once it is done. So an id
has a list of rendezvous, and a rank joins the oldest one that it has not been to. A rendezvous that
has ended is kept, with its outcome, for the ranks that have not called yet.
"""

import itertools
from collections import OrderedDict
from typing import cast

from msgspec import field

from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.layout.rank_descriptor import EngineKey, RankDescriptor, difference
from kvxferd._core.planner import serves
from kvxferd._core.transfer.lifecycle import Record, TransferRecord
from kvxferd._core.transfer.sides import Side

_NOT_JOINED = cast("Rendezvous", None)  # until the table takes the record


class SendRecord(TransferRecord, kw_only=True):
    rendezvous: "Rendezvous" = _NOT_JOINED
    served: list["PullRecord"] = field(default_factory=list)

    @property
    def terms(self) -> object:
        return self.tokens, self.tag, self.inputs


class PullRecord(Record, kw_only=True):
    """A receiving rank's request, known to its daemon as `transfer`."""

    link: int
    transfer: int
    request: str
    rank_desc: RankDescriptor
    have: int
    tokens: int
    tag: bytes | None
    inputs: dict[str, bytes] | None = None
    sender_timeout: float | None = None
    layout_version: int = 1
    wants_payload: bool = False
    payload_sent_at: float | None = None
    acknowledged: bool = False
    rendezvous: "Rendezvous" = _NOT_JOINED
    serving: list[SendRecord] = field(default_factory=list)

    @property
    def terms(self) -> object:
        return self.have, self.tokens, self.tag, self.inputs, self.layout_version

    def is_served_by(self, sender: RankDescriptor) -> bool:
        """The layouts must fit."""
        return serves(sender, self.rank_desc, self.have, self.tokens)


class Rendezvous(Record):
    request: str
    senders: Side[SendRecord] = field(default_factory=Side)
    receivers: Side[PullRecord] = field(default_factory=Side)
    failure: Failure | None = None
    payload: bytes | None = None  # the first that a sending rank has set; dropped at the end
    acknowledgements: int = 0
    delivered: bool = False  # every receiving rank has acknowledged
    announced: bool = False  # it has ended, and its members so far know

    @property
    def ended(self) -> bool:
        return self.delivered or self.failure is not None

    def sides(
        self, sending: bool
    ) -> tuple[Side[SendRecord] | Side[PullRecord], Side[SendRecord] | Side[PullRecord]]:
        """The caller's side, then the other."""
        return (self.senders, self.receivers) if sending else (self.receivers, self.senders)


class RendezvousTable:
    def __init__(self, keep_seconds: float) -> None:
        self._keep_seconds = keep_seconds
        self._by_request: dict[str, list[Rendezvous]] = {}
        # Those with pulls that came on a link, and the `transfer` of each.
        self._by_link: dict[int, dict[Rendezvous, set[int]]] = {}
        # Rendezvous in which nobody waits, oldest first, with the time to forget each.
        self._idle: OrderedDict[Rendezvous, float] = OrderedDict()
        self._local_ranks: dict[EngineKey, set[RankDescriptor]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._by_request.values()))

    def all(self) -> list[Rendezvous]:
        return list(itertools.chain.from_iterable(self._by_request.values()))

    def open_on(self, link: int) -> list[Rendezvous]:
        return [rendezvous for rendezvous in self._by_link.get(link, ()) if not rendezvous.ended]

    def add_pull(self, pull: PullRecord, rendezvous: Rendezvous) -> bool:
        """Returns False if it has that pull already."""
        transfers = self._by_link.setdefault(pull.link, {}).setdefault(rendezvous, set())
        if pull.transfer in transfers:
            return False
        transfers.add(pull.transfer)
        pull.rendezvous = rendezvous
        return True

    def rank_attached(self, rank_desc: RankDescriptor) -> None:
        self._local_ranks.setdefault(rank_desc.engine, set()).add(rank_desc)

    def rank_detached(self, rank_desc: RankDescriptor) -> None:
        self._local_ranks[rank_desc.engine].discard(rank_desc)
        if not self._local_ranks[rank_desc.engine]:
            del self._local_ranks[rank_desc.engine]

    def could_be_unneeded(self, pulls: list[PullRecord]) -> bool:
        """Whether some engine has ranks here that fit these pulls, none with bytes for them."""
        pairs = (itertools.product(ranks, pulls) for ranks in self._local_ranks.values())
        return any(not any(_needs(*pair) for pair in of_engine) for of_engine in pairs)

    def find(self, caller: SendRecord | PullRecord) -> Rendezvous | None:
        """The rendezvous that this rank's call belongs to, if there is one already."""
        if (uses := self._by_request.get(caller.request)) is None:
            return None
        rank_desc, sending = caller.rank_desc, isinstance(caller, SendRecord)
        for rendezvous in list(uses):
            mine, other = rendezvous.sides(sending)
            if mine.admits(rank_desc) and (mine.engine or other.shares_ids_with(rank_desc)):
                if not rendezvous.ended or mine.members or _is_owed(rendezvous, caller):
                    return rendezvous
            elif rendezvous.failure and not other.members and mine.shares_ids_with(rank_desc):
                # A retry. The other side never heard of that failure, and now it should not.
                other.closed = True
                self._forget_if_told(rendezvous)
        strays = (r for r in uses if self._is_wrong_model(r, rank_desc, sending))
        return next(strays, None)

    def _is_wrong_model(
        self, rendezvous: Rendezvous, rank_desc: RankDescriptor, sending: bool
    ) -> bool:
        """Ids are scoped by model. But a receiver that names a model which nobody here serves means
        the send of that id, and both should hear why they do not fit."""
        mine, other = rendezvous.sides(sending)
        if rendezvous.ended or mine.members or other.engine is None:
            return False
        wanted = other.rank_desc if sending else rank_desc
        return wanted is not None and not self.local_engines_of(wanted)

    def local_engines_of(self, rank_desc: RankDescriptor) -> list[RankDescriptor]:
        """A rank of each engine on this node that serves the same model."""
        ranks = (next(iter(ranks)) for ranks in self._local_ranks.values())
        return [rank for rank in ranks if rank.shares_ids_with(rank_desc)]

    def is_taken(self, pull: PullRecord) -> bool:
        """Whether another receiving engine is being served under this id."""
        for rendezvous in self._by_request.get(pull.request, []):
            receivers = rendezvous.receivers
            if rendezvous.ended or not receivers.shares_ids_with(pull.rank_desc):
                continue
            twin = receivers.members.get(pull.rank_desc.shard)
            # A rank that is through may use the id again, on a link that replaces a lost one.
            is_rival = twin and twin.link != pull.link and not twin.acknowledged
            if receivers.engine != pull.rank_desc.engine or is_rival:
                return True
        return False

    def start(self, request: str) -> Rendezvous:
        rendezvous = Rendezvous(request)
        self._by_request.setdefault(request, []).append(rendezvous)
        return rendezvous

    def review(self, rendezvous: Rendezvous, now: float) -> None:
        """Call after each change: forgets one that is of no more use, or starts its time."""
        if rendezvous.ended:
            if self._forget_if_told(rendezvous):
                return
        elif rendezvous.senders.members or not all_acknowledged(rendezvous):
            self._idle.pop(rendezvous, None)
            return
        self._idle.setdefault(rendezvous, now + self._keep_seconds)
        if len(self._idle) > limits.KEPT_OUTCOMES_MAX:
            self._forget(next(iter(self._idle)))

    def expire(self, now: float) -> None:
        while self._idle and next(iter(self._idle.values())) <= now:
            self._forget(next(iter(self._idle)))

    def _forget_if_told(self, rendezvous: Rendezvous) -> bool:
        if not rendezvous.ended:
            return False
        senders, receivers, local = rendezvous.senders, rendezvous.receivers, self._local_ranks
        all_sent = senders.engine and len(senders.members) >= len(local.get(senders.engine, ()))
        told = bool(senders.closed or all_sent) and (receivers.closed or all_present(receivers))
        if told:
            self._forget(rendezvous)
        return told

    def _forget(self, rendezvous: Rendezvous) -> None:
        self._idle.pop(rendezvous, None)
        uses = self._by_request.get(rendezvous.request, [])
        if rendezvous in uses:
            uses.remove(rendezvous)
            if not uses:
                del self._by_request[rendezvous.request]
        for pull in rendezvous.receivers.members.values():
            if on_link := self._by_link.get(pull.link):
                on_link.pop(rendezvous, None)
                if not on_link:
                    del self._by_link[pull.link]
            pull.serving.clear()
        # These point at each other; without this only the cycle collector frees them.
        rendezvous.senders.clear()
        rendezvous.receivers.clear()


def _is_owed(rendezvous: Rendezvous, caller: SendRecord | PullRecord) -> bool:
    """Whether a kept outcome is this caller's. It is not if it was kept for another prompt, or is a
    success that would have needed this rank's bytes."""
    sending = isinstance(caller, SendRecord)
    pulls = rendezvous.receivers.members.values() if sending and rendezvous.delivered else ()
    needed = any(pull.have < pull.tokens and _needs(caller.rank_desc, pull) for pull in pulls)
    return not needed and rendezvous.sides(sending)[1].fits(caller.tag)


def _needs(sender: RankDescriptor, pull: PullRecord) -> bool:
    """False only if the two fit, and the sender has no bytes for that rank."""
    return bool(difference(sender, pull.rank_desc) or pull.is_served_by(sender))


def all_present(receivers: Side[PullRecord]) -> bool:
    first = receivers.rank_desc
    return first is not None and len(receivers.members) >= first.shard_count


def all_acknowledged(rendezvous: Rendezvous) -> bool:
    """Of the receiving ranks that have called."""
    return rendezvous.acknowledgements == len(rendezvous.receivers.members)
