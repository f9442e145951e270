"""The client's side of the prefix pool: keys, saves, loads and lookups."""

import hashlib
import itertools
import threading
from concurrent import futures
from typing import Any

from kvxferd._client.cache import Cache, by_group
from kvxferd._client.connection import Connection
from kvxferd._client.open_transfers import OpenTransfers
from kvxferd._client.readers import Reader
from kvxferd._client.transfer import Transfer
from kvxferd._core import checks, limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.prefix.entry_plan import can_be_pooled
from kvxferd._core.protocol import client as messages

_LOOKUP_SECONDS = 0.25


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


def checked_blocks(
    keys: bytes, blocks: Any, first_block: Any, cache: Cache
) -> tuple[list[int], int]:
    if not can_be_pooled(cache.layout):
        raise ValueError("the prefix pool takes layouts of one group, without a window or a state")
    (blocks,) = by_group(blocks, cache.layout)
    table, count = checks.block_table(blocks, cache.blocks), len(keys) // limits.KEY_DIGEST_BYTES
    if len(table) != count:
        raise ValueError(f"give one block for each key, not {len(table)} for {count}")
    if len(set(table)) < count:
        raise ValueError("a block stands twice in the block table")
    most = limits.INT32_MAX // cache.layout.block_size - count
    return table, checks.integer("first_block", first_block, 0, most)


class Save(Reader):
    _side = "engine"

    def __init__(
        self,
        open_transfers: OpenTransfers,
        cache: Cache,
        timeout: float | None,
        table: list[int],
        first_block: int,
        slot: int | None,
    ) -> None:
        super().__init__(
            open_transfers, f"save-{next(open_transfers.labels)}", cache, timeout, table, slot
        )
        self._first_block = first_block
        self._first_token = first_block * cache.layout.block_size
        self._tokens = len(table) * cache.layout.block_size
        self._reached = 0  # in the request's tokens

    def _enter_step(self, cached: int, new: int) -> int | None:
        """How many of its tokens are final when the step has written a layer."""
        if cached < self._reached:
            # The blocks may be another request's by now, and a miss is better than a wrong hit.
            self._open_transfers.abort(
                self, Failure(Reason.CANCELLED, "its slot's request started over")
            )
            return None
        self._reached = cached + new
        tokens = min(self._reached - self._first_token, self._tokens)
        if tokens == self._tokens:
            self._release_slot()
        return max(tokens, 0)

    def _release_slot(self) -> None:
        if self._slot is not None and self in (
            saves := self._open_transfers.saves.get(self._slot, [])
        ):
            saves.remove(self)
            if not saves:
                del self._open_transfers.saves[self._slot]


class Load(Transfer):
    _side = "engine"
    _gated = True

    def __init__(
        self, open_transfers: OpenTransfers, cache: Cache, timeout: float | None, table: list[int]
    ) -> None:
        super().__init__(
            open_transfers, f"load-{next(open_transfers.labels)}", cache.layers, timeout
        )
        self._table = table

    def _on_end(self) -> None:
        if self._failure is None:
            self._on_told()

    def _on_told(self) -> None:
        self._open_transfers.pending_loads.forget(self, self._table)
        self._table = []


class Lookups:
    def __init__(self, lock: threading.Lock, connection: Connection) -> None:
        self._lock = lock
        self._connection = connection
        self._numbers = itertools.count(1)
        self._asked: dict[int, futures.Future[tuple[int, int]]] = {}
        self._overdue: int | None = None  # while it has no answer, nobody waits for another

    def ask(self, keys: bytes) -> tuple[int, int]:
        answer: futures.Future[tuple[int, int]] = futures.Future()
        with self._lock:
            if not keys or not self._connection.up or self._overdue is not None:
                return 0, 0
            number = next(self._numbers)
            self._asked[number] = answer
            self._connection.post(messages.Lookup(number, keys))
        try:
            return answer.result(_LOOKUP_SECONDS)
        except futures.TimeoutError:
            with self._lock:
                if number in self._asked:
                    self._overdue = number
            return 0, 0

    # These need the lock.

    def answer(self, number: int, found: int, remote: int = 0) -> None:
        if (asked := self._asked.pop(number, None)) is not None:
            asked.set_result((found, found - remote))
        if number == self._overdue:
            self._overdue = None

    def lost(self) -> None:
        for number in list(self._asked):
            self.answer(number, 0)
