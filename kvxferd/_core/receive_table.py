"""The receiving daemon's state machine.

A receive succeeds on its own count of bytes. Its failure reaches the request's other ranks through
the sources, which know which ranks belong together even when an id is being reused.
"""

from dataclasses import dataclass
from typing import Protocol

from kvxferd._core import messages
from kvxferd._core.errors import Failure
from kvxferd._core.lifecycle import Event, Life, Patience, Progress


@dataclass(eq=False, kw_only=True)
class Receive(Life):
    have: int
    links: list[int]


class ReceiveEffects(Protocol):
    def tell(self, link: int, message: messages.Message) -> None: ...

    def progress(self, receive: Receive) -> Progress: ...

    def fence(self, receive: Receive) -> bool:
        """Stops all writes to the blocks. Returns whether every byte had arrived by then."""

    def end(self, receive: Receive, failure: Failure | None) -> None:
        """Tells the engine."""


class ReceiveTable:
    def __init__(self, effects: ReceiveEffects, patience: Patience) -> None:
        self._effects = effects
        self._patience = patience
        self.receives: dict[int, Receive] = {}
        self._by_link: dict[int, dict[int, Receive]] = {}
        self._refusal: Failure | None = None

    def open(self, receive: Receive) -> None:
        self.receives[receive.id] = receive
        party = messages.pack_party(receive.party)
        want = messages.Want(
            receive.id, receive.request, party, receive.have, receive.tokens, receive.tag
        )
        for link in receive.links:
            self._by_link.setdefault(link, {})[receive.id] = receive
            self._effects.tell(link, want)
        if receive.have == receive.tokens:
            self._end(receive, None)  # the sources still hear of it, so that they let go
        elif self._refusal is not None:
            self.settle(receive.id, self._refusal)
        else:
            receive.advance(Event.PAIR)

    def settle(self, id: int, failure: Failure) -> None:
        """Ends a receive: in success if it has every byte, whatever prompted the call."""
        receive = self.receives.get(id)
        if receive is not None:
            self._end(receive, None if self._effects.fence(receive) else failure)

    def refused(self, link: int, id: int, failure: Failure) -> None:
        if id in self._by_link.get(link, {}):
            self.settle(id, failure)

    def link_lost(self, link: int, failure: Failure) -> None:
        for id in self._by_link.pop(link, {}):
            self.settle(id, failure)

    def depends_on(self, link: int) -> bool:
        return bool(self._by_link.get(link))

    def tick(self, now: float) -> None:
        for receive in [r for r in self.receives.values() if r.check_at <= now]:
            progress = self._effects.progress(receive)
            if failure := receive.overdue(now, progress, self._patience, "the sender's KV"):
                self.settle(receive.id, failure)

    def refuse_new(self, failure: Failure) -> None:
        self._refusal = failure

    def fail_all(self, failure: Failure) -> None:
        for id in list(self.receives):
            self.settle(id, failure)

    def _end(self, receive: Receive, failure: Failure | None) -> None:
        receive.advance(Event.COMPLETE if failure is None else Event.FAIL)
        del self.receives[receive.id]
        answer = messages.Ack(receive.id) if failure is None else messages.Fail(receive.id, failure)
        for link in receive.links:
            if self._by_link.get(link, {}).pop(receive.id, None):
                self._effects.tell(link, answer)
        self._effects.end(receive, failure)
