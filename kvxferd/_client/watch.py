"""Follows where the node holds the blocks whose keys an engine has named."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvxferd._core import limits
from kvxferd._core.protocol import client as messages

_UNREAD_BYTES_MAX = 64 << 20


class PoolChange(NamedTuple):
    """A tier of this node has gained or lost one cache group's blocks for some keys."""

    keys: list[bytes]
    group: str
    tier: str  # "host" or "disk"
    held: bool


class Watch:
    """The daemon tells of all the model's blocks, by the digests of their keys. They are sorted out
    by the thread that asks for changes, so that the connection's own is never held up."""

    def __init__(self) -> None:
        self._arrived = threading.Condition()
        self._unread: deque[messages.Held | None] = deque()  # None: all counts as lost
        self._unread_bytes = 0
        self._named: OrderedDict[bytes, bytes] = OrderedDict()  # by digest, the latest last
        self._reading = threading.Lock()
        self._held: dict[tuple[str, str], dict[bytes, bytes]] = {}  # by group, tier and digest

    def name(self, keys: Sequence[bytes], packed: bytes) -> None:
        with self._arrived:
            for digest, key in zip(_digests(packed), keys, strict=True):
                self._named[digest] = bytes(key)
                self._named.move_to_end(digest)
            while len(self._named) > limits.KEYS_MAX:
                self._named.popitem(last=False)

    def hear(self, message: messages.Held) -> None:
        with self._arrived:
            self._unread.append(message)
            self._unread_bytes += 256 + len(message.keys)
            self._arrived.notify()
            if self._unread_bytes > _UNREAD_BYTES_MAX:
                self.lost()

    def lost(self) -> None:
        with self._arrived:
            self._unread, self._unread_bytes = deque([None]), 0
            self._arrived.notify()

    def changes(self, timeout: float) -> list[PoolChange]:
        """It may return none before its time, if those that came were of other keys."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._unread, min(timeout, threading.TIMEOUT_MAX))
        with self._reading:
            with self._arrived:
                unread, self._unread, self._unread_bytes = self._unread, deque(), 0
            found = [self._lose_all() if each is None else [self._apply(each)] for each in unread]
        return [change for changes in found for change in changes if change.keys]

    def _apply(self, message: messages.Held) -> PoolChange:
        held, keys = self._held.setdefault((message.group, message.tier), {}), []
        known = self._named, *self._held.values()
        for digest in _digests(message.keys):
            if not message.held:
                key = held.pop(digest, None)
            elif digest in held or len(held) >= limits.WATCHED_MAX:
                continue
            elif key := next(filter(None, (each.get(digest) for each in known)), None):
                held[digest] = key
            if key is not None:
                keys.append(key)
        return PoolChange(keys, message.group, message.tier, message.held)

    def _lose_all(self) -> list[PoolChange]:
        held, self._held = self._held, {}
        return [PoolChange(list(keys.values()), *where, False) for where, keys in held.items()]


def _digests(packed: bytes) -> Iterable[bytes]:
    size = limits.KEY_DIGEST_BYTES
    return (packed[at : at + size] for at in range(0, len(packed), size))
