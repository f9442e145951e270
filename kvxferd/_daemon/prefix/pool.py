"""The prefix pool: serves lookups, and carries out saves and loads on native streams."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.layout import Layout
from kvxferd._core.planner import plan
from kvxferd._core.prefix.entry_plan import GRAIN_BYTES, can_be_pooled, entry_bytes, entry_plan
from kvxferd._core.prefix.index import Entry, PrefixIndex, Reservation
from kvxferd._core.protocol import client
from kvxferd._core.protocol.framing import ProtocolError
from kvxferd._core.transfer.lifecycle import Event, Progress, Timeouts, TransferRecord
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.prefix.store.fetch import Fetch
from kvxferd._daemon.prefix.store.tier import StoreTier
from kvxferd._daemon.ranks.attached_rank import AttachedRank, Transfer
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.errors import memory_for
from kvxferd._daemon.transfers.outcomes import Outcomes
from kvxferd._memory import new_shared

_OFF = "the daemon has no prefix pool: pool.host_bytes is 0"


@dataclass(eq=False)
class Save(Transfer):
    direction = "save"

    stream: _native.Outbound | None = None
    reserved: Reservation | None = None
    outcome: Failure | None = None  # how it ends when all its bytes have moved


@dataclass(eq=False)
class Load(Transfer):
    direction = "load"

    stream: _native.Inbound | None = None
    reserved: Reservation | None = None
    fetches: set[Fetch] = field(default_factory=set)  # that are filling its entries
    on_end: Callable[[Failure | None], None] = field(init=False)

    @property
    def layers_present(self) -> int:
        """How many of its rank's leading layers the pool has for it."""
        layers = min((fetch.layers for fetch in self.fetches), default=limits.LAYERS_MAX)
        return max(layers - self.record.rank_desc.first_layer, 0)


_Kind = TypeVar("_Kind", Save, Load)


