"""What the prefix pool asks of a tier. It never waits for one that is down.

A tier holds blocks as objects, whose records are checked on their way back; see store_plan.py. All
its I/O is done by a helper process, so that a call that hangs can be ended. fetch.py and uploads.py
move the blocks of any tier.
"""

import abc
import functools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.prefix.entry_plan import BlockPart, part_plan
from kvxferd._core.prefix.store_plan import ObjectFormat, Stretch, object_format
from kvxferd._daemon.prefix.host import HostPool, Scope
from kvxferd._daemon.prefix.placements import LocalGroup
from kvxferd._daemon.prefix.tiers.staging import Staging
from kvxferd._daemon.prefix.turns import Work
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.helper import Helper
from kvxferd._daemon.runtime.tasks import Tasks

REST_SECONDS = 10.0

Question = tuple[ObjectFormat, bytes]  # with keys


class MissingError(Exception):
    """A tier cannot bring a block. The text says why."""


class Objects(NamedTuple):
    """What a fetch wants of one format."""

    fmt: ObjectFormat
    keys: bytes
    records: range
    abandoned: Callable[[], bool]
    unpack: Callable[[list[Stretch]], Awaitable[None]]  # raises MissingError


class Read(NamedTuple):
    layer: int  # the first that it has bytes of
    bring: Callable[[int], Awaitable[None]]  # through this area; raises MissingError or HelperError


class Limits(NamedTuple):
    """A load fails if it falls so many seconds behind that rate."""

    seconds: float
    bytes_per_second: int
    key: str  # the config's, for the rate


class Tier(abc.ABC):
    name: str  # in metrics
    title: str  # in a sentence
    place: int  # as in hits.py
    is_local: bool  # its index is in this process, so asking it costs next to nothing
    waiting_max: int  # blocks that are yet to be written
    batch_alignment = 1  # in the write area

    def __init__(
        self, host: HostPool, staging: Staging, target: str, namespace: str, speed: Limits
    ) -> None:
        """`target` is the class that its helper process runs."""
        self.host, self.staging, self.speed = host, staging, speed
        self.helper = Helper(self.title, target, self._launch)
        self.counts = Counter[str]()  # for the metrics
        self.tasks = Tasks()
        self._namespace = namespace
        self._rests_until = 0.0

    @property
    def up(self) -> bool:
        return self.helper.up.is_set()

    @property
    def answers_lookups(self) -> bool:
        return self.up and time.monotonic() >= self._rests_until

    def rest(self, detail: str) -> None:
        """After a slow read, lookups leave it out for a while."""
        self._rests_until = time.monotonic() + REST_SECONDS

    async def close(self) -> None:
        await self.tasks.cancel()
        await self.helper.close()

    def format_of(self, local: LocalGroup, part: BlockPart) -> ObjectFormat | None:
        """None if such objects are too large for it."""
        fmt = object_format(self._namespace, local.model, local.layout, local.number, part)
        if needed := self.staging.size_for(fmt):
            _warn_of_size(self.title, local.model, f"raise {self.staging.key} to {needed}")
            return None
        return fmt

    def formats(self, local: LocalGroup) -> list[ObjectFormat]:
        """In which it may hold the group's blocks, the best first."""
        return [fmt for part in self._parts(local) if (fmt := self.format_of(local, part))]

    def why_absent(self, local: LocalGroup) -> str:
        if not self.formats(local):
            return f"its blocks are too large for {self.staging.key}"
        return self.lacks_a_key if self.up else f"{self.title} is down: {self.helper.problem}"

    @property
    def lacks_a_key(self) -> str:
        return f"neither the pool nor {self.title} holds every key"

    def store_objects(
        self, fmt: ObjectFormat, scope: Scope, keys: bytes, places: _native.Places
    ) -> _native.StoreObjects:
        entries = _native.PoolEntries(self.host.memory, _entry_plan(fmt, scope.tp_size), [places])
        return _native.StoreObjects(entries, fmt.layers, fmt.digest, keys, self.staging.memory)

    def _parts(self, local: LocalGroup) -> Sequence[BlockPart]:
        return local.own_parts

    @abc.abstractmethod
    async def start(self) -> None:
        """Raises StartError."""

    @abc.abstractmethod
    async def _launch(self) -> None:
        """Starts its helper process, each time that no earlier one is left."""

    @abc.abstractmethod
    def worth_asking(self, places: bytearray, end: int) -> range:
        """Which of the blocks before `end` it is to be asked for, given where they are."""

    @abc.abstractmethod
    def find(self, questions: list[Question], in_haste: bool) -> Work[list[bytes]]:
        """For each question, a 1 or a 0 for each key. It is 0 where it cannot say in time."""

    @abc.abstractmethod
    def reads(self, objects: Objects) -> Iterator[Read]:
        """Those that bring the records of all these objects, early layers first."""

    @abc.abstractmethod
    def discard(self, fmt: ObjectFormat, key: bytes) -> None:
        """A record of that object was wrong."""

    @abc.abstractmethod
    async def until_writable(self) -> None: ...

    @abc.abstractmethod
    async def holds(self, fmt: ObjectFormat, keys: bytes) -> Sequence[int]:
        """As `find`, before a write. Raises HelperError."""

    @abc.abstractmethod
    def write_bytes_max(self, fmt: ObjectFormat) -> int:
        """In one call, unless one object has more."""

    @abc.abstractmethod
    def arrange(self, fmt: ObjectFormat, batches: list[int]) -> list[Stretch]:
        """Where batches of so many objects go in the write area. Each is of one prompt."""

    @abc.abstractmethod
    async def write(self, fmt: ObjectFormat, batches: list[bytes]) -> bool:
        """Takes what was arranged, by the batches' keys. Returns whether those that it has refused
        are worth another try soon. Raises HelperError."""

    @abc.abstractmethod
    async def flush(self, model: str) -> tuple[int, str | None]:
        """How many blocks of the model it knows to have dropped, and why it may still hold some."""


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def _entry_plan(fmt: ObjectFormat, tp_size: int) -> _native.EntryPlan:
    return _native.EntryPlan(*part_plan(fmt.layout, fmt.group, fmt.part, fmt.layers, tp_size))


@functools.lru_cache(maxsize=256)
def _warn_of_size(title: str, model: str, fix: str) -> None:
    logs.warning(f"blocks are too large for {title}", model=model, fix=fix)
