"""A rank that sends: chunked steps, idle steps, preemption, and signals that race its messages."""

import errno
import itertools
import struct
from dataclasses import dataclass
from functools import partial

from kvxferd._core.errors import Reason
from simulator import _threads
from simulator.clock import Pipe
from simulator.memory import Blocks
from simulator.pool import Load, Save
from simulator.rank import Rank, Transfer

_GUARD_SECONDS = 0.1  # after so long a pause of its daemon, the client drains the keyed queue


@dataclass(eq=False)
class Sequence:
    """One attempt at computing a request."""

    send: "Send"
    blocks: Blocks
    attempt: int = 0
    slot: int | None = None
    computed: int = 0
    blocks_told: int = 0
    load: Load | None = None
    save: Save | None = None
    preempted: bool = False

    @property
    def is_needed(self):
        return not self.preempted and (self.send.open or bool(self.save and self.save.open))


class Send(Transfer):
    sequence = None

    def witness(self, daemon):
        self.request.sent_at = min(self.request.sent_at, daemon.process.time())

    def witness_withdrawal(self, daemon):
        """It may take effect if no receiver has called, if the request has failed already, or if
        its receivers were through so long ago that the daemon may have forgotten them."""
        request, called_at = self.request, daemon.tags_wanted.get(self.request.tag)
        through = not any(receive.open for receive in request.receives)
        failed = request.reasons - {Reason.EVICTED}
        if called_at is None or failed or (through and daemon.may_have_forgotten(called_at)):
            request.excused.add(Reason.EVICTED)

    def on_end(self):
        self.rank.free_id(self.request.id)


