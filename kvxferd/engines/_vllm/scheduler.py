"""The connector in vLLM's scheduler. It decides which calls the workers make to their daemons."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvxferd.engines._vllm import internals, metadata, metaservers, params, request_ids
from kvxferd.engines._vllm.bootstrap import Bootstrap
from kvxferd.engines._vllm.handoffs import Name, ReceivingRequest, SendingRequest
from kvxferd.engines._vllm.open_transfers import OpenTransfers
from kvxferd.engines._vllm.prefixes import Prefixes
from kvxferd.engines._vllm.prompts import prompt_name
from kvxferd.engines._vllm.settings import Settings
from kvxferd.engines._vllm.siblings import SiblingLoads
from kvxferd.engines._vllm.unclaimed import CLAIM_AFTER_SECONDS, Unclaimed

log = init_logger("vllm.kvxferd")

_NORMAL_ENDS = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED
_UNSERVED_MAX = 4096
_CANNOT_PREFILL = (
    "this decode server cannot compute a prompt, as several samples, prompt logprobs "
    "and a request without prefill need; start it with mlapo_keep_prefill_weights"
)


class ConnectorScheduler:
    def __init__(self, settings: Settings, cache_manager: Any) -> None:
        self._settings, roles = settings, settings.config.kv_transfer_config
        self._roles = roles.is_kv_producer, roles.is_kv_consumer  # vLLM works them out each time
        self._transfers = OpenTransfers(
            cache_manager.block_pool, settings.config.parallel_config.world_size
        )
        self.prefixes = Prefixes(settings, self._transfers, cache_manager)
        timeout, block_size = (
            settings.options.receiver_timeout_seconds,
            settings.groups[0].block_size,
        )
        self._unclaimed = Unclaimed(self._transfers, timeout, cache_manager, block_size)
        self._siblings = SiblingLoads(self._transfers)
        self._metaservers = metaservers.Metaservers(settings.options)
        # By vLLM's id, for unfinished requests.
        self._sending: dict[str, SendingRequest] = {}
        self._receiving: dict[str, ReceivingRequest] = {}
        self._queued: OrderedDict[str, ReceivingRequest] = (
            OrderedDict()
        )  # neither asked nor claimed
        self._replies: dict[str, dict[str, Any]] = {}  # the params that a prefill's reply gives
        self._first_samples: dict[str, str] = {}  # of the later ones, on decode
        self._refused: set[str] = set()
        # By transfer id.
        self._sends: dict[str, SendingRequest] = {}  # until it has ended, and its request too
        self._receives: dict[str, ReceivingRequest] = {}  # until its request has
        self._unserved: OrderedDict[str, None] = OrderedDict()  # decode's failed or aborted ones
        self._engine_id = ""
        self._bootstrap: Bootstrap | None = None

    def start(self, scheduler: Scheduler, addresses: Iterable[str]) -> None:
        """Once the workers have told the model's name, and the addresses of their daemons."""
        self._scheduler = scheduler
        self.prefixes.connect(scheduler)
        options, ranks = self._settings.options, self._settings.bootstrap_ranks
        self._engine_id = params.engine_id(options.sources or addresses)
        if options.bootstrap and ranks and self._bootstrap is None:
            engine_id = params.for_bootstrap(self._engine_id)
            self._bootstrap = Bootstrap(options.bootstrap, ranks, engine_id)

    def on_new_request(self, request: Request) -> None:
        id = request.request_id
        if (given := request.kv_transfer_params) is None:
            return
        try:
            if calls_back := metaservers.is_asked_for(given):
                given = self._metaservers.completed(given, id)
            parsed = params.parse(given, id, *self._roles)
        except ValueError as error:
            self._refuse(request, f"kv_transfer_params: {error}")
            return
        if parsed is None:
            if not self._settings.can_prefill:  # as from a router that has no prefill server left
                self._refuse(request, _CANNOT_PREFILL)
        elif not parsed.first.sources:
            self._new_prefill(request, parsed)
        elif request.abort_immediately and request.prompt_token_ids == [0]:
            self._rejected(parsed.first)
        else:
            self._new_decode(request, parsed)
            # If it can use no KV, the proxy is left waiting and never calls prefill.
            wants_kv = id in self._receiving and not request.skip_reading_external_kv
            if calls_back and wants_kv and id not in self._refused:
                self._metaservers.call(given["metaserver"], id)

    def from_peer(self, request: Request) -> bool:
        """Whether its matched tokens would come from prefill, not from the pool."""
        receiving = self._receiving.get(request.request_id)
        return receiving is not None and request.request_id not in self.prefixes.prompts

    def num_matched_tokens(self, request: Request, have: int) -> int | None:
        """How many tokens beyond `have` can be fetched. None keeps the request waiting."""
        id = request.request_id
        if id in self._refused or self._awaits_first_sample(id):
            return None
        receiving = self._receiving.get(id)
        if receiving is not None and not receiving.asked:
            return receiving.missing(have)
        return self.prefixes.missing(request, have)

    def update_state_after_alloc(self, request: Request, blocks: Any, missing: int) -> None:
        self._siblings.admitted(request)
        receiving = self._receiving.get(request.request_id)
        self.prefixes.admit(request, receiving.tokens if receiving else None)
        if receiving is not None and not receiving.asked:
            self._queued.pop(request.request_id, None)
            receiving.fetch(blocks.get_block_ids(), missing)
            for group, count in receiving.leading_blocks_not_whole(missing):
                internals.keep_uncached(self._scheduler, request, group, count)
        elif missing:
            self.prefixes.load(request, blocks.get_block_ids(), missing)

    def build_connector_meta(self, output: SchedulerOutput) -> metadata.ConnectorMetadata:
        for id in output.preempted_req_ids or ():
            if id in self._sending:
                self._sending[id].preempted()
            if id not in output.num_scheduled_tokens:
                self.prefixes.prompts.pop(id, None)
        pause = self._scheduler.pause_state
        if pause is PauseState.PAUSED_ALL:  # a send that is half computed would hold up the pause
            for each in self._sending.values():
                each.preempted()
        for id in self._siblings.in_doubt(output):
            self.prefixes.stop(id)
            if (sending := self._sending.get(id)) and not sending.computed:
                self._siblings.hold_back(sending)
        chunks = []
        scheduled, tables = output.num_scheduled_tokens, output.kv_connector_block_state
        for id, new in scheduled.items() if self._sending else ():
            if (sending := self._sending.get(id)) and not sending.computed:
                if chunk := sending.step(tables.get_block_ids(id), new):
                    chunks.append(chunk)
                if sending.computed:
                    self._unclaimed.add(sending)
        chunks += self.prefixes.step(output)
        for id, cause in self._metaservers.take_failures():
            self._call_back_failed(self._receiving[id], cause)
        self._claim_queued()
        self._unclaimed.review(bool(self._receiving), pausing=pause is not PauseState.UNPAUSED)
        return metadata.ConnectorMetadata(
            self._transfers.take_calls(), chunks if scheduled else None
        )

    def has_pending_push_work(self) -> bool:
        return bool(self._transfers or self._queued)

    def update_connector_output(self, output: KVConnectorOutput) -> None:
        if output.invalid_block_ids:
            for sending in self._siblings.failed(output.invalid_block_ids):
                self._unclaimed.ended(sending, succeeded=False)
            internals.evict(self._scheduler, output.invalid_block_ids)
        if (report := output.kv_connector_worker_meta) is not None:
            for number, succeeded in self._transfers.update(report).items():
                self.prefixes.ended(number, succeeded)
            self._siblings.update()

    def request_finished(self, request: Request) -> dict[str, Any] | None:
        """Returns the params for the request to decode, if this was its prefill."""
        id, normal = request.request_id, request.status in _NORMAL_ENDS
        self._refused.discard(id)
        self._first_samples.pop(id, None)
        self.prefixes.finish(id, normal)
        self._metaservers.forget(id)
        if receiving := self._receiving.pop(id, None):
            self._finish_decode(receiving, normal)
        if sending := self._sending.pop(id, None):
            if normal := normal and sending.computed:
                self._unclaimed.add(sending)
            else:
                sending.cancel()
            self._forget_if_done(sending)
        reply = self._replies.pop(id, None)
        return reply if normal else None

    def close(self) -> None:
        self.prefixes.close()
        self._metaservers.close()
        if self._bootstrap is not None:
            self._bootstrap.close()

    # Prefill.

    def _new_prefill(self, request: Request, parsed: params.Parsed) -> None:
        (first, given), id = parsed, request.request_id
        if not request_ids.prompt_number(id):
            self._replies[id] = params.for_decode(first.id, self._engine_id, given)
        if request_ids.first_sample(id) is None:
            list_id = given or first.id
            self._add_prefill(request, _own_handoff(request, first, list_id), list_id)

    def _add_prefill(self, request: Request, handoff: params.Handoff, list_id: str) -> None:
        if receiving := self._receives.get(handoff.id):  # this engine is its decode too
            self._queued.pop(receiving.request.request_id, None)
            receiving.cancel(metadata.LOCAL)
            return
        sending = SendingRequest(
            request, handoff, self._name(request), self._settings, self._transfers
        )
        self._sending[request.request_id] = sending
        earlier = self._sends.get(handoff.id)
        if earlier is None or not earlier.serves:
            self._sends[handoff.id] = sending
        sending.start(self._send_ended)
        self._unclaimed.opened(sending, list_id, request_ids.prompt_number(request.request_id) > 0)
        lora = request.lora_request
        if lora is not None and self._settings.updates.loras.was_replaced(lora):
            request.prefix_cache_hit_limit = 0  # a hit could be the former adapter's KV

    def _send_ended(self, sending: SendingRequest, succeeded: bool) -> None:
        self._unclaimed.ended(sending, succeeded)
        self._forget_if_done(sending)

    def _forget_if_done(self, sending: SendingRequest) -> None:
        done = sending.request.is_finished() and not sending.is_open
        if done and self._sends.get(sending.handoff.id) is sending:
            del self._sends[sending.handoff.id]

    # Decode.

    def _new_decode(self, request: Request, parsed: params.Parsed) -> None:
        id, (handoff, list_id) = request.request_id, parsed
        if list_id is not None:
            handoff = _own_handoff(request, handoff, list_id)
        # Two lists under one id may have a prompt in common. Only one can fetch it.
        unsent = request_ids.prompt_number(id) > 0 and (
            list_id is None or handoff.id in self._receives
        )
        first = request_ids.first_sample(id)
        if not self._settings.can_prefill and (unsent or first or request.skip_reading_external_kv):
            self._refuse(request, _CANNOT_PREFILL)
        if first is not None:
            if self._settings.config.cache_config.enable_prefix_caching:
                self._first_samples[id] = first
        elif unsent:
            pass
        elif request.abort_immediately:  # the engine is paused
            self._unserved.pop(handoff.id, None)
            self._rejected(handoff)
            self._remember_unserved(handoff.id)
        else:
            self._add_decode(request, handoff)

    def _add_decode(self, request: Request, handoff: params.Handoff) -> None:
        receiving = ReceivingRequest(
            request, handoff, self._name(request), self._settings, self._transfers
        )
        self._receiving[request.request_id] = receiving
        self._receives.setdefault(handoff.id, receiving)
        self._unserved.pop(handoff.id, None)
        receiving.start(self._receive_ended)
        if sending := self._sends.get(handoff.id):
            # This engine is its prefill too, and has the KV in its own prefix cache.
            sending.cancel(metadata.LOCAL)
            receiving.release(metadata.LOCAL)
        else:
            self._queued[request.request_id] = receiving

    def _rejected(self, handoff: params.Handoff) -> None:
        """vLLM makes up a request to tell us of each that got no answer, whether or not it had
        reached the scheduler. One that had has released its sender already."""
        if handoff.id in self._unserved:
            del self._unserved[handoff.id]
        elif handoff.id not in self._receives:
            if sending := self._sends.get(handoff.id):
                sending.cancel()
            self._transfers.call(metadata.Release(self._transfers.open(), *handoff, "rejected"))

    def _call_back_failed(self, receiving: ReceivingRequest, cause: str) -> None:
        request, cause = receiving.request, f"the call to its layerwise proxy failed: {cause}"
        if receiving.asked and request.status != RequestStatus.WAITING_FOR_REMOTE_KVS:
            return
        if self._settings.can_prefill:
            log.warning("Request %r is computed here, since %s", request.request_id, cause)
        else:
            self._refuse(request, cause)
        self._queued.pop(request.request_id, None)
        receiving.cancel("unreachable")

    def _awaits_first_sample(self, request_id: str) -> bool:
        """Once that one's KV has come, the later samples find it in vLLM's prefix cache."""
        first = self._receiving.get(self._first_samples.get(request_id, ""))
        return first is not None and first.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS

    def _claim_queued(self) -> None:
        while self._queued:
            oldest = next(iter(self._queued.values()))
            if time.monotonic() < oldest.arrived_at + CLAIM_AFTER_SECONDS:
                return
            self._queued.popitem(last=False)[1].claim()

    def _receive_ended(self, receiving: ReceivingRequest, succeeded: bool) -> None:
        """Workers keep from vLLM the failures that `kv_load_failure_policy` is not to judge."""
        request = receiving.request
        if not succeeded and request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            internals.recompute(self._scheduler, request)

    def _finish_decode(self, receiving: ReceivingRequest, normal: bool) -> None:
        self._queued.pop(receiving.request.request_id, None)
        receiving.cancel()
        if self._receives.get(id := receiving.handoff.id) is receiving:
            del self._receives[id]
        if not normal:
            self._remember_unserved(id)

    def _remember_unserved(self, transfer_id: str) -> None:
        self._unserved[transfer_id] = None
        if len(self._unserved) > _UNSERVED_MAX:
            self._unserved.popitem(last=False)

    # Both.

    def _name(self, request: Request) -> Name:
        """A request that has none is refused. Its transfer then only tells the other side."""
        try:
            return prompt_name(request, self._settings)
        except ValueError as error:
            self._refuse(request, str(error))
            return None, {}

    def _refuse(self, request: Request, cause: str) -> None:
        log.warning("Request %r is refused: %s", request.request_id, cause)
        internals.refuse(self._scheduler, request, cause)
        self._refused.add(request.request_id)
        request.kv_transfer_params = None  # vLLM reads them too, unchecked


def _own_handoff(request: Request, first: params.Handoff, list_id: str) -> params.Handoff:
    if number := request_ids.prompt_number(request.request_id):
        return first._replace(id=params.later_prompt_id(list_id, number, request.prompt_token_ids))
    return first
