"""Carries out what a rank that has a cache asks for."""

from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.framing import Message, ProtocolError, unexpected
from kvxferd._daemon.prefix.pool import PrefixPool
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.ranks.signal_sources import SignalSource
from kvxferd._daemon.transfers.receives import Receives
from kvxferd._daemon.transfers.sends import Sends

_OPENING = (messages.Send, messages.Receive, messages.Save, messages.Load)


class Calls:
    def __init__(
        self,
        attached: AttachedRank,
        steps: _native.Steps,
        source: SignalSource,
        sends: Sends,
        receives: Receives,
        pool: PrefixPool,
    ) -> None:
        self.attached = attached
        self._steps = steps
        self._source = source
        self._sends = sends
        self._receives = receives
        self._pool = pool

    def serve(self, message: Message) -> None:
        """A message about a transfer that has ended meanwhile means nothing."""
        attached, ids = self.attached, self.attached.transfers
        if attached.deferred_count > limits.DEFERRED_CALLS_MAX:
            raise ProtocolError(
                f"at most {limits.DEFERRED_CALLS_MAX} calls may wait for the device"
            )
        if len(ids) >= _native.CONTROL_ENTRY_COUNT and isinstance(message, _OPENING):
            raise ProtocolError(f"a rank may have {_native.CONTROL_ENTRY_COUNT} transfers open")
        match message:
            case messages.StepBegin():
                self._begin_step(message)
            case messages.StepEnd(step, after):
                attached.after(after, partial(self._end_step, step))
            case messages.Send(handle) if handle not in ids:
                self._send(message)
            case messages.Receive(handle) if handle not in ids:
                self._receives.open(attached, message)
            case messages.Save(handle) if handle not in ids:
                self._save(message)
            case messages.Load(handle) if handle not in ids:
                self._load(message)
            case messages.Extend(handle, blocks, loads, more_blocks):
                self._wait_for(loads, handle)
                self._sends.extend(ids.get(handle, 0), [blocks, *more_blocks])
            case messages.Restart(handle, generation):
                self._sends.restart(ids.get(handle, 0), generation)
            case messages.Cancel(handle, failure):
                self.cancel(handle, failure)
            case messages.Withdraw(handle):
                self._sends.withdraw(ids.get(handle, 0))
            case messages.Borrow(loan):
                attached.scheduler.use_shared_staging(loan)
            case _:
                raise unexpected(message)

    def cancel(self, handle: int, failure: Failure) -> None:
        id = self.attached.transfers.get(handle, 0)
        self._sends.cancel(id, failure)
        self._receives.table.settle(id, failure)
        self._pool.end(id, failure)

    def cancel_all(self, failure: Failure) -> None:
        for handle in list(self.attached.transfers):
            self.cancel(handle, failure)

    def close(self, failure: Failure) -> None:
        self._sends.detach(self.attached, failure)
        self._receives.detach(self.attached, failure)
        self.cancel_all(failure)
        self.attached.close()

    def _begin_step(self, step: messages.StepBegin) -> None:
        rank_desc = self.attached.rank_desc
        bindings = [
            (stream, tokens) for handle, tokens in step.reaches if (stream := self._reader(handle))
        ]
        self._steps.declare(step.step, rank_desc.layer_count, bindings, step.run or 0, step.chunks)
        self._source.begin(step, rank_desc.first_layer)

    def _end_step(self, step: int) -> None:
        self._steps.end(step)
        self._source.end(step)

    def _send(self, call: messages.Send) -> None:
        held = bool(call.loads) or not self.attached.device_progress.has_passed(call.after)
        self._sends.open(self.attached, call, held)
        if held:
            self._release(call)

    def _save(self, call: messages.Save) -> None:
        self._pool.open_save(self.attached, call)
        self._release(call)

    def _release(self, call: messages.Send | messages.Save) -> None:
        """Lets a held stream go once the device, and each load for each layer, allows it."""
        self._wait_for(call.loads, call.handle)
        if stream := self._reader(call.handle):
            self.attached.after(call.after, stream.release)

    def _load(self, call: messages.Load) -> None:
        job = self._pool.open_load(self.attached, call)
        if isinstance(job.stream, _native.Inbound):
            self.attached.loads.opened(call.handle, job.stream)
        for reader in call.readers:
            self._wait_for([call.handle], reader)
            if stream := self._reader(reader):
                stream.hear_of_load()
        self.attached.after(call.after, partial(self._pool.start_load, job.life.id))

    def _wait_for(self, loads: list[int], reader: int) -> None:
        for load in loads:
            if stream := self._reader(reader):
                self.attached.loads.precede(load, stream, partial(self._fail, reader, stream))

    def _fail(self, reader: int, attempt: _native.Outbound, failure: Failure) -> None:
        if self._reader(reader) is attempt:
            self.cancel(reader, failure)

    def _reader(self, handle: int) -> _native.Outbound | None:
        """The stream of an open send or save."""
        id = self.attached.transfers.get(handle, 0)
        held = self._sends.holdings.get(id) or self._pool.jobs.get(id)
        return held.stream if held and isinstance(held.stream, _native.Outbound) else None
