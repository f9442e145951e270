"""The prefix pool: carries out the index's decisions on native streams."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.layout import Layout
from kvxferd._core.planning.plan import plan
from kvxferd._core.prefix.entry_plan import GRAIN_BYTES, can_be_pooled, entry_bytes, entry_plan
from kvxferd._core.prefix.index import Entry, Lease, PrefixIndex
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.framing import ProtocolError
from kvxferd._core.transfer.lifecycle import Event, Life, Progress
from kvxferd._daemon.node import Node
from kvxferd._daemon.prefix.store.fetch import Fetch
from kvxferd._daemon.prefix.store.tier import Tier
from kvxferd._daemon.ranks.attached_rank import AttachedRank, Holding
from kvxferd._memory import new_shared

_OFF = "the daemon has no prefix pool: pool.host_bytes is 0"


@dataclass(eq=False)
class Job(Holding):
    """A save or a load."""

    life: Life
    direction: str
    lease: Lease | None = None
    stream: _native.Outbound | _native.Inbound | None = None
    outcome: Failure | None = None  # how it ends when all its bytes have moved
    fetches: set[Fetch] = field(default_factory=set)  # that are filling a load's entries

    @property
    def layers_present(self) -> int:
        """Of its rank's."""
        layers = min((fetch.layers for fetch in self.fetches), default=limits.LAYERS_MAX)
        return max(layers - self.life.rank_desc.first_layer, 0)


