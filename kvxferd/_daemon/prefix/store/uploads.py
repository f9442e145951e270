"""Copies whole entries of the prefix pool to the store, in the background."""

import asyncio
import itertools
import time
from collections import OrderedDict

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.prefix.index import Entry, PrefixIndex
from kvxferd._core.prefix.store_plan import ObjectFormat
from kvxferd._daemon.prefix.store.client import StoreClient
from kvxferd._daemon.runtime.helper import HelperError

_ROUND_ENTRIES = 256
# A master is back before the clients that lend it memory, and refuses everything until they are.
_SETTLING_SECONDS, _RETRY_SECONDS = 30.0, 0.5


class Uploads:
    """An entry that waits is not held: if the pool evicts it first, the store goes without."""

    def __init__(self, client: StoreClient, index: PrefixIndex) -> None:
        self.waiting = OrderedDict[Entry, None]()
        self.writing = asyncio.Lock()
        self._client, self._index = client, index
        self._has_work = asyncio.Event()

    def offer(self, entries: list[Entry]) -> None:
        """With the blocks before them, which the store may have lost and without which they are no
        hit."""
        chain, before = [], entries[0].parent if entries else None
        while before is not None and before not in self.waiting:
            chain.append(before)
            before = before.parent
        self.waiting |= dict.fromkeys(e for e in (*reversed(chain), *entries) if e.whole)
        while len(self.waiting) > limits.UPLOADS_WAITING_MAX:
            self.waiting.popitem(last=False)
            self._client.counts["dropped"] += 1
        self._has_work.set()

    async def run(self) -> None:
        helper, counts = self._client.helper, self._client.counts
        while True:
            while not self.waiting:
                self._has_work.clear()
                await self._has_work.wait()
            await helper.up.wait()
            oldest = itertools.islice(self.waiting, _ROUND_ENTRIES)
            scope, alike = next(itertools.groupby(oldest, lambda entry: entry.scope))
            entries, refused = list(alike), counts["refused"]
            try:
                if fmt := self._client.format_of(*scope.name):
                    await self._upload(fmt, entries)
            except HelperError:
                continue  # they wait for its return
            if counts["refused"] > refused and time.monotonic() < helper.since + _SETTLING_SECONDS:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            for entry in entries:
                self.waiting.pop(entry, None)

    async def _upload(self, fmt: ObjectFormat, entries: list[Entry]) -> None:
        client = self._client
        stored = await client.call("exists", fmt.prefix, [entry.key for entry in entries])
        new = [entry for entry, there in zip(entries, stored, strict=True) if not there]
        for batch in client.batches(len(new), fmt.object_bytes):
            async with self.writing:
                listed = [entry for entry in new[batch.start : batch.stop] if entry.listed]
                client.counts["dropped"] += len(batch) - len(listed)
                if listed:
                    await self._write(fmt, listed)

    async def _write(self, fmt: ObjectFormat, entries: list[Entry]) -> None:
        client, size = self._client, fmt.object_bytes
        held = self._index.hold(entries)
        await asyncio.to_thread(self._pack, client.store_objects(fmt, entries), len(entries), size)
        self._index.release(held, True)
        keys = [entry.key for entry in entries]
        taken = await client.call("write", fmt.prefix, keys, client.write_area, size)
        client.counts.update(stored=taken, refused=len(keys) - taken, write_bytes=taken * size)

    def _pack(self, store_objects: _native.StoreObjects, count: int, size: int) -> None:
        for index in range(count):
            store_objects.pack(index, self._client.write_area + index * size)
