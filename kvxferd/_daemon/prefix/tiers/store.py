"""The cluster store as a tier. kvxferd/_helpers/store.py is its other end."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from kvxferd._core import limits
from kvxferd._core.prefix import hits
from kvxferd._core.prefix.entry_plan import BlockPart, part_bits, whole_part
from kvxferd._core.prefix.store_plan import ObjectFormat, Stretch, model_prefix
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.config.mooncake import mooncake_settings
from kvxferd._daemon.prefix.host import HostPool
from kvxferd._daemon.prefix.placements import LocalGroup, Placements
from kvxferd._daemon.prefix.tiers.base import (
    REST_SECONDS,
    Limits,
    MissingError,
    Objects,
    Question,
    Read,
    Tier,
)
from kvxferd._daemon.prefix.tiers.markers import MARKER_BYTES, Markers
from kvxferd._daemon.prefix.tiers.staging import Staging
from kvxferd._daemon.prefix.turns import KEY_BYTES, Work, key_at, positions
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.errors import StartError
from kvxferd._daemon.runtime.helper import Helper, HelperError

# A call moves no more, unless one object has more.
_READ_BYTES, _WRITE_BYTES, _CALL_OBJECTS = 32 << 20, 16 << 20, 256
_READS = 2  # under way, while as many are checked
_STAGE_BYTES = 2 << 20  # of one object, unless a layer has more
_PROBE_SECONDS = 1.0
# A master is back before the clients that lend it memory, and refuses everything until they are.
_SETTLING_SECONDS = 30.0


class StoreTier(Tier):
    name, title, place, is_local = "store", "the cluster store", hits.IN_STORE, False
    waiting_max = limits.UPLOADS_WAITING_MAX

    def __init__(self, config: Config, host: HostPool, placements: Placements) -> None:
        """Raises StartError."""
        self._config = store = config.store
        self._target, self._settings = _back_end(config)
        staging = Staging("store.staging_bytes", store.staging_bytes, 64, 2 * _READS)
        rate = store.min_read_bytes_per_second, "store.min_read_bytes_per_second"
        speed = Limits(store.timeout_seconds, *rate)
        super().__init__(host, staging, self._target, store.namespace, speed)
        self._placements = placements
        self._markers = Markers(store.namespace, self._exists, self._write_markers)
        self._reading = asyncio.Semaphore(_READS)
        # At the slowest rate that the config allows, the reads take a quarter of their time limit.
        self._read_bytes = min(
            _READ_BYTES, int(speed.bytes_per_second * speed.seconds / 4 / _READS)
        )
        self._lookups: dict[object, float] = {}  # unanswered ones, with their deadlines

    async def start(self) -> None:
        """Raises StartError, unless the config lets the store come later."""
        try:
            await self.helper.start()
        except HelperError as error:
            if self._config.required_at_start:
                raise StartError(f"store.kind is {self._config.kind}, but {error}") from None
            logs.warning("the cluster store is down", detail=error)
        self.helper.keep_running()
        self.tasks.start(self._probe_forever())

    async def _launch(self) -> None:
        await self._launch_as(self.helper, self._config.timeout_seconds)

    async def _launch_as(self, helper: Helper, seconds: float) -> None:
        await helper.launch(memory_fd=self.staging.fd, seconds=seconds, **self._settings)

    async def _call(self, method: str, prefix: str, keys: bytes, *more: int) -> Any:
        """Raises HelperError, at once while the store is down."""
        if not self.up:
            raise HelperError(self.helper.problem)
        seconds = self._config.timeout_seconds
        return await self.helper.call(seconds, method, prefix, keys.hex(), *more)

    async def _exists(self, prefix: str, keys: bytes) -> bytes:
        return bytes(await self._call("exists", prefix, keys))

    async def _probe_forever(self) -> None:
        """So that an idle node, too, knows how the store is, and which parts it may hold."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            with contextlib.suppress(HelperError):
                await self._exists("kvxferd-probe-", bytes(KEY_BYTES))
                await self._markers.refresh(set(self._placements.in_use()))

    # Lookups.

    @property
    def answers_lookups(self) -> bool:
        lookups, now = self._lookups, time.monotonic()
        slow = len(lookups) >= limits.STORE_LOOKUPS_MAX or next(iter(lookups.values()), now) < now
        return super().answers_lookups and not slow

    def _parts(self, local: LocalGroup) -> Sequence[BlockPart]:
        known = self._markers.parts(local.model, local.layout)
        useful = (p for p in known if part_bits(local.layout, local.number, p) & local.bits)
        return list(dict.fromkeys([*local.own_parts, *useful]))

    def worth_asking(self, places: bytearray, end: int) -> range:
        if (first := places.find(hits.ABSENT, 0, end)) < 0:
            return range(0)
        return range(first, places.rfind(hits.ABSENT, 0, end) + 1)[: limits.STORE_LOOKUP_KEYS_MAX]

    def find(self, questions: list[Question], in_haste: bool) -> Work[list[bytes]]:
        answer: asyncio.Future[list[bytes] | None] = asyncio.get_running_loop().create_future()
        seconds = self._config.lookup_timeout_seconds if in_haste else None
        if seconds is not None:
            self._lookups[answer] = time.monotonic() + seconds
        self.tasks.start(self._ask(questions, seconds, answer))
        yield answer
        return answer.result() or [bytes(len(keys) // KEY_BYTES) for _, keys in questions]

    async def _ask(
        self,
        questions: list[Question],
        seconds: float | None,
        answer: "asyncio.Future[list[bytes] | None]",
    ) -> None:
        asking = asyncio.create_task(self._answers(questions))
        try:
            await asyncio.wait([asking], timeout=seconds)
            self.counts["late_lookups"] += not asking.done()
            answer.set_result(asking.result() if asking.done() else None)
            await asking
        finally:
            self._lookups.pop(answer, None)

    async def _answers(self, questions: list[Question]) -> list[bytes] | None:
        try:
            return [await self._exists(fmt.prefix, keys) for fmt, keys in questions]
        except HelperError:
            return None

    # Loads.

    def rest(self, detail: str) -> None:
        super().rest(detail)
        logs.warning(detail, rest_seconds=REST_SECONDS)

    def reads(self, objects: Objects) -> Iterator[Read]:
        fmt, area = objects.fmt, self.staging.area_bytes
        whole: dict[int, int] = {}  # by object: from which record on a whole read has brought it
        for stage in fmt.stages(objects.records, min(_STAGE_BYTES, area)):
            for batch in self._batches(positions(objects.keys), fmt.bytes_of(stage), area):
                yield Read(
                    fmt.layers[stage.start], partial(self._read, objects, stage, batch, whole)
                )

    def _batches(self, objects: Sequence[int], size: int, room: int) -> Iterator[Sequence[int]]:
        """Divides ranges of that size among calls."""
        step = max(min(min(self._read_bytes, room) // size, _CALL_OBJECTS), 1)
        return (objects[at : at + step] for at in range(0, len(objects), step))

    async def _read(
        self, objects: Objects, stage: range, batch: Sequence[int], whole: dict[int, int], area: int
    ) -> None:
        fmt, size = objects.fmt, objects.fmt.bytes_of(stage)
        async with self._reading:
            wanted = [at for at in batch if whole.get(at, stage.stop) > stage.start]
            if objects.abandoned() or not wanted:
                return
            keys = b"".join(key_at(objects.keys, at) for at in wanted)
            answer = await self._call(
                "read", fmt.prefix, keys, area, fmt.offsets[stage.start], size
            )
        if answer is None:
            raise self._missing()
        on_ssd = set(answer)
        brought = [(n, at) for n, at in enumerate(wanted) if n not in on_ssd]
        if brought:
            records = stage.start, stage.stop
            await objects.unpack([(at, at + 1, *records, area + n * size) for n, at in brought])
        offloaded = [wanted[n] for n in answer]
        for some in self._batches(offloaded, fmt.object_bytes, self.staging.write_bytes):
            async with self.staging.writing:  # only that area is sure to hold a whole object
                await self._read_whole(objects, stage.start, some, whole)

    async def _read_whole(
        self, objects: Objects, record: int, batch: Sequence[int], whole: dict[int, int]
    ) -> None:
        """A store reads no range of an object on SSD. So all its further records come now."""
        fmt, area, end = objects.fmt, self.staging.write_area, objects.records.stop
        wanted = [at for at in batch if whole.get(at, end) > record]
        if objects.abandoned() or not wanted:
            return
        keys = b"".join(key_at(objects.keys, at) for at in wanted)
        if not await self._call("read_whole", fmt.prefix, keys, area, fmt.object_bytes):
            raise self._missing()
        starts = range(
            area + fmt.offsets[record], area + self.staging.write_bytes, fmt.object_bytes
        )
        pairs = zip(wanted, starts, strict=False)
        await objects.unpack(
            [(at, at + 1, record, whole.get(at, end), start) for at, start in pairs]
        )
        self.counts["from_ssd"] += sum(at not in whole for at in wanted)
        whole.update(dict.fromkeys(wanted, record))

    def _missing(self) -> MissingError:
        self.counts["missing"] += 1
        return MissingError(self.lacks_a_key)

    def discard(self, fmt: ObjectFormat, key: bytes) -> None:
        logs.warning("removing a damaged block from the cluster store", name=fmt.prefix + key.hex())
        self.tasks.start(self._remove(fmt, key))

    async def _remove(self, fmt: ObjectFormat, key: bytes) -> None:
        with contextlib.suppress(HelperError):
            await self._call("remove", fmt.prefix, key)

    # Saves.

    async def until_writable(self) -> None:
        await self.helper.up.wait()

    async def holds(self, fmt: ObjectFormat, keys: bytes) -> Sequence[int]:
        if fmt.part != whole_part(fmt.layout):
            await self._markers.announce(fmt)
        return await self._exists(fmt.prefix, keys)

    async def _write_markers(self, prefix: str, keys: bytes) -> None:
        staging = self.staging
        async with staging.writing:
            staging.clear(staging.write_area, len(positions(keys)) * MARKER_BYTES)
            await self._call("write", prefix, keys, staging.write_area, MARKER_BYTES)

    def write_bytes_max(self, fmt: ObjectFormat) -> int:
        return min(_WRITE_BYTES, self.staging.area_bytes, _CALL_OBJECTS * fmt.object_bytes)

    def arrange(self, fmt: ObjectFormat, batches: list[int]) -> list[Stretch]:
        area, records = self.staging.write_area, len(fmt.layers)
        return [(n, n + 1, 0, records, area + n * fmt.object_bytes) for n in range(sum(batches))]

    async def write(self, fmt: ObjectFormat, batches: list[bytes]) -> bool:
        keys, size = b"".join(batches), fmt.object_bytes
        taken = await self._call("write", fmt.prefix, keys, self.staging.write_area, size)
        refused: int = len(positions(keys)) - taken
        self.counts.update(stored=taken, refused=refused, write_bytes=taken * size)
        return refused > 0 and time.monotonic() < self.helper.since + _SETTLING_SECONDS

    async def flush(self, model: str) -> tuple[int, str | None]:
        """The store looks at every name that it has, and its client has one time limit for all
        calls. So this has a client of its own."""
        async with self.staging.writing:
            pass  # a write that was under way has landed
        seconds, prefix = limits.FLUSH_SECONDS_MAX, model_prefix(self._namespace, model)
        helper = Helper(
            "the flush's client", self._target, lambda: self._launch_as(helper, seconds)
        )
        if self._config.kind == "memcache":  # it removes by name, or all that any client has stored
            return 0, (
                "this store cannot drop one model's blocks; change the model's name or "
                "store.namespace"
            )
        try:
            if not self.up:
                raise HelperError(self.helper.problem)
            await helper.start()
            await helper.call(seconds, "remove_all", prefix)
        except HelperError as error:
            return 0, f"the cluster store is down ({error}); flush again when it is back"
        finally:
            await helper.close()
        return 0, None


def _back_end(config: Config) -> tuple[str, dict[str, Any]]:
    """For each `store.kind`: the class that its helper process runs, and that one's arguments."""
    store = config.store
    match store.kind:
        case "mooncake":
            own = {"master": str(store.master), "metadata_server": store.metadata_server}
            return "kvxferd._helpers.mooncake_store:MooncakeStore", own | mooncake_settings(config)
        case "memcache":
            settings = {"config_file": store.config_file, "device_id": store.device_id}
            return "kvxferd._helpers.memcache_store:MemcacheStore", settings
    raise AssertionError(store.kind)