class PrefixPool:
    def __init__(
        self, size: int, ids: Iterator[int], timeouts: Timeouts, outcomes: Outcomes
    ) -> None:
        """Raises StartError if the pool's memory cannot be had."""
        self.index = PrefixIndex(size - size % GRAIN_BYTES)
        self.transfers: dict[int, Save | Load] = {}  # by id
        self.tier: StoreTier | None = None
        self.looked_up = Counter(hit=0, miss=0)  # blocks
        self.refusal: Failure | None = None  # for new saves and loads
        self._size, self._ids, self._timeouts, self._outcomes = size, ids, timeouts, outcomes
        if size:
            with memory_for("pool.host_bytes"):
                fd, self._memory = new_shared("prefix pool", size)
            os.close(fd)

    async def start(self, config: Config, stack: contextlib.AsyncExitStack) -> None:
        """Starts the tier behind the pool, if the config has one. Raises StartError."""
        if config.store.kind != "none":
            self.tier = StoreTier(config, self.index, self._memory)
            stack.push_async_callback(self.tier.close)
            await self.tier.start()

    @property
    def busy(self) -> bool:
        return bool(self.transfers or (self.tier and self.tier.up and self.tier.uploads.waiting))

    def warn_if_too_small(self, layout: Layout) -> None:
        size, block = self._size, entry_bytes(layout)
        if 0 < size < block and can_be_pooled(layout):
            logs.warning("pool.host_bytes has no room for one block", bytes=size, block_bytes=block)

    def lookup(
        self,
        model: str,
        layout: Layout | None,
        call: client.Lookup,
        answer: Callable[[client.Found], None],
    ) -> None:
        def conclude(found: int) -> None:
            self.looked_up["hit"] += found
            self.looked_up["miss"] += len(keys) - found
            answer(client.Found(call.number, found, found - local))

        keys = _split(call.keys)
        local = 0 if layout is None else self.index.lookup(model, layout, keys)
        if self.tier is None or layout is None or local == len(keys):
            conclude(local)
        else:
            self.tier.lookup(model, layout, keys, conclude)

    def open_save(self, attached: AttachedRank, call: client.Save) -> None:
        """Nothing of its stream is read until the caller releases it."""
        desc, keys = attached.rank_desc, _split(call.keys, call.blocks)
        save = self._open(Save, attached, call)
        if self.refusal is not None:
            save.cancel(self.refusal)
            return
        self._end_complete_loads(desc.layout, len(keys))
        save.reserved = reserved = self.index.begin_save(desc, keys, call.first_block, call.slot)
        if len(reserved.entries) < len(keys):
            save.outcome = Failure(Reason.POOL_FULL, self._lack_of_room(reserved, len(keys)))
        if not reserved.written:
            self.end(save.record.id, save.outcome)
            return
        # The blocks to copy count as the last of those that have room. That makes one span of them,
        # and at worst has a block wait for a later chunk than it needs.
        size, blocks = desc.layout.block_size, len(reserved.entries)
        skipped = blocks - len(reserved.written)
        table = [0] * skipped + [call.blocks[position] for position in reserved.written]
        written = blocks * size if call.slot is None else 0
        save.stream = stream = _native.Outbound(
            attached.native, _native.Traffic.SAVE, call.control_entry, call.handle, [table], written
        )
        stream.hold()
        its_plan = _native.Plan(*plan(desc, skipped * size, blocks * size))
        places = self._places(attached, [reserved.entries[i] for i in reserved.written])
        attached.thread.save(save.record.id, stream, its_plan, places)

    def open_load(
        self, attached: AttachedRank, call: client.Load, on_end: Callable[[Failure | None], None]
    ) -> Load:
        """It has a stream, unless it has ended already. `start_load` sets it going."""
        keys = _split(call.keys, call.blocks)
        load = self._open(Load, attached, call)
        load.on_end, id, entry = on_end, load.record.id, call.control_entry
        if failure := self.refusal or self._reserve(load, keys, call.first_block):
            load.cancel(failure)
            return load
        whole = _native.Plan(*plan(attached.rank_desc, 0, load.record.tokens))
        load.stream = _native.Inbound(attached.native, id, entry, call.handle, [call.blocks], whole)
        return load

    def start_load(self, id: int) -> None:
        if isinstance(load := self.transfers.get(id), Load) and load.stream and load.reserved:
            places = self._places(load.attached, load.reserved.entries)
            load.attached.thread.load(load.stream, places, load.layers_present)

    def saved(self, id: int) -> None:
        if isinstance(save := self.transfers.get(id), Save):
            self.end(id, save.outcome, filled=True)

    def end(self, id: int, failure: Failure | None, filled: bool = False) -> None:
        """A load that has every byte ends in success, whatever prompted the call."""
        transfer = self.transfers.pop(id, None)
        if transfer is None:
            return
        if isinstance(transfer.stream, _native.Outbound):
            transfer.stream.close()
            transfer.attached.thread.forget_save(id)
        elif transfer.stream is not None and transfer.stream.close():
            failure = None
        if transfer.reserved is not None:
            self.index.release(transfer.reserved, filled)
            if self.tier is not None and isinstance(transfer, Save):
                self.tier.uploads.offer(transfer.reserved.entries)
        transfer.record.advance(Event.COMPLETE if failure is None else Event.FAIL)
        transfer.release(failure)
        self._outcomes.count(transfer, failure)
        if isinstance(transfer, Load):
            transfer.on_end(failure)

    def tick(self, now: float) -> None:
        for transfer in [t for t in self.transfers.values() if t.record.check_at <= now]:
            if transfer.stream is not None and transfer.record.open:
                progress, saving = Progress(*transfer.stream.progress()), isinstance(transfer, Save)
                awaited = "the engine to write the KV" if saving else "the device"
                if failure := transfer.record.overdue(now, progress, self._timeouts, awaited):
                    transfer.cancel(failure)

    def _open(
        self, kind: type[_Kind], attached: AttachedRank, call: client.Save | client.Load
    ) -> _Kind:
        desc, blocks = attached.rank_desc, len(call.blocks)
        if not can_be_pooled(desc.layout):
            raise ProtocolError(f"a {kind.direction} does not fit its layout")
        if (tokens := blocks * desc.layout.block_size) > limits.INT32_MAX:
            raise ProtocolError(f"a {kind.direction} has too many tokens")
        id, now = next(self._ids), time.monotonic()
        record = TransferRecord(
            id=id, rank_desc=desc, tokens=tokens, opened_at=now, timeout=call.timeout
        )
        transfer = kind(record, attached, call.handle, blocks, partial(self.end, id))
        attached.transfers[call.handle] = self.transfers[id] = transfer
        return transfer

    def _reserve(self, load: Load, keys: list[bytes], first_block: int) -> Failure | None:
        """Reserves its entries, and fetches from the tier those that the pool lacks."""
        desc = load.record.rank_desc
        found = self.index.begin_load(desc, keys)
        if isinstance(found, Reservation):
            load.reserved = found
            return None
        detail = f"the pool does not hold key {found} of these {len(keys)}"
        if self.tier is None:
            return Failure(Reason.EVICTED, detail if self.index.size else _OFF)
        self._end_complete_loads(desc.layout, len(keys))
        begun = self.tier.begin_load(desc, keys, first_block)
        if isinstance(begun, str):
            return Failure(Reason.EVICTED, f"{detail}, and {begun}")
        load.reserved, load.fetches = begun
        for fetch in load.fetches:
            fetch.followers.append(partial(self._follow, load.record.id, fetch))
        return next((fetch.failure for fetch in load.fetches if fetch.failure), None)

    def _end_complete_loads(self, layout: Layout, blocks: int) -> None:
        """Before room is made. An engine sees a load's end before we do, and counts on its room."""
        if self.index.used_bytes + blocks * entry_bytes(layout) > self.index.size:
            for id, transfer in list(self.transfers.items()):
                if isinstance(transfer.stream, _native.Inbound) and transfer.stream.complete():
                    self.end(id, None)

    def _follow(self, id: int, fetch: Fetch) -> None:
        if fetch.failure is not None:
            self.end(id, fetch.failure)
        elif isinstance(load := self.transfers.get(id), Load) and load.stream:
            load.attached.thread.supply(load.stream, load.layers_present)

    def _places(self, attached: AttachedRank, entries: list[Entry]) -> _native.PoolEntries:
        """Where the rank's part of these entries lies in the pool."""
        within = entry_plan(attached.rank_desc, entries[0].scope.tp_size)
        return _native.PoolEntries(self._memory, [entry.runs for entry in entries], *within)

    def _lack_of_room(self, reserved: Reservation, wanted: int) -> str:
        if not self._size:
            return _OFF
        return (
            f"only the first {len(reserved.entries)} of {wanted} blocks were saved: a block takes "
            f"{reserved.scope.entry_bytes} of the pool's {self.index.size} bytes"
        )


def _split(packed: bytes, blocks: list[int] | None = None) -> list[bytes]:
    size = limits.KEY_DIGEST_BYTES
    count, rest = divmod(len(packed), size)
    if not count or rest or (blocks is not None and count != len(blocks)):
        raise ProtocolError("the keys of a call do not match its blocks")
    return [packed[at : at + size] for at in range(0, len(packed), size)]
