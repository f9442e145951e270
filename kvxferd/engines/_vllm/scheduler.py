"""The half of the connector that lives in vLLM's scheduler: it decides, and the workers call."""

import re
from collections.abc import Iterable
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from kvxferd.engines._vllm import orders, params
from kvxferd.engines._vllm.book import Book
from kvxferd.engines._vllm.bootstrap import Bootstrap
from kvxferd.engines._vllm.callers import calling
from kvxferd.engines._vllm.handoffs import Incoming, Outgoing
from kvxferd.engines._vllm.prefixes import Prefixes
from kvxferd.engines._vllm.settings import Settings

log = init_logger("vllm.kvxferd")

# The samples and prompts of one HTTP request share its params, and a transfer serves one of them.
# vLLM calls the n-th sample "n_ID", and the n-th prompt "cmpl-ID-n", with a random ending or none.
_SAMPLE = re.compile(r"(\d+)_")
_PROMPT = re.compile(r"(?:\d+_)?cmpl-.*?-(\d{1,7})(?:-[0-9a-f]{8})?", re.DOTALL)


class SchedulerHalf:
    def __init__(self, settings: Settings, cache_manager: Any) -> None:
        self._settings = settings
        self._scheduler = calling(Scheduler)
        if self._scheduler is None:
            raise ValueError("kvxferd: --scheduler-cls must be a subclass of vLLM's own scheduler")
        self.book = Book(cache_manager.block_pool, settings.config.parallel_config.world_size)
        self.prefixes = Prefixes(settings, self.book, cache_manager)
        self._outgoing: dict[str, Outgoing] = {}
        self._incoming: dict[str, Incoming] = {}
        self._refused: set[str] = set()
        self._engine_id = ""
        self._bootstrap: Bootstrap | None = None

    def greeted(self, addresses: Iterable[str]) -> None:
        options, ranks = self._settings.options, self._settings.bootstrap_ranks
        self._engine_id = params.engine_id(options.sources or addresses)
        if options.bootstrap and ranks and self._bootstrap is None:
            self._bootstrap = Bootstrap(options.bootstrap, ranks, self._engine_id)

    def add(self, request: Request) -> None:
        id, roles = request.request_id, self._settings.config.kv_transfer_config
        if request.kv_transfer_params is None:
            return
        try:
            handoff = params.parse(
                request.kv_transfer_params, roles.is_kv_producer, roles.is_kv_consumer
            )
        except ValueError as error:
            self._refuse(request, f"kv_transfer_params: {error}")
            return
        if handoff is None or _is_sibling(id):
            return
        if handoff.sources:
            self._incoming[id] = Incoming(request, handoff, self._settings, self.book)
        else:
            self._outgoing[id] = Outgoing(request, handoff, self._settings, self.book)

    def from_peer(self, request: Request) -> bool:
        """Whether the tokens that `missing` counts would come from prefill, not from the pool."""
        incoming = self._incoming.get(request.request_id)
        return incoming is not None and request.request_id not in self.prefixes.prompts

    def missing(self, request: Request, have: int) -> int | None:
        """How many tokens beyond `have` can be fetched. None keeps the request waiting."""
        if request.request_id in self._refused:
            return None
        incoming = self._incoming.get(request.request_id)
        if incoming is not None and not incoming.asked:
            return incoming.missing(have)
        return self.prefixes.missing(request, have)

    def allocated(self, request: Request, blocks: Any, missing: int) -> None:
        incoming = self._incoming.get(request.request_id)
        if incoming is not None and not incoming.asked:
            incoming.fetch(blocks.get_block_ids(), missing)
        elif missing:
            self.prefixes.load(request, blocks.get_block_ids(), missing)

    def step(self, output: SchedulerOutput) -> orders.Orders:
        for id in output.preempted_req_ids or ():
            if id in self._outgoing:
                self._outgoing[id].preempted()
            if id not in output.num_scheduled_tokens:
                self.prefixes.prompts.pop(id, None)
        chunks = []
        scheduled, tables = output.num_scheduled_tokens, output.kv_connector_block_state
        for id, new in scheduled.items() if self._outgoing or self.prefixes.prompts else ():
            if (outgoing := self._outgoing.get(id)) and not outgoing.computed:
                chunks.append(outgoing.step(tables.get_block_ids(id), new))
            if id in self.prefixes.prompts and (
                chunk := self.prefixes.step(id, tables.get_block_ids(id), new)
            ):
                chunks.append(chunk)
        return orders.Orders(self.book.take_orders(), chunks if scheduled else None)

    def reported(self, report: orders.Report) -> None:
        for number, succeeded in self.book.settle(report).items():
            self.prefixes.ended(number, succeeded)

    def finished(self, request: Request) -> dict[str, Any] | None:
        """Returns the params for the request to decode, if this was its prefill."""
        id = request.request_id
        self._refused.discard(id)
        self.prefixes.forget(id)
        if incoming := self._incoming.pop(id, None):
            incoming.finished()
        if outgoing := self._outgoing.pop(id, None):
            normal = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED
            if request.status in normal and outgoing.computed:
                return params.for_decode(outgoing.handoff.id, self._engine_id)
            outgoing.abort()
        return None

    def close(self) -> None:
        self.prefixes.close()
        if self._bootstrap is not None:
            self._bootstrap.close()

    def _refuse(self, request: Request, cause: str) -> None:
        """A connector has no call for this. But the scheduler ends each request in this table
        after its next step, and gives the client the error."""
        log.warning("Request %r is refused: %s", request.request_id, cause)
        error = RequestError(code="validation_error", message=cause)
        self._scheduler.grammar_compile_error_reqs[request.request_id] = error
        self._refused.add(request.request_id)
        request.kv_transfer_params = None  # vLLM reads them too, unchecked


def _is_sibling(request_id: str) -> bool:
    numbers = _SAMPLE.match(request_id), _PROMPT.fullmatch(request_id)
    return any(match and match[1].strip("0") for match in numbers)
