"""The prefix pool: serves lookups, and carries out saves and loads on native streams."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.planner import plan_blocks
from kvxferd._core.prefix.entry_plan import entry_bytes, rank_bits
from kvxferd._core.prefix.hits import key_tokens, keys_max, pool_groups
from kvxferd._core.protocol import client
from kvxferd._core.protocol.framing import ProtocolError
from kvxferd._core.transfer.lifecycle import Event, Progress, Timeouts, TransferRecord
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.prefix import lookups, saves
from kvxferd._daemon.prefix.host import HostPool
from kvxferd._daemon.prefix.loads import Load, LoadedGroup, Loader
from kvxferd._daemon.prefix.placements import Placement, Placements
from kvxferd._daemon.prefix.saves import Save, SavedGroup
from kvxferd._daemon.prefix.tiers.base import Tier
from kvxferd._daemon.prefix.tiers.disk import DiskTier
from kvxferd._daemon.prefix.tiers.fetch import Fetch
from kvxferd._daemon.prefix.tiers.store import StoreTier
from kvxferd._daemon.prefix.tiers.uploads import Offer, Uploads
from kvxferd._daemon.prefix.turns import KEY_BYTES, Work, keys_in
from kvxferd._daemon.prefix.watchers import Tell
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.transfers.outcomes import Outcomes

_OFF = "the daemon has no prefix pool: pool.host_bytes is 0"
_UNMATCHED = "the keys of a call do not match its blocks"

_Kind = TypeVar("_Kind", Save, Load)


class Flushed(NamedTuple):
    blocks: int
    size: int
    disk_blocks: int
    problems: list[str]  # why a tier may still hold some


class PrefixPool:
    def __init__(
        self,
        size: int,
        ids: Iterator[int],
        timeouts: Timeouts,
        outcomes: Outcomes,
        catch_up: Callable[[], None],
    ) -> None:
        """Raises StartError. `catch_up` takes the data plane's events."""
        self.host = HostPool(size, catch_up)
        self.placements = Placements()
        self.transfers: dict[int, Save | Load] = {}  # by id
        self.disk: DiskTier | None = None
        self.store: StoreTier | None = None
        self.uploads: dict[Tier, Uploads] = {}  # the nearest tier first
        self.hits = Counter(host=0, disk=0, store=0)  # keys, by the farthest tier that they needed
        self.misses = 0
        self.refusal: Failure | None = None  # for new saves and loads
        self._size, self._ids, self._timeouts, self._outcomes = size, ids, timeouts, outcomes
        self._loader = Loader(self.host, self._fetched)
        self._flushing = Counter[str]()  # by model

    async def start(self, config: Config, stack: contextlib.AsyncExitStack) -> None:
        """Starts the tiers behind the pool that the config has. Raises StartError."""
        if config.pool.disk_path:
            self.disk = DiskTier(config.pool, self.host)
        if config.store.kind != "none":
            self.store = StoreTier(config, self.host, self.placements)
        for tier in filter(None, (self.disk, self.store)):
            stack.push_async_callback(tier.close)
            self.uploads[tier] = Uploads(tier, self.host)
            await tier.start()
            tier.tasks.start(self.uploads[tier].run())

    @property
    def busy(self) -> bool:
        return bool(self.transfers) or any(t.up and u.waiting for t, u in self.uploads.items())

    def attach(self, attached: AttachedRank) -> None:
        layout, size = attached.rank_desc.layout, self._size
        self.placements.attach(attached.id, attached.rank_desc)
        block = sum(g.per_key * entry_bytes(layout, g.number) for g in pool_groups(layout))
        if 0 < size < block:
            logs.warning("pool.host_bytes has no room for one block", bytes=size, block_bytes=block)

    def detach(self, attached: AttachedRank) -> None:
        """Call it when the rank's transfers have ended."""
        self.placements.detach(attached.id)

    def serve(
        self, placement: Placement | None, call: client.Lookup | client.Watch, tell: Tell
    ) -> None:
        """A connection that has watched must be taken out of `host.watchers` when it closes."""
        if not call.keys or len(call.keys) % KEY_BYTES:
            raise ProtocolError(_UNMATCHED)
        if isinstance(call, client.Lookup):
            self.host.turns.start(self._look_up(placement if self._size else None, call, tell))
        elif placement is not None:
            self.host.watchers.add(tell, placement)
            self.host.turns.start(lookups.report(self.host, self.disk, placement, call.keys, tell))

    def open_save(self, attached: AttachedRank, call: client.Save) -> None:
        """Nothing of its stream is read until the caller releases it."""
        desc = attached.rank_desc
        tokens, spans = self._tokens_of(attached, call), saves.spans_of(desc, call)
        save = self._open(Save, attached, call, tokens)
        if failure := self.refusal or (None if self._size else Failure(Reason.POOL_FULL, _OFF)):
            save.cancel(failure)
            return
        no_tables, written = [list[int]() for _ in spans], tokens if call.slot is None else 0
        save.stream = attached.outbound.open(
            _native.Traffic.SAVE, call.handle, call.control_entry, no_tables, written, held=True
        )
        self.host.turns.start(self._begin_save(save, save.stream, call, spans))

    def open_load(
        self, attached: AttachedRank, call: client.Load, on_end: Callable[[Failure | None], None]
    ) -> Load:
        """It has a stream, unless it has ended already. `start_load` sets it going."""
        desc, tables = attached.rank_desc, [call.blocks, *call.more_blocks]
        tokens, end = (
            self._tokens_of(attached, call),
            call.first_block + len(call.keys) // KEY_BYTES,
        )
        needed = [group.needed(call.first_block, end) for group in pool_groups(desc.layout)]
        if list(map(len, tables)) != list(map(len, needed)):
            raise ProtocolError(_UNMATCHED)
        load = self._open(Load, attached, call, tokens)
        load.on_end, id = on_end, load.record.id
        plan = plan_blocks(desc, [range(len(table)) for table in tables], key_tokens(desc.layout))
        if failure := self.refusal or (None if self._size else Failure(Reason.EVICTED, _OFF)):
            load.cancel(failure)
        elif plan.is_empty:
            self.end(id, None)
        else:
            self.host.turns.start(self._begin_load(load, call, needed))
        if load.record.open:
            load.stream = _native.Inbound(
                attached.native, id, call.control_entry, call.handle, tables, _native.Plan(*plan)
            )
        return load

    def start_load(self, id: int) -> None:
        if isinstance(load := self.transfers.get(id), Load):
            load.may_start = True
            self._start_if_ready(load)

    def saved(self, id: int) -> None:
        if isinstance(save := self.transfers.get(id), Save):
            self.host.turns.start(self._commit(save))

    def end(self, id: int, failure: Failure | None) -> None:
        """A load that has every byte ends in success, whatever prompted the call."""
        transfer = self.transfers.pop(id, None)
        if transfer is None:
            return
        if isinstance(transfer, Save):
            self._fence(transfer)
            # Only now does its handle go. A save that commits is fenced earlier, and is still open.
            transfer.attached.outbound.close(transfer.handle, delivered=False)
            reservations = [group.reservation for group in transfer.groups]
        else:
            if transfer.stream is not None and transfer.stream.close():
                failure = None
            reservations = transfer.reservations
        self.host.turns.start(self.host.release(reservations))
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

    async def flush(self, model: str) -> Flushed:
        """No tier is asked for the model meanwhile, or one could hand its blocks to another."""
        self._flushing[model] += 1
        try:
            blocks, size = await self.host.turns.finish(self.host.flush(model))
            outcomes = {tier: await tier.flush(model) for tier in self.uploads}
        finally:
            self._flushing -= Counter([model])
        on_disk = outcomes[self.disk][0] if self.disk else 0
        return Flushed(blocks, size, on_disk, [why for _, why in outcomes.values() if why])

    def _tiers(self, model: str) -> list[Tier]:
        return [] if model in self._flushing else list(self.uploads)

    def _look_up(self, placement: Placement | None, call: client.Lookup, tell: Tell) -> Work[None]:
        host, disk, found = lookups.Hits()
        if placement is not None:
            tiers = self._tiers(placement.groups[0].model)
            host, disk, found = yield from lookups.look_up(self.host, tiers, placement, call.keys)
        self.hits.update(host=host, disk=disk - host, store=found - disk)
        self.misses += len(call.keys) // KEY_BYTES - found
        tell(client.Found(call.number, found, found - host, disk - host))

    def _tokens_of(self, attached: AttachedRank, call: client.Save | client.Load) -> int:
        layout, (keys, rest) = attached.rank_desc.layout, divmod(len(call.keys), KEY_BYTES)
        if not 0 < keys <= keys_max(layout) or rest:
            raise ProtocolError(_UNMATCHED)
        if (call.first_block + keys) * key_tokens(layout) > limits.INT32_MAX:
            raise ProtocolError(f"a {type(call).__name__.lower()} has too many tokens")
        return keys * key_tokens(layout)

    def _open(
        self,
        kind: type[_Kind],
        attached: AttachedRank,
        call: client.Save | client.Load,
        tokens: int,
    ) -> _Kind:
        id, desc, now = next(self._ids), attached.rank_desc, time.monotonic()
        record = TransferRecord(
            id=id, rank_desc=desc, tokens=tokens, opened_at=now, timeout=call.timeout
        )
        blocks = len(call.blocks) + sum(map(len, call.more_blocks))
        transfer = kind(record, attached, call.handle, blocks, partial(self.end, id))
        attached.transfers[call.handle] = self.transfers[id] = transfer
        return transfer

    # Saves.

    def _begin_save(
        self, save: Save, stream: _native.Outbound, call: client.Save, spans: list[list[range]]
    ) -> Work[None]:
        host, attached, desc = self.host, save.attached, save.record.rank_desc
        held, left_out = (
            self.placements.of(attached.id),
            self.placements.left_to_others(attached.id),
        )
        groups = saves.groups_of_save(host, desc, held.groups, left_out, call, spans)
        yield from saves.reserve(host, groups, desc.engine, call)
        if not save.record.open:
            yield from host.release([group.reservation for group in groups])
            return
        save.groups = groups
        if detail := saves.lack_of_room(groups, host.index.size):
            save.outcome = Failure(Reason.POOL_FULL, detail)
        if not any(group.claimed for group in groups):
            yield from self._commit(save)
            return
        tables, plan, entries = saves.plan_copy(host, desc, left_out, groups)
        try:
            stream.extend(tables)
        except ValueError as error:  # this may be a later turn, in which it would end the daemon
            save.cancel(Failure(Reason.PROTOCOL, str(error)))
        else:
            attached.thread.save(save.record.id, stream, plan, entries)

    def _fence(self, save: Save) -> None:
        if save.stream is not None:
            save.stream.close()
            save.attached.thread.forget_save(save.record.id)

    def _commit(self, save: Save) -> Work[None]:
        """Its blocks are hits before the engine hears of its end."""
        self._fence(save)
        groups, save.groups = save.groups, []
        for group in groups:
            yield from self.host.commit(group.local, group.reservation, partial(self._offer, group))
        yield from self.host.release([group.reservation for group in groups])
        self.end(save.record.id, save.outcome)

    def _offer(self, group: SavedGroup, keys: bytes) -> None:
        for uploads in self.uploads.values():
            uploads.offer(Offer(group.local, group.scope, keys, group.after_lookup))
        group.after_lookup = False

    # Loads.

    def _begin_load(self, load: Load, call: client.Load, needed: list[range]) -> Work[None]:
        host, desc, groups = self.host, load.record.rank_desc, []
        for local in self.placements.of(load.attached.id).groups:
            if (blocks := needed[local.number]) and rank_bits(desc, local.number):
                skipped = blocks.start - call.first_block * local.group.per_key
                keys = keys_in(local.block_keys(call.keys), range(skipped, skipped + len(blocks)))
                scope, first = host.scope(local), blocks.start
                groups.append(LoadedGroup(local, keys, scope=scope, first=first, skipped=skipped))
        follow, count = partial(self._follow, load), len(call.keys) // KEY_BYTES
        detail = yield from self._loader.reserve(groups, self._tiers(desc.model), count, follow)
        reservations = [group.reservation for group in groups]
        if not load.record.open:
            yield from host.release(reservations)
            return
        load.reservations = reservations
        if failure := next((fetch.failure for fetch in load.fetches if fetch.failure), None):
            load.cancel(failure)
        elif detail is not None:
            load.cancel(Failure(Reason.EVICTED, detail))
        else:
            held = {group.local.number: (group.scope, group.reservation) for group in groups}
            load.entries = saves.pool_entries(host, desc, held)
            self._start_if_ready(load)

    def _start_if_ready(self, load: Load) -> None:
        if load.may_start and load.stream and load.entries:
            load.attached.thread.load(load.stream, load.entries, load.layers_present)
            load.entries = None

    def _follow(self, load: Load, fetch: Fetch) -> None:
        if fetch not in load.fetches:
            load.fetches.add(fetch)
            fetch.followers.append(partial(self._supply, load.record.id, fetch))

    def _supply(self, id: int, fetch: Fetch) -> None:
        if fetch.failure is not None:
            self.end(id, fetch.failure)
        elif isinstance(load := self.transfers.get(id), Load) and load.stream:
            load.attached.thread.supply(load.stream, load.layers_present)

    def _fetched(self, source: Tier, group: LoadedGroup, keys: bytes) -> None:
        if self.disk is not None and source is not self.disk:
            self.uploads[self.disk].offer(Offer(group.local, group.scope, keys, False))
