"""What the daemon knows of a rank's direct path, and what it asks of that."""

from collections.abc import Callable

from kvxferd._core.protocol import client
from kvxferd._core.protocol.direct import RingOffer
from kvxferd._core.protocol.framing import Message

Answer = Callable[[str | None], None]  # takes why the source cannot be read, or None


class DirectEnd:
    def __init__(self, offer: RingOffer, tell: Callable[[Message], None]) -> None:
        self.offer = offer
        self._tell = tell
        self._asked: dict[int, Answer] = {}

    def add_source(self, id: int, offer: RingOffer, answer: Answer) -> None:
        """Has the engine try to read from it. Call it again only after the answer."""
        self._asked[id] = answer
        self._tell(client.AddSource(id, offer))

    def remove_source(self, id: int) -> None:
        self._asked.pop(id, None)
        self._tell(client.RemoveSource(id))

    def hear(self, message: client.SourceTried) -> None:
        if answer := self._asked.pop(message.source, None):
            answer(message.problem)
