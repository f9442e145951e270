"""Carries out what a rank that has a cache asks for."""

from functools import partial

from kvxferd import _native
from kvxferd._core import limits, messages
from kvxferd._core.errors import Failure
from kvxferd._daemon.prefix_pool import PrefixPool
from kvxferd._daemon.receives import Receives
from kvxferd._daemon.resident import Resident
from kvxferd._daemon.sends import Sends
from kvxferd._daemon.signal_sources import SignalSource

_OPENING = (messages.Send, messages.Receive, messages.Save, messages.Load)


class Calls:
    def __init__(
        self,
        resident: Resident,
        steps: _native.Steps,
        source: SignalSource,
        sends: Sends,
        receives: Receives,
        pool: PrefixPool,
    ) -> None:
        self.resident = resident
        self._steps = steps
        self._source = source
        self._sends = sends
        self._receives = receives
        self._pool = pool

    def serve(self, message: messages.Message) -> None:
        """A message about a transfer that has ended meanwhile means nothing."""
        resident, ids = self.resident, self.resident.transfers
        if resident.deferred_count > limits.DEFERRED_CALLS_MAX:
            raise messages.ProtocolError(
                f"at most {limits.DEFERRED_CALLS_MAX} calls may wait for the device"
            )
        if len(ids) >= _native.CELL_COUNT and isinstance(message, _OPENING):
            raise messages.ProtocolError(f"a rank may have {_native.CELL_COUNT} transfers open")
        match message:
            case messages.StepBegin():
                self._begin_step(message)
            case messages.StepEnd(step, after):
                resident.after(after, partial(self._end_step, step))
            case messages.Send(handle) if handle not in ids:
                self._send(message)
            case messages.Receive(handle) if handle not in ids:
                self._receives.open(resident, message)
            case messages.Save(handle) if handle not in ids:
                self._save(message)
            case messages.Load(handle) if handle not in ids:
                self._load(message)
            case messages.Extend(handle, blocks, loads, more_blocks):
                self._wait_for(loads, handle)
                self._sends.extend(ids.get(handle, 0), [blocks, *more_blocks])
            case messages.Restart(handle, ticket):
                self._sends.restart(ids.get(handle, 0), ticket)
            case messages.Cancel(handle, failure):
                self.cancel(handle, failure)
            case messages.Withdraw(handle):
                self._sends.withdraw(ids.get(handle, 0))
            case messages.Borrow(loan):
                resident.scheduler.use_commons(loan)
            case _:
                raise messages.unexpected(message)

    def cancel(self, handle: int, failure: Failure) -> None:
        id = self.resident.transfers.get(handle, 0)
        self._sends.cancel(id, failure)
        self._receives.table.settle(id, failure)
        self._pool.end(id, failure)

    def cancel_all(self, failure: Failure) -> None:
        for handle in list(self.resident.transfers):
            self.cancel(handle, failure)

    def close(self, failure: Failure) -> None:
        self._sends.detach(self.resident, failure)
        self._receives.detach(self.resident, failure)
        self.cancel_all(failure)
        self.resident.close()

    def _begin_step(self, step: messages.StepBegin) -> None:
        party = self.resident.party
        bindings = [
            (stream, tokens) for handle, tokens in step.reaches if (stream := self._reader(handle))
        ]
        self._steps.declare(step.step, party.layer_count, bindings, step.run or 0, step.chunks)
        self._source.begin(step, party.first_layer)

    def _end_step(self, step: int) -> None:
        self._steps.end(step)
        self._source.end(step)

    def _send(self, call: messages.Send) -> None:
        held = bool(call.loads) or not self.resident.pulse.has_passed(call.after)
        self._sends.open(self.resident, call, held)
        if held:
            self._release(call)

    def _save(self, call: messages.Save) -> None:
        self._pool.open_save(self.resident, call)
        self._release(call)

    def _release(self, call: messages.Send | messages.Save) -> None:
        """Lets a held stream go once the device, and each load for each layer, allows it."""
        self._wait_for(call.loads, call.handle)
        if stream := self._reader(call.handle):
            self.resident.after(call.after, stream.release)

    def _load(self, call: messages.Load) -> None:
        job = self._pool.open_load(self.resident, call)
        if isinstance(job.stream, _native.Inbound):
            self.resident.loads.opened(call.handle, job.stream)
        for reader in call.readers:
            self._wait_for([call.handle], reader)
            if stream := self._reader(reader):
                stream.hear_of_load()
        self.resident.after(call.after, partial(self._pool.start_load, job.life.id))

    def _wait_for(self, loads: list[int], reader: int) -> None:
        for load in loads:
            if stream := self._reader(reader):
                self.resident.loads.precede(load, stream, partial(self._fail, reader, stream))

    def _fail(self, reader: int, attempt: _native.Outbound, failure: Failure) -> None:
        if self._reader(reader) is attempt:
            self.cancel(reader, failure)

    def _reader(self, handle: int) -> _native.Outbound | None:
        """The stream of an open send or save."""
        id = self.resident.transfers.get(handle, 0)
        held = self._sends.holdings.get(id) or self._pool.jobs.get(id)
        return held.stream if held and isinstance(held.stream, _native.Outbound) else None
