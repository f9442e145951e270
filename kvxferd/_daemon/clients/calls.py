"""Carries out the calls of a rank that has a cache. Each message on its connection comes here."""

from functools import partial

from kvxferd import _native
from kvxferd._core.errors import Failure
from kvxferd._core.protocol import client
from kvxferd._core.protocol.framing import Handlers, Ping, Pong, ProtocolError, unexpected
from kvxferd._daemon.clients.pending_loads import PendingLoads
from kvxferd._daemon.prefix.pool import PrefixPool
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.ranks.signal_sources import SignalSource
from kvxferd._daemon.transfers.receives import Receives
from kvxferd._daemon.transfers.sends import Outgoing, Sends


class Calls:
    def __init__(
        self,
        attached: AttachedRank,
        signals: SignalSource,
        sends: Sends,
        receives: Receives,
        pool: PrefixPool,
    ) -> None:
        self.attached = attached
        self._signals = signals
        self._sends, self._receives, self._pool = sends, receives, pool
        self._loads = PendingLoads(attached)
        sends.attach(attached)
        pool.attach(attached)

    def handlers(self) -> Handlers:
        """A message about a transfer that has ended meanwhile means nothing."""
        attached = self.attached
        return {
            client.Send: self._send,
            client.Receive: self._receive,
            client.Save: self._save,
            client.Load: self._load,
            client.StepBegin: partial(self._signals.begin, attached),
            client.StepEnd: self._end_step,
            client.Lookup: self._ask_pool,
            client.Watch: self._ask_pool,
            client.Extend: self._extend,
            client.Restart: self._restart,
            client.Withdraw: self._withdraw,
            client.SetPayload: self._set_payload,
            client.Cancel: lambda call: attached.cancel(call.handle, call.failure),
            client.SourceTried: self._source_tried,
            client.Borrow: lambda call: attached.thread.use_shared_staging(call.number),
            client.Fallbacks: lambda call: attached.set_fallbacks(call.fallbacks),
            Ping: lambda _: attached.tell(Pong()),
        }

    def close(self, failure: Failure) -> None:
        self._sends.detach(self.attached, failure)
        self._receives.detach(self.attached, failure)
        self.attached.close(failure)
        self._pool.detach(self.attached)

    def _admit(self, call: client.Send | client.Receive | client.Save | client.Load) -> None:
        transfers = self.attached.transfers
        if len(transfers) >= _native.CONTROL_ENTRY_COUNT:
            raise ProtocolError(f"a rank may have {_native.CONTROL_ENTRY_COUNT} transfers open")
        if call.handle in transfers:
            raise unexpected(call)

    def _send(self, call: client.Send) -> None:
        self._admit(call)
        held = bool(call.loads) or not self.attached.has_passed(call.after)
        self._sends.open(self.attached, call, held)
        if held:
            self._release_when_ready(call)

    def _receive(self, call: client.Receive) -> None:
        self._admit(call)
        self._receives.open(self.attached, call)

    def _save(self, call: client.Save) -> None:
        self._admit(call)
        self._pool.open_save(self.attached, call)
        self._release_when_ready(call)

    def _load(self, call: client.Load) -> None:
        self._admit(call)
        load = self._pool.open_load(self.attached, call, partial(self._loads.end, call.handle))
        self._loads.add(call, load.stream)
        self.attached.after(call.after, partial(self._pool.start_load, load.record.id))

    def _end_step(self, call: client.StepEnd) -> None:
        self.attached.after(call.after, partial(self._signals.end, call.step))

    def _ask_pool(self, call: client.Lookup | client.Watch) -> None:
        self._pool.serve(self._pool.placements.of(self.attached.id), call, self.attached.tell)

    def _extend(self, call: client.Extend) -> None:
        self._loads.hold_back(call.handle, call.loads)
        if send := self._send_of(call.handle):
            self._sends.extend(send, [call.blocks, *call.more_blocks])

    def _restart(self, call: client.Restart) -> None:
        if send := self._send_of(call.handle):
            self._sends.restart(send, call.generation)

    def _withdraw(self, call: client.Withdraw) -> None:
        if send := self._send_of(call.handle):
            self._sends.withdraw(send)

    def _set_payload(self, call: client.SetPayload) -> None:
        if send := self._send_of(call.handle):
            self._sends.set_payload(send, call.data)

    def _source_tried(self, call: client.SourceTried) -> None:
        if self.attached.direct is None:
            raise unexpected(call)
        self.attached.direct.hear(call)

    def _send_of(self, handle: int) -> Outgoing | None:
        transfer = self.attached.transfers.get(handle)
        return transfer if isinstance(transfer, Outgoing) else None

    def _release_when_ready(self, call: client.Send | client.Save) -> None:
        """Lets a held stream go once the device, and each load for each layer, allows it."""
        self._loads.hold_back(call.handle, call.loads)
        if stream := self.attached.outbound.find(call.handle):
            self.attached.after(call.after, stream.release)