class PrefixPool:
    def __init__(self, node: Node) -> None:
        """Raises MemoryError if the pool's memory cannot be had."""
        size = node.config.pool.host_bytes
        self.index = PrefixIndex(size - size % GRAIN_BYTES)
        self.jobs: dict[int, Job] = {}
        self.tier: Tier | None = None
        self._node = node
        self._refusal: Failure | None = None
        if size:
            fd, self._memory = new_shared("prefix pool", size)
            os.close(fd)

    @property
    def busy(self) -> bool:
        tier = self.tier
        return bool(self.jobs or (tier is not None and tier.up and tier.uploads.waiting))

    def add_tier(self) -> Tier:
        """Raises MemoryError."""
        self.tier = Tier(self._node.config, self.index, self._memory)
        return self.tier

    def lookup(
        self,
        model: str,
        layout: Layout | None,
        call: messages.Lookup,
        answer: Callable[[messages.Found], None],
    ) -> None:
        def conclude(found: int) -> None:
            self._node.metrics.count_lookup(found, len(keys) - found)
            answer(messages.Found(call.number, found, found - local))

        keys = _split(call.keys)
        local = 0 if layout is None else self.index.lookup(model, layout, keys)
        if self.tier is None or layout is None or local == len(keys):
            conclude(local)
        else:
            self.tier.lookup(model, layout, keys, conclude)

    def open_save(self, attached: AttachedRank, call: messages.Save) -> Job:
        """The job has a stream, which is held, unless it has ended already."""
        rank_desc, keys = attached.rank_desc, _split(call.keys, call.blocks)
        job = self._open(attached, call, "save")
        if not job.life.open:
            return job
        self._end_complete_loads(rank_desc.layout, len(keys))
        job.lease = lease = self.index.begin_save(rank_desc, keys, call.first_block, call.slot)
        if len(lease.entries) < len(keys):
            job.outcome = Failure(Reason.POOL_FULL, self._lack_of_room(lease, len(keys)))
        if not lease.written:
            self.end(job.life.id, job.outcome)
            return job
        # The blocks to copy count as the last of those that have room. That makes one span of them,
        # and at worst has a block wait for a later chunk than it needs.
        size, blocks = rank_desc.layout.block_size, len(lease.entries)
        skipped = blocks - len(lease.written)
        table = [0] * skipped + [call.blocks[position] for position in lease.written]
        written = blocks * size if call.slot is None else 0
        job.stream = stream = _native.Outbound(
            attached.native, _native.Traffic.SAVE, call.control_entry, call.handle, [table], written
        )
        stream.hold()
        native_plan = _native.Plan(*plan(rank_desc, skipped * size, blocks * size))
        pool_entries = self._pool_entries(
            attached, lease, [lease.entries[i] for i in lease.written]
        )
        attached.scheduler.save(job.life.id, stream, native_plan, pool_entries)
        return job

    def open_load(self, attached: AttachedRank, call: messages.Load) -> Job:
        """The job has a stream, unless it has ended already. `start_load` sets it going."""
        rank_desc, keys = attached.rank_desc, _split(call.keys, call.blocks)
        job = self._open(attached, call, "load")
        if not job.life.open:
            return job
        if failure := self._lease_for_load(job, keys, call.first_block):
            self.end(job.life.id, failure)
            return job
        native_plan = _native.Plan(*plan(rank_desc, 0, job.life.tokens))
        job.stream = _native.Inbound(
            attached.native,
            job.life.id,
            call.control_entry,
            call.handle,
            [call.blocks],
            native_plan,
        )
        return job

    def start_load(self, id: int) -> None:
        if job := self.jobs.get(id):
            assert job.lease is not None
            assert isinstance(job.stream, _native.Inbound)
            pool_entries = self._pool_entries(job.attached, job.lease, job.lease.entries)
            job.attached.scheduler.load(job.stream, pool_entries, job.layers_present)

    def saved(self, id: int) -> None:
        self.end(id, self.jobs[id].outcome if id in self.jobs else None, filled=True)

    def end(self, id: int, failure: Failure | None, filled: bool = False) -> None:
        """A load that has every byte ends in success, whatever prompted the call."""
        job = self.jobs.pop(id, None)
        if job is None:
            return
        if isinstance(job.stream, _native.Outbound):
            job.stream.close()
            job.attached.scheduler.forget_save(id)
        elif job.stream is not None and job.stream.close():
            failure = None
        if job.lease is not None:
            self.index.release(job.lease, filled)
            if self.tier is not None and job.direction == "save":
                self.tier.uploads.offer(job.lease.entries)
        job.life.advance(Event.COMPLETE if failure is None else Event.FAIL)
        job.release(self._node, job.direction, job.life, failure)
        if job.direction == "load":
            job.attached.loads.ended(job.handle, failure)

    def jobs_by_direction(self) -> dict[str, dict[int, Job]]:
        found: dict[str, dict[int, Job]] = {"save": {}, "load": {}}
        for id, job in self.jobs.items():
            found[job.direction][id] = job
        return found

    def tick(self, now: float) -> None:
        for job in [job for job in self.jobs.values() if job.life.check_at <= now]:
            if job.stream is not None and job.life.open:
                progress = Progress(*job.stream.progress())
                awaited = "the engine to write the KV" if job.direction == "save" else "the device"
                if failure := job.life.overdue(now, progress, self._node.timeouts, awaited):
                    self.end(job.life.id, failure)

    def refuse_new(self, failure: Failure) -> None:
        self._refusal = failure

    def fail_all(self, failure: Failure) -> None:
        for id in list(self.jobs):
            self.end(id, failure)

    def _open(
        self, attached: AttachedRank, call: messages.Save | messages.Load, direction: str
    ) -> Job:
        rank_desc = attached.rank_desc
        if not can_be_pooled(rank_desc.layout):
            raise ProtocolError(f"a {direction} does not fit its layout")
        life = Life(
            id=next(self._node.ids),
            rank_desc=rank_desc,
            request="",
            tokens=len(call.blocks) * rank_desc.layout.block_size,
            tag=None,
            opened_at=time.monotonic(),
            timeout=call.timeout,
        )
        if life.tokens > limits.INT32_MAX:
            raise ProtocolError(f"a {direction} has too many tokens")
        attached.transfers[call.handle] = life.id
        job = self.jobs[life.id] = Job(attached, call.handle, len(call.blocks), life, direction)
        if self._refusal is not None:
            self.end(life.id, self._refusal)
        return job

    def _lease_for_load(self, job: Job, keys: list[bytes], first_block: int) -> Failure | None:
        lease = self.index.begin_load(job.life.rank_desc, keys)
        if isinstance(lease, Lease):
            job.lease = lease
            return None
        detail = f"the pool does not hold key {lease} of these {len(keys)}"
        if self.tier is None:
            return Failure(Reason.EVICTED, detail if self.index.size else _OFF)
        self._end_complete_loads(job.life.rank_desc.layout, len(keys))
        begun = self.tier.begin_load(job.life.rank_desc, keys, first_block)
        if isinstance(begun, str):
            return Failure(Reason.EVICTED, f"{detail}, and {begun}")
        job.lease, job.fetches = begun
        for fetch in job.fetches:
            fetch.followers.append(partial(self._follow, job.life.id, fetch))
        return next((fetch.failure for fetch in job.fetches if fetch.failure), None)

    def _end_complete_loads(self, layout: Layout, blocks: int) -> None:
        """Before room is made. An engine sees a load's end before we do, and counts on its room."""
        if self.index.used_bytes + blocks * entry_bytes(layout) > self.index.size:
            for id, job in list(self.jobs.items()):
                if isinstance(job.stream, _native.Inbound) and job.stream.complete():
                    self.end(id, None)

    def _follow(self, id: int, fetch: Fetch) -> None:
        if fetch.failure is not None:
            self.end(id, fetch.failure)
        elif job := self.jobs.get(id):
            assert isinstance(job.stream, _native.Inbound)
            job.attached.scheduler.supply(job.stream, job.layers_present)

    def _pool_entries(
        self, attached: AttachedRank, lease: Lease, entries: list[Entry]
    ) -> _native.PoolEntries:
        places = [entry.runs for entry in entries]
        return _native.PoolEntries(
            self._memory, places, *entry_plan(attached.rank_desc, lease.scope.tp_size)
        )

    def _lack_of_room(self, lease: Lease, wanted: int) -> str:
        if not self._node.config.pool.host_bytes:
            return _OFF
        return (
            f"only the first {len(lease.entries)} of {wanted} blocks were saved: a block takes "
            f"{lease.scope.entry_bytes} of the pool's {self.index.size} bytes"
        )


def _split(packed: bytes, blocks: list[int] | None = None) -> list[bytes]:
    size = limits.KEY_DIGEST_BYTES
    if (
        not packed
        or len(packed) % size
        or (blocks is not None and len(packed) != size * len(blocks))
    ):
        raise ProtocolError("the keys of a call do not match its blocks")
    return [packed[at : at + size] for at in range(0, len(packed), size)]
