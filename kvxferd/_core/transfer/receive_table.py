"""The receiving daemon's state machine.

A receive succeeds on its own count of bytes. Its failure reaches the request's other ranks through
the sources, which know which ranks belong together even when an id is being reused.
"""

from collections.abc import Callable
from typing import Protocol

from msgspec import field

from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.layout import LAYOUT_VERSION, is_sharded_by_token
from kvxferd._core.layout.rank_descriptor import RankDescriptor, difference
from kvxferd._core.planner import Part, PartSet, part_between
from kvxferd._core.protocol import peer
from kvxferd._core.protocol.framing import Message, ProtocolError, pack_rank_desc
from kvxferd._core.transfer.lifecycle import Event, Progress, Timeouts, TransferRecord, in_turns


class Receive(TransferRecord, kw_only=True):
    have: int
    links: list[int]
    sender_timeout: float | None = None
    unsent_at: frozenset[int] = frozenset()  # the links whose source has seen no send in that time
    asked: bool = False  # whether its sources have heard of it
    parts: PartSet = field(default_factory=PartSet)  # that it has accepted
    arrangement: object = None  # of the engine that sends those
    wants_payload: bool = False
    payload: bytes | None = None  # the first that has come whole
    payload_starts: dict[int, bytes] = field(default_factory=dict)  # by link
    has_kv: bool = False  # its stream has counted every byte, or it needs none

    @property
    def lacks_payload(self) -> bool:
        return self.wants_payload and self.payload is None


class ReceiveEffects(Protocol):
    def tell(self, link: int, message: Message) -> None: ...

    def progress(self, receive: Receive) -> Progress: ...

    def expect(self, receive: Receive, link: int, sender: RankDescriptor, part: Part) -> int | None:
        """The number for that part's frames, or None if a source is sending the whole already."""

    def fence(self, receive: Receive) -> bool:
        """Stops all writes to the blocks. Returns whether every byte had arrived by then."""

    def end(self, receive: Receive, failure: Failure | None) -> None:
        """Tells the engine."""

    def soon(self, work: Callable[[], None]) -> None:
        """Calls it once the daemon's other work has had a turn."""


