"""A model of an engine's rank: its calls, its blocks, and the one place where it sees an end."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial

from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import client as messages
from simulator import _threads, client
from simulator.device import Device
from simulator.memory import Blocks
from simulator.process import Process


@dataclass(eq=False)
class Transfer:
    rank: "Rank"
    request: object  # or the family of a save or load that belongs to none
    blocks: Blocks | None = None
    handle: object = None  # the client's
    open: bool = False
    failure: Failure | None = None
    excused: set[Reason] = field(default_factory=set)  # beyond what excuses its whole request

    @property
    def target(self):
        """Where the items lie that it may write."""
        return None

    def check(self, layers):
        """It is said to have written those layers."""

    def witness(self, daemon):
        """Its call has reached a daemon."""

    def witness_end(self, failure):
        """The daemon has ended it. The client may have done so first, for another reason."""

    def on_end(self):
        pass


class Rank:
    keyed_queue = None

    def __init__(self, world, name, memory, late, external=False):
        self.name, self.memory = name, memory
        self.process = Process(world.kernel, world.lag, has_loop=False)
        self.device = Device(world, self.process, memory, late, self.look)
        self.engine = client.connect(memory, self.device, external)
        self.connection = self.engine._session._connection
        self.attachment = None
        self.open = {}  # by the client's handle
        self.host = None
        self._world = world
        self._by_generation = {}
        self._busy_ids = set()
        self._waiting = defaultdict(deque)  # for their id to be free
        self._lookups = []

    def find_daemon(self):
        if self.connection.up:
            return
        self.attachment, daemon = None, self._world.daemons[self.host]
        if daemon.process.alive and daemon.admits_ranks:
            self.attachment = attachment = client.Attachment(self._world, self, daemon)
            daemon.attachments.append(attachment)
            self._listen(attachment)
            self.connection.attach(attachment)

    def call(self, transfer):
        self._waiting[transfer.request.id].append(transfer)
        self._call_next(transfer.request.id)

    def cancel(self, transfer):
        if transfer.open:
            self._world.note("cancel", rank=self.name, request=transfer.request)
            transfer.handle.cancel()
            self.collect()

    def look_up(self, packed_keys, witness):
        """`Engine.lookup` would block. `witness` gets the daemon and its answer, as it gives it."""
        self._lookups.append(witness)
        self.connection.post(messages.Lookup(len(self._lookups), packed_keys))

    def opened(self, transfer, handle):
        """The client has returned this handle."""
        transfer.handle, transfer.open = handle, True
        transfer.blocks.holders.add(transfer)
        self.open[handle] = self._by_generation[handle._state.handle] = transfer
        self._world.note("call", rank=self.name, what=handle.id, request=transfer.request)
        if (
            transfer.target is not None and handle._state.handle
        ):  # as a waiter is woken by the control table
            futex = _threads.watch_control_entry(self.memory.control_table, handle._state.entry)
            self._world.kernel.sleepers[futex] = partial(self.process.wake, self._poll, transfer)

    def let_go(self, transfer):
        blocks = transfer.blocks
        if transfer in blocks.holders:
            blocks.holders.remove(transfer)
            if not blocks.holders:
                self.memory.give_back(blocks)
                self.device.queue(self.memory.spoil, blocks.where)

    def collect(self):
        """After anything that the client has done."""
        self.device.follow()
        if not (handles := self.engine.finished()):
            return
        ended = [self._end(handle) for handle in handles]
        for (
            transfer
        ) in ended:  # only now, since a new call may take the control entry of any of them
            transfer.on_end()

    def look(self):
        """After each turn of a thread that could write to its memory."""
        memory = self.memory
        if memory.has_changed():
            for transfer in self.open.values():
                if (target := transfer.target) is not None:
                    memory.allow(target)
            assert not memory.has_changed(), f"{self.name}: a write outside any receive or load"

    def free_id(self, id):
        self._busy_ids.remove(id)
        self._call_next(id)

    # For its attachment.

    def hear(self, message):
        if isinstance(message, messages.Ended):
            assert message.handle in self.engine._transfers._posted, f"{self.name}: it ended twice"

    def witness(self, daemon, message):
        """The daemon reads or writes this message now."""
        if isinstance(message, messages.Send | messages.Receive | messages.Save | messages.Load):
            self._by_generation[message.handle].witness(daemon)
        elif isinstance(message, messages.Withdraw):
            self._by_generation[message.handle].witness_withdrawal(daemon)
        elif isinstance(message, messages.Ended):
            self._by_generation[message.handle].witness_end(message.failure)

    def witness_answer(self, daemon, lookup, found):
        self._lookups[lookup.number - 1](daemon, found.blocks)

    def _call_next(self, id):
        if id not in self._busy_ids and self._waiting[id]:
            self._busy_ids.add(id)
            self._begin(self._waiting[id].popleft())
            self.collect()

    def _poll(self, transfer):
        if transfer.open and transfer.handle.done():
            self.collect()

    def _end(self, handle):
        transfer, control_table = self.open.pop(handle), self.memory.control_table
        transfer.open, transfer.failure = False, handle._state.failure
        self._world.note("end", rank=self.name, what=handle.id, failure=transfer.failure)
        if transfer.failure is None:  # which must be fenced without a revocation
            transfer.check(slice(None))
        elif handle._state.handle:
            assert control_table.revoke(handle._state.entry), f"{self.name}: a pin was left"
            for layer in range(self.memory.rank_desc.layer_count):
                if control_table.has_layer(handle._state.entry, layer):
                    transfer.check(layer)
        self.let_go(transfer)
        self._world.clock.pending -= 1
        return transfer

    def _listen(self, attachment):
        pass

    def _begin(self, transfer):
        raise NotImplementedError
