"""The connector in each of vLLM's workers. It makes the scheduler's calls to the daemon."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

import kvxferd
from kvxferd.engines._vllm import caches, metadata, stages
from kvxferd.engines._vllm.forward import Layers, enter_step
from kvxferd.engines._vllm.settings import Settings
from kvxferd.engines._vllm.stats import Stats

log = init_logger("vllm.kvxferd")

_SENDER_TIMEOUT_SECONDS = 5
_IDLE_STEPS, _IDLE_WAIT_SECONDS = 20, 0.008
_GATED = metadata.Send, metadata.Save, metadata.Load
# Prefill took its blocks back or never had the request. Neither is a fault, so decode computes the
# prompt whatever `kv_load_failure_policy` says.
_COMPUTED_HERE = "evicted", "timeout"


@dataclass
class _Job:
    call: metadata.Opening
    opened_at: float = field(default_factory=time.monotonic)
    early: bool = False  # a send whose request has yet to run
    outcome: str | None = None  # from its `Cancel`


class ConnectorWorker:
    def __init__(self, settings: Settings, tensors: Mapping[str, Any], shared: bool) -> None:
        with contextlib.ExitStack() as on_failure:
            with stages.failing_together(settings.config):
                self.engine = settings.connect(stages.own_rank(settings.config))
                on_failure.callback(self.engine.close)
            layers = caches.attach(self.engine, settings, tensors, shared)
            on_failure.pop_all()
        # With micro-batches a layer's hooks fire once for each, so none of them says it is whole.
        self.layers: Layers = {
            layer.name: (number, layer.written_before_hook)
            for number, layer in layers.items()
            if not settings.config.parallel_config.use_ubatching
        }
        self._can_prefill = settings.can_prefill
        self._sender_timeout = settings.options.sender_timeout_seconds or (
            _SENDER_TIMEOUT_SECONDS if self._can_prefill else None
        )
        self._no_blocks: metadata.Tables = {group.name: [] for group in settings.groups}
        self._transfers: dict[int, kvxferd.Transfer] = {}
        self._jobs: dict[kvxferd.Transfer, _Job] = {}
        self._postponed: dict[int, _Job] = {}  # early sends that failed, to be opened again
        self._barriers: list[int] = []
        self._gated = 0  # open transfers that may wait for a window
        self._idle_steps = 0
        self._steps_alone = settings.config.parallel_config.data_parallel_size == 1
        self._step: kvxferd.Step | None = None
        self._results = KVConnectorTransferResults()
        self.report: metadata.WorkerMetadata | None = None
        self.stats: Stats | None = None

    def begin(self, given: metadata.ConnectorMetadata) -> kvxferd.Step | None:
        """Returns what the layers' hooks go to, if anything depends on them."""
        self.end(finished=False)  # the last one raised
        self._idle_steps = 0 if given.calls or given.chunks is not None else self._idle_steps + 1
        if self._idle_steps > _IDLE_STEPS and self._steps_alone:
            self._await_only_receive()
        if not given.calls:
            return self._enter(given.chunks)
        with self.engine.batch():
            self._make(given.calls)
            return self._enter(given.chunks)

    def _make(self, calls: list[metadata.Call]) -> None:
        for call in calls:
            if isinstance(call, metadata.Barrier):
                self._barriers.append(call.number)
                continue
            if isinstance(call, metadata.Opening):
                early = isinstance(call, metadata.Send) and call.tokens > 0 and call.blocks is None
                self._start(_Job(call, early=early))
                continue
            try:
                self._change(call)
            except ValueError as error:
                log.error("A send is cancelled: %s", error)
                self._transfers[call.number].cancel()

    def _enter(self, chunks: list[tuple[int, int, int]] | None) -> kvxferd.Step | None:
        if chunks is not None and self._gated:
            try:
                self._step = enter_step(self.engine, chunks)
            except ValueError as error:  # such as a step that takes a state past its send's
                self._cancel_slots({slot for slot, _, _ in chunks}, error)
        return self._step

    def end(self, finished: bool = True) -> None:
        if (step := self._step) is not None:
            self._step = None
            step.__exit__(None if finished else RuntimeError, None, None)
        while self._barriers:
            self._report(self._barriers.pop(), failed=False)

    def results(self) -> KVConnectorTransferResults:
        self._collect()
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def _await_only_receive(self) -> None:
        """vLLM steps every millisecond while a request waits for KV, which takes much of a core.
        This wait ends as soon as the KV has come. It would hold up any other transfer's end."""
        if len(self._jobs) == 1:
            ((transfer, job),) = self._jobs.items()
            if isinstance(job.call, metadata.Receive):
                transfer.wait(_IDLE_WAIT_SECONDS)

    def _collect(self) -> None:
        for transfer in self.engine.finished() if self._jobs else ():
            job = self._jobs.pop(transfer)
            del self._transfers[job.call.number]
            self._gated -= isinstance(job.call, _GATED)
            try:
                transfer.result()
            except kvxferd.TransferError as error:
                if job.early and _may_pass(error):
                    self._postponed[job.call.number] = job
                else:
                    self._ended(job, error)
            else:
                self._ended(job, None)

    def _start(self, job: _Job) -> None:
        try:
            self._transfers[job.call.number] = transfer = self._open(job.call)
        except ValueError as error:  # such as an id that another open request has
            self._ended(job, kvxferd.TransferError("refused", str(error)))
        else:
            self._jobs[transfer] = job
            self._gated += isinstance(job.call, _GATED)

    def _change(self, call: metadata.Change) -> None:
        if (known := self._transfers.get(call.number)) is not None and known.done():
            self._collect()
        if postponed := self._postponed.pop(call.number, None):
            self._start(postponed)
        if (known := self._transfers.get(call.number)) is None:
            return  # it has ended here, and the scheduler had yet to hear
        job = self._jobs[known]
        job.early = False
        if isinstance(call, metadata.Cancel):
            job.outcome = job.outcome or call.outcome
            known.cancel()
        elif isinstance(known, kvxferd.Send):
            match call:
                case metadata.Extend(_, blocks):
                    known.extend(blocks)
                case metadata.Written(_, slot, tokens):
                    with self.engine.step([(slot, tokens, 0)]):
                        pass
                case metadata.Restart():
                    known.restart()
                case metadata.Withdraw():
                    known.withdraw()

    def _open(self, call: metadata.Opening) -> kvxferd.Transfer:
        engine, none = self.engine, self._no_blocks
        match call:
            case metadata.Send(_, id, tokens, slot, tag, inputs, blocks):
                return engine.send(
                    id, blocks=blocks or none, tokens=tokens, slot=slot, tag=tag, inputs=inputs
                )
            case metadata.Probe(_, id):
                return engine.send(id, blocks=none, tokens=0)
            case metadata.Receive(_, _, id, source, table, have, tokens, tag, inputs):
                return engine.receive(
                    id,
                    source=source,
                    blocks=table,
                    tokens=tokens,
                    have=have,
                    tag=tag,
                    inputs=inputs,
                    sender_timeout=self._sender_timeout,
                )
            case metadata.Release(_, id, source):
                return engine.receive(id, source=source, blocks=none, tokens=0)
            case metadata.Load(_, _, keys, blocks, first):
                return engine.load(keys, blocks=blocks, first_block=first)
            case metadata.Save(_, slot, keys, blocks, first):
                return engine.save(keys, blocks=blocks, first_block=first, slot=slot)

    def _cancel_slots(self, slots: set[int], error: ValueError) -> None:
        log.error("A step's transfers are cancelled: %s", error)
        for transfer, job in self._jobs.items():
            if isinstance(job.call, metadata.Send | metadata.Save) and job.call.slot in slots:
                transfer.cancel()

    def _report(self, number: int, failed: bool) -> None:
        report = self.report = self.report or metadata.WorkerMetadata()
        report.ended[number] += 1
        if failed:
            report.failed.add(number)

    def _ended(self, job: _Job, error: kvxferd.TransferError | None) -> None:
        call = job.call
        self._report(call.number, failed=error is not None)
        self._count(job, error)
        if isinstance(call, metadata.Receive | metadata.Load):
            self._results.finished_recving.add(call.request)
        if isinstance(call, metadata.Receive) and error is not None:
            computed_here = self._can_prefill and error.reason in _COMPUTED_HERE
            if not (computed_here or job.outcome):
                self._results.failed_recving.add(call.request)

    def _count(self, job: _Job, error: kvxferd.TransferError | None) -> None:
        call, kind = job.call, type(job.call).__name__.lower()
        outcome = (job.outcome or error.reason) if error else "ok"
        if isinstance(call, metadata.Probe):
            return
        if isinstance(call, metadata.Release):
            if call.outcome is None:
                return
            kind, outcome = "receive", call.outcome
        self.stats = self.stats or Stats()
        self.stats.add(kind, outcome, time.monotonic() - job.opened_at)
        if error and error.reason == "refused" and isinstance(call, metadata.Save):
            log.warning_once("Nothing is saved to the prefix pool: %s", error.detail)
        elif error is not None:
            if isinstance(call, metadata.Load | metadata.Save):
                name, routine = "blocks", error.reason in ("cancelled", "evicted", "pool_full")
            else:
                name, routine = call.id, outcome in ("cancelled", metadata.LOCAL)
            (log.debug if routine else log.warning)("The %s of %r failed: %s", kind, name, error)


def _may_pass(error: kvxferd.TransferError) -> bool:
    """Whether a send that is opened again after its request's wait could still succeed."""
    if error.reason == "timeout":
        return "the receiver to call" in error.detail
    return error.reason in ("daemon_lost", "shutdown", "overloaded")
