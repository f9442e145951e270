"""The client's side of the prefix pool: keys and lookups."""

import hashlib
import itertools
import threading
from concurrent import futures
from typing import Any

from kvxferd._client.connection import Connection
from kvxferd._core import checks, limits
from kvxferd._core.protocol import client as messages

_LOOKUP_SECONDS, _LOOKUP_SECONDS_PER_KEY = 0.25, 2e-6

_Hits = tuple[int, int, int]  # the keys that memory, the disk and the store add to a hit
_NONE = 0, 0, 0


def key_salt(hello: messages.Attach) -> bytes:
    """An older daemon files a renamed model's blocks under its former name, which other KV may
    have too. So the new name goes into each key."""
    if hello.renamed_model is None:
        return b""
    return hashlib.blake2b(hello.model.encode(), digest_size=hashlib.blake2b.SALT_SIZE).digest()


def packed_keys(keys: Any, salt: bytes = b"") -> bytes:
    """The daemon gets a digest of each key, so that it costs the same whatever its length."""
    try:
        if isinstance(keys, str | bytes | bytearray | dict | set):
            raise TypeError
        count = len(keys)
    except TypeError:
        raise ValueError(f"keys must be a list of bytes, not {checks.brief(keys)}") from None
    if count > limits.KEYS_MAX:
        raise ValueError(f"a call takes at most {limits.KEYS_MAX} keys, not {count}")
    digests, empty = [], hashlib.blake2b(digest_size=limits.KEY_DIGEST_BYTES, salt=salt)
    for key in keys:
        if not isinstance(key, bytes | bytearray) or not 0 < len(key) <= limits.KEY_BYTES_MAX:
            raise ValueError(
                f"a key must be 1 to {limits.KEY_BYTES_MAX} bytes, not {checks.brief(key)}"
            )
        (digest := empty.copy()).update(key)
        digests.append(digest.digest())
    if len(set(digests)) < count:
        raise ValueError("a key stands twice: each must be a hash of the whole prefix up to it")
    return b"".join(digests)


def count_of(packed: bytes) -> int:
    return len(packed) // limits.KEY_DIGEST_BYTES


class Lookups:
    def __init__(self, lock: threading.Lock, connection: Connection) -> None:
        self._lock = lock
        self._connection = connection
        self._numbers = itertools.count(1)
        self._asked: dict[int, futures.Future[_Hits]] = {}
        self._overdue: int | None = None  # while it has no answer, nobody waits for another

    def ask(self, keys: bytes) -> _Hits:
        answer: futures.Future[_Hits] = futures.Future()
        with self._lock:
            if not keys or not self._connection.up or self._overdue is not None:
                return _NONE
            number = next(self._numbers)
            self._asked[number] = answer
            self._connection.post(messages.Lookup(number, keys))
        try:
            return answer.result(_LOOKUP_SECONDS + _LOOKUP_SECONDS_PER_KEY * count_of(keys))
        except futures.TimeoutError:
            with self._lock:
                if number in self._asked:
                    self._overdue = number
            return _NONE

    # These need the lock.

    def answer(self, found: messages.Found) -> None:
        if (asked := self._asked.pop(found.number, None)) is not None:
            remote, disk = found.remote_blocks, found.disk_blocks
            asked.set_result((found.blocks - remote, disk, remote - disk))
        if found.number == self._overdue:
            self._overdue = None

    def lost(self) -> None:
        for number in list(self._asked):
            self.answer(messages.Found(number, 0))
