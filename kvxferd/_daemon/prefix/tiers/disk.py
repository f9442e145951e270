"""The node's disk as a tier. kvxferd/_helpers/disk_store.py is its other end.

Whatever changes the set of files, or a file's size, holds the write area's lock.
"""

import asyncio
import contextlib
import errno
import itertools
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.prefix import hits
from kvxferd._core.prefix.disk_plan import (
    PAGE_BYTES,
    ROW_BYTES,
    BatchRun,
    DiskRead,
    plan_reads,
    whole_pages,
)
from kvxferd._core.prefix.store_plan import ObjectFormat, Stretch, model_prefix
from kvxferd._daemon.config.keys import PoolConfig
from kvxferd._daemon.prefix.host import HostPool
from kvxferd._daemon.prefix.tiers.base import Limits, MissingError, Objects, Question, Read, Tier
from kvxferd._daemon.prefix.tiers.disk_files import DiskFile, DiskFiles
from kvxferd._daemon.prefix.tiers.staging import Staging
from kvxferd._daemon.prefix.turns import KEY_BYTES, Work, keys_in, positions, slices
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.errors import StartError
from kvxferd._daemon.runtime.helper import HelperError

CAUSES = ("full", "read_only", "slow", "missing", "damaged", "other")
_CAUSE_OF = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "full"),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), "read_only"),
    errno.ENOENT: "missing",
    errno.ENODATA: "damaged",
}
_CALL_BYTES = 16 << 20
_READ_AREAS = 8  # so that the disk has reads waiting while others are checked
_LAST_STAGE_BYTES = 20 << 20  # of all of a fetch's blocks
_CALL_SECONDS = 30.0  # after which the disk counts as down. A load gives up much sooner
_OPEN_SECONDS, _SCAN_SECONDS = 3.0, 0.25  # that the daemon's start waits for each
_SYNC_SECONDS = 1.0
_REPEAT_SECONDS = 600.0  # before a cause is logged again


