"""The saves, lookups, loads and flushes of one seed, and which of their outcomes are acceptable."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from kvxferd._client.prefix import packed_keys
from kvxferd._core.errors import Reason
from kvxferd._core.prefix.entry_plan import rank_bits
from kvxferd._daemon.runtime.tasks import watched
from simulator.disk import REST_SECONDS
from simulator.memory import PROMPTS, TOKENS_MAX
from simulator.rank import Transfer


@dataclass(eq=False)
class Family:
    """Prompts with the same tokens, so that they share keys. Their KV still says whose it is."""

    number: int
    tokens: int = 0  # so many were saved at the start
    prompts: set[int] = field(default_factory=set)

    def __repr__(self):
        return f"family {self.number}"

    def keys(self, numbers):
        return [bytes([self.number, number]) for number in numbers]


class Record:
    """What one daemon's pool may hold, and must. Both are by model, layout and key."""

    def __init__(self):
        self.prompts = defaultdict(set)  # of the saves that it has heard of since its last flush
        self._flushed = []  # what flushes have yet to take off the disk
        self._hits = defaultdict(set)
        self._evictions = 0

    def hits(self, daemon, rank):
        """The keys that its engine's lookups have found, as long as nothing has been evicted since,
        and the daemon has met no more of its ranks."""
        if daemon.index.evictions != self._evictions:
            self._hits, self._evictions = defaultdict(set), daemon.index.evictions
        desc = rank.memory.rank_desc
        placement = daemon.pool.placements.named(desc.model, desc.name)
        return self._hits[desc.model, placement, placement and len(placement.ranks)]

    def may_rewrite(self, desc, names):
        """A save writes all its heads, so it takes back those that another engine has stored."""
        own = rank_bits(desc, 0)
        for (_, placement, _), hits in self._hits.items():
            held = placement.groups[0].bits if hits and placement.layout == desc.layout else 0
            if own & held and own & ~held:
                hits.difference_update(names)

    def flush(self, model):
        """Returns what the disk may still hold, for the caller to clear."""
        self._hits = defaultdict(set, {k: v for k, v in self._hits.items() if k[0] != model})
        names = [name for name in self.prompts if name[0] == model]
        self._flushed.append(flushed := {name: self.prompts.pop(name) for name in names})
        return flushed

    def after_restart(self):
        """For a daemon with a disk."""
        record = Record()
        for each in (self.prompts, *self._flushed):
            for name, prompts in each.items():
                record.prompts[name] |= prompts
        return record


class Save(Transfer):
    slot = names = prompts = None

    def witness(self, daemon):
        daemon.record.may_rewrite(self.rank.memory.rank_desc, self.names)
        for name in self.names:
            daemon.record.prompts[name] |= self.prompts


class Load(Transfer):
    numbers = names = None
    allowed = ()  # for each block, the prompts whose KV it may get
    passed_on = frozenset()  # the reasons with which it may fail the send and save of its blocks
    reasons = frozenset()  # those of them for which the daemon or the client has ended it

    @property
    def target(self):
        size = self.rank.memory.block_size
        return self.blocks.where[self.numbers.start * size : self.numbers.stop * size]

    def check(self, layers):
        memory, size = self.rank.memory, self.rank.memory.block_size
        for number, allowed in zip(self.numbers, self.allowed, strict=True):
            prompts = memory.prompts_in(self.blocks, number * size, (number + 1) * size, layers)
            assert prompts <= allowed, f"{self.rank.name} loaded wrong bytes for {self.request}"

    def witness(self, daemon):
        atomic, saved = self.rank._world.pool_is_atomic, daemon.record.prompts
        self.allowed = [set(saved[name]) if atomic else saved[name] for name in self.names]
        if not (atomic and daemon.record.hits(daemon, self.rank).issuperset(self.names)):
            self.excuse(Reason.EVICTED)

    def excuse(self, reason):
        self.excused.add(reason)
        self.passed_on = {*self.passed_on, reason}

    def witness_end(self, failure):
        if failure is not None and failure.reason in self.passed_on:
            self.reasons = {*self.reasons, failure.reason}
            if not isinstance(self.request, Family):
                self.request.excused.add(failure.reason)

    def on_end(self):
        self.witness_end(self.failure)


