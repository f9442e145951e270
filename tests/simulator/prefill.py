"""A rank that sends: chunked steps, idle steps, preemption, and signals that race its messages."""

import itertools

from kvxferd import _native
from kvxferd._core import messages
from simulator import _threads
from simulator.clock import Pipe
from simulator.rank import Rank

_CPU = _native.open_cpu()


class PrefillRank(Rank):
    def __init__(self, world, name, memory, external):
        super().__init__(world, name, memory)
        self._external = external  # its signals name no step, and its queue outlives a daemon
        self._queue = Pipe(world.clock, world.lag)
        self._timeline = _native.Timeline(_CPU, memory.pulse)
        self._slots = {}
        self._steps = self._runs = 0
        self._in_step = self._all_signalled = False

    def connect(self, daemon):
        super().connect(daemon)
        if not self._in_step:
            self._mark_idle()

    def restart(self, transfer):
        if not transfer.open:
            return
        self._world.note("restart", rank=self.name, request=transfer.request)
        memory, ticket = self.memory, next(self._tickets)
        memory.board.reissue(transfer.cell, ticket)
        self.post(messages.Restart(transfer.handle, ticket))
        memory.give_back(transfer.table, transfer.where)
        transfer.table, transfer.where = memory.take(self._tokens(transfer), self._world.rng)
        transfer.attempt += 1
        transfer.computed = transfer.blocks_told = 0
        self._take_slot(transfer)

    def _tokens(self, transfer):
        return transfer.request.tokens

    def _begin(self, transfer):
        request = transfer.request
        transfer.computed = written = request.written
        self.memory.write(transfer.where, slice(written), slice(None), request.prompt, 0)
        table = self._further_blocks(transfer, self._world.rng.choice((written, request.tokens)))
        call = (request.id, table, request.tokens, written, request.tag)
        self.post(
            messages.Send(transfer.handle, transfer.cell, *call, request.timeouts.get("send"))
        )
        if written < request.tokens:
            self._take_slot(transfer)

    def _finish(self, transfer):
        self._slots.pop(transfer.slot, None)

    def _further_blocks(self, transfer, tokens):
        told = transfer.blocks_told
        transfer.blocks_told = max(told, -(-tokens // self.memory.block_size))
        return transfer.table[told : transfer.blocks_told]

    def _take_slot(self, transfer):
        if transfer.slot is None:
            transfer.slot = next(slot for slot in itertools.count() if slot not in self._slots)
            self._slots[transfer.slot] = transfer
        self._world.clock.after(self._world.lag(), self._step)

    def _step(self):
        if self._in_step or not self._slots:
            return
        rng = self._world.rng
        self._in_step, self._all_signalled = True, not self._external
        self._steps += 1
        idle = rng.random() < 0.15
        work = [] if idle else [self._chunk(transfer) for transfer in list(self._slots.values())]
        chunks = [chunk for _, _, chunk in work]
        if idle and rng.random() < 0.5:  # a prompt that is not sent, and looks like one that is
            chunks = [(0, 0, next(iter(self._slots.values())).request.tokens)]
        self._declare(chunks, [(send.handle, cached + new) for send, _, (_, cached, new) in work])
        layers = list(range(self.memory.party.layer_count))
        if not self._external:
            rng.shuffle(layers)
        self._later(self._layer, self.connection, work, chunks, layers)

    def _chunk(self, transfer):
        rng, slot, cached = self._world.rng, transfer.slot, transfer.computed
        left = transfer.request.tokens - cached
        new = left if rng.random() < 0.6 else rng.randint(1, left)
        transfer.computed += new
        if blocks := self._further_blocks(transfer, transfer.computed):
            self.post(messages.Extend(transfer.handle, blocks))
        if new == left:
            del self._slots[slot]
            transfer.slot = None
        return transfer, transfer.attempt, (slot, cached, new)

    def _declare(self, chunks, reaches):
        self._timeline.begin_step(self._steps, 0, (), ())
        if self._external and chunks:
            self._runs += 1
            self.post(messages.StepBegin(self._steps, reaches, self._runs, chunks))
        elif reaches:
            self.post(messages.StepBegin(self._steps, reaches))

    def _layer(self, connection, work, chunks, layers):
        layer = layers.pop(0)
        for send, attempt, (_, cached, new) in work:
            if send.open and send.attempt == attempt:
                tokens = slice(cached, cached + new)
                self.memory.write(send.where, tokens, layer, send.request.prompt, attempt)
        if self._external and chunks:
            self._queue.put(self._read_queue, None, _threads.foreign_signal, layer, chunks)
        elif work and self._world.rng.random() < 0.1:  # left out, or the queue was full
            self._all_signalled = False
        elif work:
            self._queue.put(self._read_queue, connection, _threads.own_signal, self._steps, layer)
        self._timeline.attention(0, self._steps, layer, True)
        if layers:
            self._later(self._layer, connection, work, chunks, layers)
        else:
            self._later(self._end_step, connection)

    def _end_step(self, connection):
        self._in_step = False
        self._timeline.end_step(0, self._steps)
        if connection is self.connection and not self._all_signalled:
            self.post(messages.StepEnd(self._steps))
        self._mark_idle()
        self._step()

    def _mark_idle(self):
        if self._external and self.connection is not None:
            self._queue.put(self._read_queue, self.connection, _threads.barrier, self._runs)

    def _read_queue(self, meant_for, take, *message):
        connection = self.connection
        if connection is not None and meant_for in (None, connection):
            connection.daemon.process.run(take, connection.steps, *message)

    def _later(self, action, *arguments):
        self._world.clock.after(self._world.layer_seconds(), action, *arguments)
