"""Holds back KV that another child of a `MultiConnector` may still be loading.

A synchronous load runs inside the forward pass, and its failure is known only from that step's
output. A request that is admitted before then, with cached tokens, may have such blocks: it is the
one that loads, or has a prefix hit on it. An asynchronous load ends before its request runs.
"""

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvxferd.engines._vllm import metadata
from kvxferd.engines._vllm.handoffs import SendingRequest
from kvxferd.engines._vllm.open_transfers import OpenTransfers


class SiblingLoads:
    def __init__(self, transfers: OpenTransfers) -> None:
        self._transfers = transfers
        self._admitted: list[Request] = []  # in this step
        self._waiting: dict[SendingRequest, int] = {}  # and the barrier that each waits for
        self._barrier: int | None = None  # of the last step with such loads, until its output

    def admitted(self, request: Request) -> None:
        self._admitted.append(request)

    def in_doubt(self, output: SchedulerOutput) -> list[str]:
        """Once a step. The requests that it admits on blocks whose load may yet fail."""
        admitted, self._admitted = self._admitted, []
        if output.has_sync_kv_loads:
            self._barrier = self._transfers.open()
            self._transfers.call(metadata.Barrier(self._barrier))
        if self._barrier is None:
            return []
        scheduled = output.num_scheduled_tokens
        return [
            request.request_id
            for request in admitted
            if request.num_computed_tokens and request.request_id in scheduled
        ]

    def hold_back(self, send: SendingRequest) -> None:
        assert self._barrier is not None
        send.held_back, self._waiting[send] = True, self._barrier

    def failed(self, block_ids: set[int]) -> list[SendingRequest]:
        """Returns the sends that had one of these blocks. Each starts over if vLLM will compute the
        block again for its request, and else is cancelled."""
        spoiled = []
        for send in self._waiting:
            if (first := send.first_token_in(block_ids)) is not None:
                spoiled.append(send)
                send.start_over()
                if send.request.is_finished() or send.request.num_computed_tokens > first:
                    send.cancel()
        return spoiled

    def update(self) -> None:
        """After a step's output."""
        if self._barrier is not None and self._barrier not in self._transfers:
            self._barrier = None
        for send, barrier in list(self._waiting.items()):
            if barrier not in self._transfers:
                del self._waiting[send]
                send.catch_up()