class Pool:
    def __init__(self, world, small):
        self._world, self._rng = world, world.rng
        self._small = small
        self._transfers, self._flushes = [], []
        self._prompts = itertools.count(PROMPTS - 1, -1)  # requests count from 0
        self._families = [Family(number) for number in range(self._rng.choice((1, 1, 2)))]

    def fill(self):
        """Returns about how long that takes."""
        world, rng = self._world, self._rng
        for family in self._families:
            family.tokens = rng.choice((TOKENS_MAX, rng.randint(4, TOKENS_MAX)))
            self._save_alone(world.prefill, family, family.tokens, 0.0)
            self._look_up(rng.choice(world.prefill), family, world.request_seconds / 2)
        return world.request_seconds / 2 * rng.choice((0.2, 1, 1))

    def join(self, request):
        """Lets a request load its first blocks, and save some."""
        rng, size = self._rng, self._world.prefill[0].memory.block_size
        request.family = family = rng.choice(self._families)
        family.prompts.add(request.prompt)
        full = request.tokens // size
        likely = min(full, family.tokens // size) if len(self._world.sources) == 1 else 0
        hits = rng.choice((0, likely, likely, rng.randint(0, likely)))
        hits = full if rng.random() < 0.03 else hits
        request.loaded = hits * size
        request.written = max(request.written, request.loaded)
        request.saved = range(rng.choice((hits, hits, 0, full)), full)

    def add_some(self, seconds):
        """Calls that belong to no request, and flushes, within that time."""
        world, rng = self._world, self._rng
        for _ in range(rng.choice((0, 1, 1, 2, 3))):
            ranks = rng.choice((world.prefill, world.prefill, world.decode))
            family, tokens = rng.choice(self._families), rng.randint(4, TOKENS_MAX)
            when = rng.random() * seconds
            if ranks is world.decode or rng.random() < 0.4:
                self._save_alone(ranks, family, tokens, when)
                when += rng.random() * world.request_seconds / 2
            self._look_up(rng.choice(ranks), family, when * rng.uniform(0.8, 1))
            for rank in ranks:
                self._later(rank, when + world.lag(), self._load_alone, rank, family, tokens)
        if rng.random() < 0.2:
            rank = rng.choice(world.ranks)
            world.clock.after(rng.random() * seconds, self._flush, rank)

    def save(self, save, family, numbers, prompts, slot=None, disturbed=True):
        rank, keys = save.rank, family.keys(numbers)
        save.slot, save.names, save.prompts = slot, _names(rank, keys), prompts
        if self._small:
            save.excused.add(Reason.POOL_FULL)
        table = save.blocks.table[numbers.start : numbers.stop]
        handle = rank.engine.save(keys, blocks=table, first_block=numbers.start, slot=slot)
        if self._opened(save, handle, disturbed):
            save.excused.add(Reason.CANCELLED)

    def load(self, load, family, numbers, disturbed=True):
        rank, keys = load.rank, family.keys(numbers)
        load.numbers, load.names = numbers, _names(rank, keys)
        table = load.blocks.table[numbers.start : numbers.stop]
        handle = rank.engine.load(keys, blocks=table, first_block=numbers.start)
        if self._rng.random() < 0.3:  # as `wait_layer` does before it blocks
            layers = self._rng.randint(1, rank.memory.rank_desc.layer_count)
            rank.engine._transfers.begin_wait(handle._state, layers)
        if self._opened(load, handle, disturbed):
            load.excuse(Reason.CANCELLED)

    def judge(self, excused):
        for transfer in self._transfers:
            if (failure := transfer.failure) is not None:
                causes = excused | transfer.excused
                for load in self._transfers:
                    if isinstance(load, Load) and load.blocks is transfer.blocks:
                        causes |= load.reasons
                assert failure.reason in causes, (
                    f"{transfer.handle.id} of {transfer.request} on {transfer.rank.name} "
                    f"failed without a cause: {failure.reason.value}, {failure.detail}"
                )
        evictions = sum(life.index.evictions for life in self._world.daemons.values())
        assert self._small or not evictions, "a pool that had room has evicted"

    def prove(self, drain):
        """When all is healed and idle, a new block must be saved, found and loaded."""
        world, family = self._world, Family(len(self._families))
        ranks = self._rng.choice((world.prefill, world.decode))
        tokens, self._transfers, found = ranks[0].memory.block_size, [], []
        self._await_rest()
        self._save_alone(ranks, family, tokens, 0.0, disturbed=False)
        drain()
        self._await_rest()
        for life in world.daemons.values() if world.disks else ():  # so it has to come from there
            life.process.run(life.pool.host.turns.start, _forget(life.pool.host, ranks[0]))
        self._look_up(ranks[0], family, 0.0, found.append)
        for rank in ranks:
            self._later(rank, 0.0, self._load_alone, rank, family, tokens, False)
        drain()
        self._await_rest()  # a lookup in slices may take longer than the loads
        assert found == [1], f"a saved block was not found: {found}"
        failures = [transfer.failure for transfer in self._transfers if transfer.failure]
        assert not failures, f"after healing, the pool failed: {failures[0]}"

    def _await_rest(self):
        world = self._world
        if world.disks is not None:
            world.disks.faults_left = 0
        for _ in range(500):
            if all(map(_is_at_rest, world.daemons.values())):
                return
            world.clock.pass_time(REST_SECONDS / 10)
        raise AssertionError("a disk tier has not come to rest")

    def _opened(self, transfer, handle, disturbed):
        """Returns whether it is going to be cancelled."""
        world, rank = self._world, transfer.rank
        self._transfers.append(transfer)
        world.clock.pending += 1
        rank.opened(transfer, handle)
        if cancelled := disturbed and self._rng.random() < 0.07:
            seconds = self._rng.random() ** 2 * world.request_seconds / 2
            self._later(rank, seconds, rank.cancel, transfer)
        return cancelled

    def _save_alone(self, ranks, family, tokens, when, disturbed=True):
        prompt, count = next(self._prompts), tokens // ranks[0].memory.block_size
        family.prompts.add(prompt)

        def save(rank):
            memory = rank.memory
            if memory.has_spare_blocks():
                blocks = memory.take(count * memory.block_size, self._rng, spare=True)
                everything = slice(count * memory.block_size)
                rank.device.queue(memory.write, blocks, everything, slice(None), prompt, 0)
                call = Save(rank, family, blocks), family, range(count), {prompt}
                self.save(*call, disturbed=disturbed)

        for rank in ranks:
            self._later(rank, when + self._world.lag(), save, rank)

    def _load_alone(self, rank, family, tokens, disturbed=True):
        memory = rank.memory
        count = tokens // memory.block_size
        if memory.has_spare_blocks():
            blocks = memory.take(count * memory.block_size, self._rng, spare=True)
            numbers = range(self._rng.choice((0, 0, count - 1)), count)
            self.load(Load(rank, family, blocks), family, numbers, disturbed=disturbed)

    def _look_up(self, rank, family, when, then=lambda count: None):
        keys = family.keys(range(TOKENS_MAX // rank.memory.block_size))

        def witness(daemon, count):
            hits = _names(rank, keys[:count])
            assert all(map(daemon.record.prompts.get, hits)), f"{family} was found, and not saved"
            daemon.record.hits(daemon, rank).update(hits)
            then(count)

        self._later(rank, when, rank.look_up, packed_keys(keys, rank.engine._salt), witness)

    def _flush(self, rank):
        daemon = self._world.daemons[rank.host]
        self._world.note("flush", host=daemon.host)
        model = rank.memory.rank_desc.model
        daemon.process.run(lambda: self._flushes.append(watched(daemon.flush(model))))

    def _later(self, rank, seconds, action, *arguments):
        """The seed goes on until it has been done."""
        self._world.clock.pending += 1
        self._world.clock.after(seconds, rank.process.run, self._do, rank, action, arguments)

    def _do(self, rank, action, arguments):
        self._world.clock.pending -= 1
        action(*arguments)
        rank.collect()


def _is_at_rest(life):
    pool, disk = life.pool, life.pool.disk
    if pool._flushing or pool._loader._fetches or pool.host.turns._waiting:
        return False
    if disk is None:
        return True
    idle = not (pool.uploads[disk].waiting or disk.helper._calls or disk.staging.writing.locked())
    assert disk.files.used_bytes <= disk.files.capacity or disk.state != "ready"
    return idle and disk.state == "ready" and disk.answers_lookups


def _forget(host, rank):
    yield from host.flush(rank.memory.rank_desc.model)


def _names(rank, keys):
    rank_desc = rank.memory.rank_desc
    return [(rank_desc.model, rank_desc.layout, key) for key in keys]