class ReceiveTable:
    def __init__(self, effects: ReceiveEffects, timeouts: Timeouts) -> None:
        self._effects = effects
        self._timeouts = timeouts
        self.receives: dict[int, Receive] = {}
        self._by_link: dict[int, dict[int, Receive]] = {}
        self.refusal: Failure | None = None  # for new receives

    def open(self, receive: Receive) -> None:
        """Nothing comes until `ask`, so that nothing is written before the device allows it."""
        self.receives[receive.id] = receive
        receive.start_clock(self._timeouts)
        for link in receive.links:
            self._by_link.setdefault(link, {})[receive.id] = receive
        receive.has_kv = receive.have == receive.tokens
        if receive.has_kv and not receive.wants_payload:
            self._end(receive, None)
        elif self.refusal is not None:
            self.settle(receive.id, self.refusal)
        else:
            receive.advance(Event.PAIR)

    def ask(self, id: int) -> None:
        receive = self.receives.get(id)
        if receive is None or receive.asked:
            return
        receive.asked = True
        rank_desc = pack_rank_desc(receive.rank_desc)
        asked = receive.have, receive.tokens, receive.tag, receive.inputs, receive.sender_timeout
        pull = peer.Pull(id, receive.request, rank_desc, *asked, LAYOUT_VERSION)
        pull.wants_payload = receive.wants_payload
        for link in receive.links:
            if link in self._by_link:
                self._effects.tell(link, pull)

    def offered(self, link: int, id: int, offer: int, sender: RankDescriptor) -> None:
        """Accepted parts never overlap, so their count of bytes proves the receive whole. Where two
        engines offer one request, the first is heard."""
        receive = self._by_link.get(link, {}).get(id)
        if receive is None:
            return
        own = receive.rank_desc
        part = None if difference(sender, own) else part_between(sender, own)
        if part is None or not receive.asked:
            raise ProtocolError("a rank was offered what it had not asked for")
        arrangement = _arrangement(sender)
        if receive.arrangement not in (None, arrangement) or receive.parts.overlaps(part):
            return
        if stream := self._effects.expect(receive, link, sender, part):
            receive.parts.add(part)
            receive.arrangement = arrangement
            self._effects.tell(link, peer.Accept(id, offer, stream))

    def complete(self, id: int) -> None:
        """Its stream has counted every byte."""
        if receive := self.receives.get(id):
            receive.has_kv = True
            self._end_if_whole(receive)

    def add_payload(self, link: int, piece: peer.Payload) -> None:
        receive = self._by_link.get(link, {}).get(piece.transfer)
        if receive is None or receive.payload is not None:
            return
        data = receive.payload_starts.pop(link, b"") + piece.data
        if not (receive.wants_payload and receive.asked) or len(data) > limits.PAYLOAD_BYTES_MAX:
            raise ProtocolError("a payload was not asked for, or is over the limit")
        if piece.last:
            receive.payload = data
            self._end_if_whole(receive)
        else:
            receive.payload_starts[link] = data

    def settle(self, id: int, failure: Failure) -> None:
        """Fails a receive, unless its last byte has arrived in the meantime."""
        receive = self.receives.get(id)
        if receive is not None:
            whole = self._effects.fence(receive) and not receive.lacks_payload
            self._end(receive, None if whole else failure)

    def refused(self, link: int, id: int, failure: Failure) -> None:
        if id in self._by_link.get(link, {}):
            self.settle(id, failure)

    def unsent(self, link: int, id: int) -> None:
        """Of several sources, only one need have the request."""
        receive = self._by_link.get(link, {}).get(id)
        if receive is None or receive.sender_timeout is None:
            return
        receive.unsent_at |= {link}
        if receive.unsent_at.issuperset(receive.links):
            detail = (
                f"the sender never called: no engine at the source had this request after "
                f"{receive.sender_timeout:g} s. It may have rejected it, or be down"
            )
            self.settle(id, Failure(Reason.TIMEOUT, detail))

    def link_lost(self, link: int, failure: Failure) -> None:
        ids = list(self._by_link.pop(link, {}))
        in_turns(ids, lambda id: self.settle(id, failure), self._effects.soon)

    def waiting_on(self, link: int) -> list[tuple[Receive, Progress]]:
        return [(r, self._effects.progress(r)) for r in self._by_link.get(link, {}).values()]

    def depends_on(self, link: int) -> bool:
        return bool(self._by_link.get(link))

    def tick(self, now: float) -> None:
        due = [receive for receive in self.receives.values() if receive.check_at <= now]
        in_turns(due, lambda receive: self._check(receive, now), self._effects.soon)

    def _check(self, receive: Receive, now: float) -> None:
        if receive.open:
            progress = self._effects.progress(receive)
            awaited = "the sender's payload" if receive.has_kv else "the sender's KV"
            if not receive.asked:
                awaited = "the device's earlier work"
            if failure := receive.overdue(now, progress, self._timeouts, awaited):
                self.settle(receive.id, failure)

    def _end_if_whole(self, receive: Receive) -> None:
        if receive.has_kv and not receive.lacks_payload:
            self._effects.fence(receive)
            self._end(receive, None)

    def _end(self, receive: Receive, failure: Failure | None) -> None:
        if not receive.asked:  # a source must hear of it in order to let go
            self.ask(receive.id)
        receive.advance(Event.COMPLETE if failure is None else Event.FAIL)
        del self.receives[receive.id]
        answer = peer.Ack(receive.id) if failure is None else peer.Fail(receive.id, failure)
        for link in receive.links:
            if self._by_link.get(link, {}).pop(receive.id, None):
                self._effects.tell(link, answer)
        self._effects.end(receive, failure)


def _arrangement(rank_desc: RankDescriptor) -> object:
    sharding = rank_desc.layout if is_sharded_by_token(rank_desc.layout) else None
    return rank_desc.engine, rank_desc.rank.tp_size, rank_desc.rank.pp_size, sharding