class PrefillRank(Rank):
    def __init__(self, world, name, memory, late, external):
        super().__init__(world, name, memory, late, external)
        if external:  # its signals name no step, and its queue outlives a daemon
            self.keyed_queue = -1 - len(world.ranks)
        self._queue = Pipe(world.clock, world.lag)
        self._slots = {}
        self._in_step = False

    def restart(self, send):
        if not send.open or self.engine._transfers.poll(send.handle._state):
            return
        self._world.note("restart", rank=self.name, request=send.request)
        old = send.sequence
        old.preempted = True
        slot = self._free_slot() if old.slot is None else old.slot
        send.handle.restart(slot)
        self.let_go(send)
        if save := old.save:
            save.excused.add(Reason.CANCELLED)
            if save.slot is None:  # the client sees to the others
                save.handle.cancel()
            self.let_go(save)
        if old.load and self._world.rng.random() < 0.5:
            old.load.excused.add(Reason.CANCELLED)
            old.load.handle.cancel()
        send.blocks = self.memory.take(send.request.tokens, self._world.rng)
        send.blocks.holders.add(send)
        send.sequence = Sequence(send, send.blocks, old.attempt + 1)
        self._take_slot(send.sequence, slot)
        self.collect()

    def withdraw(self, send):
        if send.open:
            self._world.note("withdraw", rank=self.name, request=send.request)
            send.handle.withdraw()

    def _begin(self, send):
        request, rng, memory = send.request, self._world.rng, self.memory
        pooled = request.family is not None and memory.has_spare_blocks()
        send.blocks = memory.take(request.tokens, rng, spare=pooled)
        send.sequence = sequence = Sequence(send, send.blocks, computed=request.written)
        loaded = request.loaded if pooled else 0
        computed = slice(loaded, request.written)
        self.device.queue(memory.write, send.blocks, computed, slice(None), request.prompt, 0)
        slot = self._free_slot() if request.written < request.tokens else None
        # A call that declares no block final may come before the load.
        calls = [partial(self._send, sequence, loaded, slot)]
        if pooled and request.saved:
            calls.insert(rng.randint(0, 1), partial(self._save, sequence, slot))
        if loaded:
            at = 0 if slot is None else rng.randint(0, len(calls))
            calls.insert(at, partial(self._load, sequence))
        for call in calls:
            call()
        if slot is not None:
            self._take_slot(sequence, slot)

    def _send(self, sequence, loaded, slot):
        send, request = sequence.send, sequence.send.request
        told = self._world.rng.choice((request.written, request.tokens))
        handle = self.engine.send(
            request.id,
            blocks=self._further_blocks(sequence, told),
            tokens=request.tokens,
            slot=slot,
            written=0 if loaded and sequence.load is None else request.written,
            tag=request.tag,
            timeout=request.timeouts.get("send"),
        )
        self.opened(send, handle)

    def _load(self, sequence):
        request = sequence.send.request
        numbers = range(request.loaded // self.memory.block_size)
        sequence.load = Load(self, request, sequence.blocks)
        self._world.pool.load(sequence.load, request.family, numbers)

    def _save(self, sequence, slot):
        request = sequence.send.request
        sequence.save = Save(self, request, sequence.blocks)
        reloaded = request.saved.start * self.memory.block_size < request.loaded
        prompts = request.family.prompts if reloaded else {request.prompt}
        self._world.pool.save(sequence.save, request.family, request.saved, prompts, slot)

    def _further_blocks(self, sequence, tokens):
        told = sequence.blocks_told
        sequence.blocks_told = max(told, -(-tokens // self.memory.block_size))
        return sequence.blocks.table[told : sequence.blocks_told]

    def _free_slot(self):
        self._drop_unneeded()
        return next(slot for slot in itertools.count() if slot not in self._slots)

    def _drop_unneeded(self):
        for slot, sequence in list(self._slots.items()):
            if not sequence.is_needed:
                del self._slots[slot]

    def _take_slot(self, sequence, slot):
        sequence.slot, self._slots[slot] = slot, sequence
        self.process.wake(self._step)

    def _step(self):
        self._drop_unneeded()
        if self._in_step or not self._slots:
            return
        rng = self._world.rng
        self._in_step = True
        idle = rng.random() < 0.15
        work = [] if idle else [self._chunk(sequence) for sequence in list(self._slots.values())]
        chunks = [chunk for _, chunk in work]
        if idle and rng.random() < 0.5:  # a prompt that is not sent, and looks like one that is
            chunks = [(self._free_slot(), 0, next(iter(self._slots.values())).send.request.tokens)]
        step = self.engine.step(chunks).__enter__()
        layers = list(range(self.memory.rank_desc.layer_count))
        if not self.keyed_queue:
            rng.shuffle(layers)
        self._later(self._layer, step, work, chunks, layers)
        self.collect()

    def _chunk(self, sequence):
        rng, slot, cached = self._world.rng, sequence.slot, sequence.computed
        left = sequence.send.request.tokens - cached
        new = left if rng.random() < 0.6 else rng.randint(1, left)
        sequence.computed += new
        if blocks := self._further_blocks(sequence, sequence.computed):
            sequence.send.handle.extend(blocks)
        if new == left:
            del self._slots[slot]
            sequence.slot = None
        return sequence, (slot, cached, new)

    def _layer(self, step, work, chunks, layers):
        layer, memory = layers.pop(0), self.memory
        for sequence, (_, cached, new) in work:
            if sequence.is_needed:
                stamp = sequence.send.request.prompt, sequence.attempt
                tokens = slice(cached, cached + new)
                self.device.queue(memory.write, sequence.blocks, tokens, layer, *stamp)
        if self.keyed_queue and chunks:
            rows = [number for chunk in chunks for number in chunk]
            message = struct.pack(f"=q{2 + len(rows)}i", 1, len(chunks), layer, *rows)
            self.device.queue(self.process.run, self._send_signal, None, message)
        elif work and self._world.rng.random() < 0.95:  # a layer may be left out
            step.layer_written(memory.rank_desc.first_layer + layer)
        step.attention_start(memory.rank_desc.first_layer + layer)
        self.device.follow()
        if layers:
            self._later(self._layer, step, work, chunks, layers)
        else:
            self._later(self._end_step, step)

    def _end_step(self, step):
        self._in_step = False
        step.__exit__(None, None, None)
        self.device.follow()
        self._step()

    def _listen(self, attachment):
        owner = None if self.keyed_queue else attachment
        self._world.kernel.queues[attachment.queue_id] = partial(self._send_signal, owner)

    def _send_signal(self, owner, message):
        if owner is not None and self._world.rng.random() < 0.07:
            return -errno.EAGAIN  # the queue is full
        self._queue.put(self._read_signal, owner, message)
        return 0

    def _read_signal(self, owner, message):
        attachment = owner or self.attachment
        if attachment is None or attachment.closed:
            return
        process = attachment.daemon.process
        if owner or not process.paused_at + _GUARD_SECONDS < process.time() < process.paused_until:
            number = 0 if owner else attachment.number
            process.run(_threads.read_signal, attachment.steps, number, message)

    def _later(self, action, *arguments):
        self._world.clock.after(self._world.layer_seconds(), self.process.run, action, *arguments)