class DiskTier(Tier):
    name, title, place, is_local = "disk", "the disk tier", hits.ON_DISK, True
    waiting_max, batch_alignment = limits.DISK_WAITING_MAX, PAGE_BYTES

    def __init__(self, config: PoolConfig, host: HostPool) -> None:
        """Raises StartError."""
        staging = Staging(
            "pool.disk_staging_bytes", config.disk_staging_bytes, PAGE_BYTES, _READ_AREAS
        )
        rate = config.disk_min_read_bytes_per_second, "pool.disk_min_read_bytes_per_second"
        speed = Limits(config.disk_timeout_seconds, *rate)
        super().__init__(host, staging, "kvxferd._helpers.disk_store:DiskStore", "", speed)
        self.path = config.disk_path
        self.files = DiskFiles(config.disk_bytes, host.watchers)
        self.errors = Counter(dict.fromkeys(CAUSES, 0))
        self._scanned = asyncio.Event()
        self._since: float | None = None  # when the helper came up whose folder `files` describes
        self._refusal: str | None = None
        self._unflushed: set[str] = set()  # the prefixes of models whose flush has failed
        self._logged: dict[str, float] = {}  # by cause

    @property
    def up(self) -> bool:
        return super().up and self._since == self.helper.since

    @property
    def state(self) -> str:
        return "down" if not self.up else "ready" if self._scanned.is_set() else "scanning"

    async def start(self) -> None:
        """Raises StartError only for a folder that is not this daemon's to use."""
        opened = asyncio.Event()
        self.tasks.start(self._serve_forever(opened))
        await _wait(opened, _OPEN_SECONDS)
        if self._refusal is not None:
            raise StartError(f"pool.disk_path: {self._refusal}")
        if super().up:
            await _wait(self._scanned, _SCAN_SECONDS)

    async def _launch(self) -> None:
        await self.helper.launch(memory_fd=self.staging.fd, path=self.path)
        self._refusal = await self.helper.call(_CALL_SECONDS, "open")
        if self._refusal is not None:
            self.helper.end(self._refusal)

    async def _call(self, method: str, *arguments: Any, seconds: float = _CALL_SECONDS) -> Any:
        if not self.up:
            raise HelperError(self.helper.problem)
        return await self.helper.call(seconds, method, *arguments)

    def _report(self, cause: str, detail: str) -> None:
        self.errors[cause] += 1
        if (now := time.monotonic()) >= self._logged.get(cause, now):
            self._logged[cause] = now + _REPEAT_SECONDS
            logs.warning("the disk tier gives misses", path=self.path, cause=cause, detail=detail)

    def _report_error(self, attempt: str, number: int) -> str:
        self._report(cause := _CAUSE_OF.get(number, "other"), f"{attempt}: {os.strerror(number)}")
        return cause

    # The folder's life.

    async def _serve_forever(self, opened: asyncio.Event) -> None:
        try:
            await self.helper.start()
        except HelperError as error:
            self.errors["other"] += 1
            if self._refusal is None:
                logs.warning("the disk tier is down", detail=error)
        opened.set()
        self.helper.keep_running()
        while True:
            await self.helper.up.wait()
            self._since = self.helper.since
            with contextlib.suppress(HelperError):
                async with self.staging.writing:
                    await self._scan()
                self._scanned.set()
                while True:
                    await asyncio.sleep(_SYNC_SECONDS)
                    if number := await self._call("sync"):
                        self._report_error("syncing", number)
            self._scanned.clear()
            self._since = None
            self.errors["slow" if "no answer" in self.helper.problem else "missing"] += 1
            async with self.staging.writing:
                await self._forget(list(self.files.by_age.values()))

    async def _scan(self) -> None:
        """Blocks become hits as their keys are read, the newest first."""
        files, began = self.files, time.monotonic()
        for prefix in list(self._unflushed):
            await self._remove_all(prefix)
        count, files.last_serial = await self._call("list_files")
        while len(files.by_age) < count:
            for stem, *sizes in await self._call("listed", len(files.by_age)):
                files.add(stem, *sizes)
        newest_first = list(reversed(files.by_age.values()))
        await self._make_room(0)
        for file in newest_first:
            if not file.is_going and not file.stem.startswith(tuple(self._unflushed)):
                await self._scan_file(file)
        seconds = round(time.monotonic() - began, 3)
        logs.info("read the disk tier's keys", blocks=files.index.blocks, seconds=seconds)

    async def _scan_file(self, file: DiskFile) -> None:
        area, step, damaged = self.staging.write_area, limits.KEYS_PER_TURN * ROW_BYTES, 0
        most = min(self.staging.write_bytes, _CALL_BYTES)
        for offset in range(0, file.keys_bytes, most):
            size = min(most, file.keys_bytes - offset)
            if number := await self._call("read_keys", file.stem, offset, size, area):
                self._report_error(f"reading the keys of {file.stem}", number)
                return
            rows = memoryview(self.staging.memory)[area : area + size]
            for at in range(0, size, step):
                damaged += self.files.add_rows(file, bytes(rows[at : at + step]))
                await asyncio.sleep(0)
        if damaged:
            self.counts["damaged"] += damaged
            self._report("damaged", f"{damaged} of the blocks in {file.stem} are torn or damaged")

    async def _forget(self, files: Sequence[DiskFile]) -> int:
        """Returns how many blocks they had."""

        def work() -> Work[int]:
            count = 0
            for file in files:
                count += yield from self.files.forget_blocks(file)
                self.files.remove(file)
                yield 4
            return count

        return await self.host.turns.finish(work())

    async def _delete(self, file: DiskFile) -> bool:
        """One that stays on the disk keeps its blocks and its room, and the next goes before it."""
        if file.number not in self.files.by_age:
            return True
        file.is_going = True
        if number := await self._call("remove", file.stem):
            self._report_error(f"removing {file.stem}", number)
            file.is_going = False
            self.files.use([file.number])
        else:
            self.counts["evicted"] += await self._forget([file])
        return not number

    async def _make_room(self, size: int) -> bool:
        files = self.files
        while files.used_bytes + size > files.capacity:
            if size > files.capacity or not await self._delete(next(iter(files.by_age.values()))):
                return False
        return True

    async def flush(self, model: str) -> tuple[int, str | None]:
        self._unflushed.add(prefix := model_prefix("", model))
        async with self.staging.writing:
            doomed = [file for file in self.files.by_age.values() if file.stem.startswith(prefix)]
            count = 0
            for file in doomed:
                count += await self.host.turns.finish(self.files.forget_blocks(file))
            try:
                problem = await self._remove_all(prefix)
            except HelperError as error:
                problem = str(error)
            await self._forget([] if problem else doomed)
        again = f"{self.path} may keep its blocks ({problem}); flush again when that is mended"
        return count, problem and again

    async def _remove_all(self, prefix: str) -> str | None:
        if number := await self._call("remove_all", prefix, seconds=limits.FLUSH_SECONDS_MAX):
            self._report_error("flushing", number)
            return os.strerror(number)
        self._unflushed.discard(prefix)
        return None

    # Lookups.

    def worth_asking(self, places: bytearray, end: int) -> range:
        return range(end)  # so that what is used from memory stays on the disk too

    def find(self, questions: list[Question], in_haste: bool) -> Work[list[bytes]]:
        answers = []
        for fmt, keys in questions:
            flags = []
            for part in reversed(list(slices(positions(keys)))):
                flags.append(self._find(fmt, keys_in(keys, part)))
                yield len(part)
            answers.append(b"".join(reversed(flags)))
        return answers

    def _find(self, fmt: ObjectFormat, keys: bytes) -> bytes:
        flags, numbers = self.files.index.find(fmt.digest, keys)
        self.files.use(reversed(numbers))  # a prefix's beginning is the last to go
        return flags

    # Loads.

    def rest(self, detail: str) -> None:
        super().rest(detail)
        self._report("slow", detail)

    def reads(self, objects: Objects) -> Iterator[Read]:
        fmt, most = objects.fmt, min(_CALL_BYTES, self.staging.area_bytes)
        last = _LAST_STAGE_BYTES / len(positions(objects.keys))
        for stage in fmt.stages(objects.records, most, last):
            layer, lacking = fmt.layers[stage.start], list[range]()
            for read in plan_reads(fmt, stage, self._runs(objects, lacking), most):
                yield Read(layer, partial(self._read, objects, None if lacking else read))

    def _runs(self, objects: Objects, lacking: list[range]) -> Iterator[BatchRun]:
        """It stops at a slice of which a block has gone, and adds that to `lacking`."""
        for part in slices(positions(objects.keys)):
            runs = self.files.index.locate(objects.fmt.digest, keys_in(objects.keys, part))
            if runs is None:
                lacking.append(part)
                return
            yield from runs

    async def _read(self, objects: Objects, read: DiskRead | None, area: int) -> None:
        known = self.files.by_age
        if read is None or any(number not in known for number, *_ in read.ranges):
            self.counts["missing"] += 1
            raise MissingError(self.lacks_a_key)
        files = [known[number] for number, *_ in read.ranges]
        ranges = [(known[n].stem, offset, size, area + at) for n, offset, size, at in read.ranges]
        if failed := await self._call("read", ranges):
            file, number = files[failed[0]], failed[1]
            self.counts["missing"] += 1
            turns = self.host.turns
            lost = 0 if file.is_going else await turns.finish(self.files.forget_blocks(file))
            if lost:
                self._report_error(f"reading {file.stem}", number)
                self.tasks.start(self._delete_later(file))
            raise MissingError(f"the disk tier cannot read a block: {os.strerror(number)}")
        await objects.unpack([(a, b, c, d, area + at) for a, b, c, d, at in read.stretches])

    async def _delete_later(self, file: DiskFile) -> None:
        async with self.staging.writing:
            with contextlib.suppress(HelperError):
                await self._delete(file)

    def discard(self, fmt: ObjectFormat, key: bytes) -> None:
        """With the blocks that were written beside it, so that one save mends them all."""
        for number, _, first_row, blocks, _, _ in self.files.index.locate(fmt.digest, key) or ():
            file = self.files.by_age[number]
            self.files.forget_rows(file, range(first_row, first_row + blocks))
            self._report("damaged", f"a block in {file.stem} has failed its check")
            self.tasks.start(self._erase_rows(file, first_row, blocks))

    async def _erase_rows(self, file: DiskFile, first: int, count: int) -> None:
        with contextlib.suppress(HelperError):
            await self._call("erase_keys", file.stem, first * ROW_BYTES, count * ROW_BYTES)

    # Saves.

    async def until_writable(self) -> None:
        await self._scanned.wait()

    async def holds(self, fmt: ObjectFormat, keys: bytes) -> Sequence[int]:
        return self._find(fmt, keys)

    def write_bytes_max(self, fmt: ObjectFormat) -> int:
        return min(_CALL_BYTES, self.staging.write_bytes, self.files.file_bytes)

    def arrange(self, fmt: ObjectFormat, batches: list[int]) -> list[Stretch]:
        stretches, entry, at = [], 0, self.staging.write_area
        for count in batches:
            stretches.append((entry, entry + count, 0, len(fmt.layers), at))
            size = count * fmt.object_bytes
            self.staging.clear(at + size, whole_pages(size) - size)  # it may hold other KV
            entry, at = entry + count, at + whole_pages(size)
        return stretches

    async def write(self, fmt: ObjectFormat, batches: list[bytes]) -> bool:
        count, files = sum(map(len, batches)) // KEY_BYTES, self.files
        cause = await self._append(fmt, batches)
        if cause == "missing":  # its file was deleted, so it begins another
            cause = await self._append(fmt, batches)
        # The disk has less room than the config says. So the oldest blocks make way even now.
        while (
            cause == "full"
            and files.by_age
            and await self._delete(next(iter(files.by_age.values())))
        ):
            cause = await self._append(fmt, batches)
        if cause is None:
            self.counts.update(stored=count, write_bytes=count * fmt.object_bytes)
            self.host.watchers.tell(fmt.digest, "disk", True, b"".join(batches))
        else:
            self.counts["refused"] += count
        return False

    async def _append(self, fmt: ObjectFormat, batches: list[bytes]) -> str | None:
        """Returns the cause of its failure."""
        sizes = [whole_pages(len(keys) // KEY_BYTES * fmt.object_bytes) for keys in batches]
        files, rows_bytes = self.files, sum(map(len, batches)) // KEY_BYTES * ROW_BYTES
        if not self._scanned.is_set():
            raise HelperError(self.helper.problem)
        if (needed := sum(sizes) + whole_pages(rows_bytes)) > files.capacity:
            self._report("full", f"pool.disk_bytes has no room for a block of {needed} bytes")
        if not await self._make_room(needed):
            return "other"
        file = files.open_file(fmt, sum(sizes))
        edges = [at // PAGE_BYTES for at in itertools.accumulate(sizes, initial=file.blocks_bytes)]
        rows = b"".join(map(partial(_native.DiskIndex.rows, fmt.digest), batches, edges, edges[1:]))
        blocks = file.blocks_bytes, self.staging.write_area, sum(sizes)
        if number := await self._call("write", file.stem, *blocks, file.keys_bytes, rows.hex()):
            files.seal(file)
            if not file.blocks_bytes:
                files.remove(file)
            return self._report_error(f"writing {file.stem}", number)
        files.grow(file, sum(sizes), rows_bytes)
        files.add_rows(file, rows)
        return None


async def _wait(event: asyncio.Event, seconds: float) -> None:
    waiting = asyncio.create_task(event.wait())
    await asyncio.wait([waiting], timeout=seconds)
    waiting.cancel()
