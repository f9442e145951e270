"""The half of the connector that lives in each of vLLM's workers, and calls the daemon."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

import kvxferd
from kvxferd.engines._vllm import caches, orders
from kvxferd.engines._vllm.forward import Forward, Hints, Layers
from kvxferd.engines._vllm.settings import Settings
from kvxferd.engines._vllm.stats import Stats

log = init_logger("vllm.kvxferd")


class _Job(NamedTuple):
    order: orders.Opening
    opened_at: float


class WorkerHalf:
    def __init__(self, settings: Settings, tensors: Mapping[str, Any]) -> None:
        self.engine = settings.connect(get_tensor_model_parallel_rank())
        try:
            layers = caches.attach(self.engine, settings, tensors)
        except BaseException:
            self.engine.close()
            raise
        # With micro-batches a layer's hooks fire once for each, so none of them says it is whole.
        self._layers: Layers = {
            layer.name: Hints(number, layer.written_before_hook)
            for number, layer in enumerate(layers)
            if not settings.config.parallel_config.use_ubatching
        }
        self._no_blocks: orders.Tables = {group.name: [] for group in settings.groups}
        self._transfers: dict[int, kvxferd.Transfer] = {}
        self._jobs: dict[kvxferd.Transfer, _Job] = {}
        self._gated = 0  # open transfers that may wait for a window
        self._forward: Forward | None = None
        self._results = KVConnectorTransferResults()
        self.report: orders.Report | None = None
        self.stats: Stats | None = None

    def begin(self, given: orders.Orders) -> Forward | None:
        """Returns what the layers' hooks go to, if anything depends on them."""
        self.end(finished=False)  # the last one raised
        for order in given.calls:
            try:
                self._carry_out(order)
            except ValueError as error:  # such as an id that another open request has
                self._refused(order, error)
        if given.chunks is not None and self._gated:
            try:
                self._forward = Forward(self.engine, self._layers, given.chunks)
            except ValueError as error:  # such as a step that takes a state past its send's
                self._cancel_slots({slot for slot, _, _ in given.chunks}, error)
        return self._forward

    def end(self, finished: bool = True) -> None:
        if (forward := self._forward) is not None:
            self._forward = None
            forward.end(finished)

    def results(self) -> KVConnectorTransferResults:
        for transfer in self.engine.finished() if self._jobs else ():
            job = self._jobs.pop(transfer)
            del self._transfers[job.order.number]
            self._gated -= not isinstance(job.order, orders.Receive)
            try:
                transfer.result(0)
            except kvxferd.TransferError as error:
                self._ended(job, error)
            else:
                self._ended(job, None)
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def _carry_out(self, order: orders.Order) -> None:
        if isinstance(order, orders.Opening):
            self._transfers[order.number] = transfer = self._open(order)
            self._jobs[transfer] = _Job(order, time.monotonic())
            self._gated += not isinstance(order, orders.Receive)
        elif (known := self._transfers.get(order.number)) is None:
            pass  # it has ended here, and the scheduler had yet to hear
        elif isinstance(order, orders.Cancel):
            known.cancel()
        elif isinstance(known, kvxferd.Send):
            known.extend(order.blocks) if isinstance(order, orders.Extend) else known.restart()

    def _open(self, order: orders.Opening) -> kvxferd.Transfer:
        engine = self.engine
        match order:
            case orders.Send(_, id, tokens, slot, tag):
                return engine.send(id, blocks=self._no_blocks, tokens=tokens, slot=slot, tag=tag)
            case orders.Receive(_, _, id, source, table, have, tokens, tag):
                return engine.receive(
                    id, source=source, blocks=table, tokens=tokens, have=have, tag=tag
                )
            case orders.Load(_, _, keys, blocks, first):
                return engine.load(keys, blocks=blocks, first_block=first)
            case orders.Save(_, slot, keys, blocks, first):
                return engine.save(keys, blocks=blocks, first_block=first, slot=slot)

    def _refused(self, order: orders.Order, error: ValueError) -> None:
        if isinstance(order, orders.Opening):
            self._ended(_Job(order, time.monotonic()), kvxferd.TransferError("refused", str(error)))
        else:
            log.error("A send is cancelled: %s", error)
            self._transfers[order.number].cancel()

    def _cancel_slots(self, slots: set[int], error: ValueError) -> None:
        log.error("A step's transfers are cancelled: %s", error)
        for transfer, (order, _) in self._jobs.items():
            if isinstance(order, orders.Send | orders.Save) and order.slot in slots:
                transfer.cancel()

    def _ended(self, job: _Job, error: kvxferd.TransferError | None) -> None:
        order, kind = job.order, type(job.order).__name__.lower()
        report = self.report = self.report or orders.Report()
        report.ended[order.number] += 1
        self.stats = self.stats or Stats()
        self.stats.add(kind, error.reason if error else "ok", time.monotonic() - job.opened_at)
        if error is not None:
            report.failed.add(order.number)
            routine = error.reason in ("cancelled", "evicted", "pool_full")
            name = order.id if isinstance(order, orders.Send | orders.Receive) else "blocks"
            (log.debug if routine else log.warning)("The %s of %r failed: %s", kind, name, error)
        if isinstance(order, orders.Receive | orders.Load) and order.request is not None:
            self._results.finished_recving.add(order.request)
            if error is not None and isinstance(order, orders.Receive):
                self._results.failed_recving.add(order.request)
