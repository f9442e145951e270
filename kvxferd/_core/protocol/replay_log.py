"""What lets a link outlive its connection: no message on it is lost or heard twice.

Each end counts the messages that it has heard, and keeps its own until the other has counted them.
"""

from collections import deque

from kvxferd._core import limits
from kvxferd._core.protocol.framing import Message, ProtocolError
from kvxferd._core.protocol.peer import Heard


class ReplayLog:
    def __init__(self) -> None:
        self.live = True  # False from a break until the other end has said what it heard
        self._kept: deque[Message] = deque()
        self._confirmed = 0
        self._heard = 0
        self._reported = 0

    @property
    def overflowing(self) -> bool:
        return len(self._kept) > limits.UNCONFIRMED_MESSAGES_MAX

    def say(self, message: Message) -> bool:
        """Returns whether to send it now."""
        self._kept.append(message)
        return self.live

    def hear(self) -> None:
        self._heard += 1

    def interrupt(self) -> None:
        self.live = False

    @property
    def has_news(self) -> bool:
        return self._reported < self._heard

    def report(self) -> Heard:
        self._reported = self._heard
        return Heard(self._heard)

    def confirm(self, heard: Heard) -> None:
        if not 0 <= heard.count - self._confirmed <= len(self._kept):
            raise ProtocolError("a peer counted messages that were never sent, or lost some")
        for _ in range(heard.count - self._confirmed):
            self._kept.popleft()
        self._confirmed = heard.count

    def resume(self, heard: Heard) -> list[Message]:
        """For the first count on a new connection. Returns what to send again."""
        self.confirm(heard)
        self.live = True
        return list(self._kept)
