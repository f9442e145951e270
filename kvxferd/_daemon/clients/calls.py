"""Carries out the calls of a rank that has a cache. Each message on its connection comes here."""

from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.protocol import client
from kvxferd._core.protocol.framing import Message, Ping, Pong, ProtocolError, unexpected
from kvxferd._daemon.clients.pending_loads import PendingLoads
from kvxferd._daemon.prefix.pool import PrefixPool
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.ranks.signal_sources import SignalSource
from kvxferd._daemon.transfers.receives import Receives
from kvxferd._daemon.transfers.sends import Outgoing, Sends

_ASKING = client.Lookup | client.Watch
_OPENING = (client.Send, client.Receive, client.Save, client.Load)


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

    def serve(self, message: Message) -> None:
        """A message about a transfer that has ended meanwhile means nothing."""
        attached, transfers = self.attached, self.attached.transfers
        most = limits.DEFERRED_CALLS_MAX
        if len(attached.deferred) > most and not isinstance(message, Ping | _ASKING):
            raise ProtocolError(f"at most {most} calls may wait for the device")
        if len(transfers) >= _native.CONTROL_ENTRY_COUNT and isinstance(message, _OPENING):
            raise ProtocolError(f"a rank may have {_native.CONTROL_ENTRY_COUNT} transfers open")
        match message:
            case client.Send() if message.handle not in transfers:
                held = bool(message.loads) or not attached.has_passed(message.after)
                self._sends.open(attached, message, held)
                if held:
                    self._release_when_ready(message)
            case client.Receive() if message.handle not in transfers:
                self._receives.open(attached, message)
            case client.StepBegin():
                self._begin_step(message)
            case client.StepEnd(step, after):
                attached.after(after, partial(self._signals.end, step))
            case client.Lookup() | client.Watch():
                self._pool.serve(self._pool.placements.of(attached.id), message, attached.tell)
            case client.Save(handle) if handle not in transfers:
                self._pool.open_save(attached, message)
                self._release_when_ready(message)
            case client.Load(handle) if handle not in transfers:
                load = self._pool.open_load(attached, message, partial(self._loads.end, handle))
                self._loads.add(message, load.stream)
                attached.after(message.after, partial(self._pool.start_load, load.record.id))
            case client.Extend(handle, blocks, loads, more_blocks):
                self._loads.hold_back(handle, loads)
                if isinstance(send := transfers.get(handle), Outgoing):
                    self._sends.extend(send, [blocks, *more_blocks])
            case client.Restart(handle, generation):
                if isinstance(send := transfers.get(handle), Outgoing):
                    self._sends.restart(send, generation)
            case client.Withdraw(handle):
                if isinstance(send := transfers.get(handle), Outgoing):
                    self._sends.withdraw(send)
            case client.SetPayload(handle, data):
                if isinstance(send := transfers.get(handle), Outgoing):
                    self._sends.set_payload(send, data)
            case client.Cancel(handle, failure):
                attached.cancel(handle, failure)
            case client.SourceTried() if attached.direct is not None:
                attached.direct.hear(message)
            case client.Borrow(number):
                attached.thread.use_shared_staging(number)
            case client.Fallbacks(fallbacks):
                attached.set_fallbacks(fallbacks)
            case Ping():
                attached.tell(Pong())
            case _:
                raise unexpected(message)

    def close(self, failure: Failure) -> None:
        self._sends.detach(self.attached, failure)
        self._receives.detach(self.attached, failure)
        self.attached.close(failure)
        self._pool.detach(self.attached)

    def _begin_step(self, step: client.StepBegin) -> None:
        reader = self.attached.reader
        reaches = [(stream, n) for handle, n in step.reaches if (stream := reader(handle))]
        self._signals.begin(step, self.attached.rank_desc, reaches)

    def _release_when_ready(self, call: client.Send | client.Save) -> None:
        """Lets a held stream go once the device, and each load for each layer, allows it."""
        self._loads.hold_back(call.handle, call.loads)
        if stream := self.attached.reader(call.handle):
            self.attached.after(call.after, stream.release)
