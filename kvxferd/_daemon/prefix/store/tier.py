"""What the prefix pool asks of the cluster store. It never waits for a store that is down."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.layout.layout import Layout
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.prefix.index import Entry, PrefixIndex, Reservation
from kvxferd._core.prefix.store_plan import ObjectFormat, model_prefix
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.prefix.store.client import StoreClient
from kvxferd._daemon.prefix.store.fetch import Fetch
from kvxferd._daemon.prefix.store.uploads import Uploads
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.errors import StartError, memory_for
from kvxferd._daemon.runtime.helper import HelperError
from kvxferd._daemon.runtime.tasks import Tasks

_PROBE_SECONDS = 1.0
_FLUSH_SECONDS = 20.0


class StoreTier:
    def __init__(self, config: Config, index: PrefixIndex, memory: _native.Mapping) -> None:
        """Raises StartError."""
        with memory_for("store.staging_bytes"):
            self.client = StoreClient(config, memory)
        self.uploads = Uploads(self.client, index)
        self._index = index
        self._fetches: dict[Entry, Fetch] = {}
        self._lookups: dict[object, float] = {}  # unanswered ones, with their deadlines
        self._tasks = Tasks()

    @property
    def up(self) -> bool:
        return self.client.helper.up.is_set()

    async def start(self) -> None:
        """Raises StartError, unless the config lets the store come later."""
        try:
            await self.client.helper.start()
        except HelperError as error:
            if self.client.config.required_at_start:
                raise StartError(f"store.kind is {self.client.config.kind}, but {error}") from None
            logs.warning("the cluster store is down", detail=error)
        self.client.helper.keep_running()
        self._tasks.start(self.uploads.run())
        self._tasks.start(self._probe_forever())

    async def close(self) -> None:
        await self._tasks.cancel()
        await self.client.helper.close()

    def lookup(
        self, model: str, layout: Layout, keys: Sequence[bytes], answer: Callable[[int], None]
    ) -> None:
        """Answers once and in time, with how many leading keys a load could bring."""
        fmt, lookups = self.client.format_of(model, layout), self._lookups
        here = self._index.survey(model, layout, keys)
        lacking = [at for at, is_here in enumerate(here) if not is_here]
        certain = lacking[0] if lacking else len(here)
        now = time.monotonic()
        slow = len(lookups) >= limits.STORE_LOOKUPS_MAX or next(iter(lookups.values()), now) < now
        if fmt is None or not lacking or slow or not self.up or now < self.client.rests_until:
            answer(certain)
            return
        asked = lacking[: limits.STORE_LOOKUP_KEYS_MAX]
        ends = [*lacking, len(here)]  # where the hit ends, for each number of leading answers

        def conclude(held: int) -> None:
            self.client.counts["hit"] += held
            answer(ends[held])

        lookups[conclude] = now + self.client.config.lookup_timeout_seconds
        self._tasks.start(self._ask(fmt, [keys[at] for at in asked], conclude))

    def begin_load(
        self, desc: RankDescriptor, keys: Sequence[bytes], first_block: int
    ) -> tuple[Reservation, set[Fetch]] | str:
        """The load's reservation and what it has to follow, or why it cannot be."""
        fmt = self.client.format_of(desc.model, desc.layout)
        if fmt is None:
            return "its blocks are too large for store.staging_bytes"
        if not self.up:
            return f"the cluster store is down: {self.client.helper.problem}"
        reservations = self._index.begin_fetch(desc, keys, first_block)
        if reservations is None:
            return "the pool is saving some of them, or has no room to bring them from the store"
        held, filling = reservations
        if filling.entries:
            fetch = Fetch(self.client, fmt, filling.entries)
            self._fetches |= dict.fromkeys(filling.entries, fetch)
            self._tasks.start(fetch.run(partial(self._fetched, fetch, filling)))
        return held, {self._fetches[entry] for entry in held.entries if entry.coming}

    async def flush(self, model: str) -> str | None:
        """Returns why the store may still hold blocks of the model."""
        helper, prefix = self.client.helper, model_prefix(self.client.config.namespace, model)
        try:
            async with self.uploads.writing:
                if not self.up:
                    raise HelperError(helper.problem)
                if await helper.call(_FLUSH_SECONDS, "remove_all", prefix):
                    return None
        except HelperError as error:
            return f"the cluster store is down ({error}); flush again when it is back"
        return (
            "this store cannot drop one model's blocks; change the model's name or store.namespace"
        )

    async def _ask(
        self, fmt: ObjectFormat, keys: list[bytes], conclude: Callable[[int], None]
    ) -> None:
        asking = asyncio.create_task(self._count_held(fmt, keys))
        try:
            await asyncio.wait([asking], timeout=self._lookups[conclude] - time.monotonic())
            self.client.counts["late_lookups"] += not asking.done()
            conclude(asking.result() if asking.done() else 0)
            await asking
        finally:
            del self._lookups[conclude]

    async def _count_held(self, fmt: ObjectFormat, keys: list[bytes]) -> int:
        try:
            held: list[bool] = await self.client.call("exists", fmt.prefix, keys)
        except HelperError:
            return 0
        return [*held, False].index(False)

    def _fetched(self, fetch: Fetch, filling: Reservation) -> None:
        for entry in filling.entries:
            del self._fetches[entry]
        self._index.release(filling, fetch.failure is None)

    async def _probe_forever(self) -> None:
        """So that an idle node, too, knows how the store is."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            with contextlib.suppress(HelperError):
                await self.client.call("exists", "kvxferd-probe-", [bytes(limits.KEY_DIGEST_BYTES)])
