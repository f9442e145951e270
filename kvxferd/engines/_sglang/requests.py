"""SGLang's sender and receiver: one rank's part in one request.

The bootstrap room is the transfer's id, and the bootstrap address is prefill's daemon. As with
SGLang's own back ends, prefill computes once decode has its pages, or else two full servers could
wait for each other. Decode says so with a second transfer, of no tokens.
"""

import contextlib
from typing import Any, NamedTuple

from sglang.srt.disaggregation.base.conn import (
    BaseKVReceiver,
    BaseKVSender,
    KVPoll,
    KVTransferMetric,
)
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import ABORT_REASON_DECODE, ABORT_REASON_REQUEST

import kvxferd


class Arrival(NamedTuple):
    """What SGLang does not tell a sender or a receiver of its request."""

    tokens: int
    tag: bytes | None
    inputs: dict[str, bytes]
    sources: list[str]  # on decode


class _Side:
    def __init__(self, mgr: Any, bootstrap_addr: str, bootstrap_room: int, **_: object) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self._engine: kvxferd.Engine = mgr.worker.engine
        self._request: Arrival = mgr.arriving
        mgr.arriving = None
        self._id, self._ready_id = f"room {bootstrap_room}", f"room {bootstrap_room} is ready"
        self._names: dict[str, Any] = {"tag": self._request.tag, "inputs": self._request.inputs}
        self._no_blocks: dict[str, list[int]] = {group: [] for group in mgr.worker.layout.groups}
        self._transfers: list[kvxferd.Transfer] = []
        self._problem: str | None = None

    def fail(self, problem: str) -> None:
        """The other side and the request's other ranks hear of it at once."""
        self._problem = self._problem or problem
        for transfer in self._transfers:
            transfer.cancel()

    def abort(self) -> None:
        self.fail(ABORT_REASON_REQUEST)

    def clear(self) -> None:
        """The fence. SGLang frees the pages next, or has just freed those of a failed request."""
        for transfer in self._transfers:
            transfer.cancel()
            transfer.wait()
        self._engine.finished()  # which would keep them

    def failure_exception(self) -> None:
        """SGLang calls it on every rank once any has failed, and then frees the pages."""
        for transfer in self._transfers:
            self._has_succeeded(transfer)
        self.clear()
        problem = self._problem or "another rank has failed"
        raise KVTransferError(self.bootstrap_room, problem, self._problem is None)

    def _has_succeeded(self, transfer: kvxferd.Transfer) -> bool:
        if self._problem is None and transfer.done():
            try:
                transfer.result(0)
                return True
            except kvxferd.TransferError as error:
                self.fail(self._described(error))
        return False

    def _described(self, error: kvxferd.TransferError) -> str:
        return f"kvxferd: {error}"


class Sender(_Side, BaseKVSender):
    # We take the pages from each batch, so SGLang need not wait for them to reach the host.
    supports_host_tensor_indices = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tokens, self.slot = self._request.tokens, self.kv_mgr.new_slot()
        self.reached = 0  # the tokens that the steps so far compute
        self._weights = b""  # the version that they compute with
        self.held_frees: list[Any] = []  # of pages that the radix cache had twice
        self._window_pages = 0  # that the send has
        self._row, self._handed_over = -1, 0
        try:
            call = {"blocks": self._no_blocks, "tokens": self.tokens, **self._names}
            with self._engine.batch():
                self._send = self._engine.send(self._id, slot=self.slot, **call)
                self._transfers.append(self._send)
                self._ready = self._engine.send(self._ready_id, blocks=self._no_blocks, tokens=0)
                self._transfers.append(self._ready)
        except ValueError as error:  # such as a room that another open request has
            self.fail(f"kvxferd: {error}")

    @property
    def is_open(self) -> bool:
        return self._problem is None

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._row, self._handed_over = aux_index, 0

    def reach(self, tokens: int) -> None:
        """Call it before a step. The weights may have been updated since the request came."""
        updates = self.kv_mgr.worker.updates
        if updates.has_failed or (self.reached and self._weights != updates.digest):
            self.fail("kvxferd: the version of the weights has changed during this prefill")
        self.reached, self._weights = tokens, updates.digest

    def extend_window(self, req: Any) -> None:
        """Call it after `reach`."""
        pages = self.kv_mgr.window_pages(req, self._window_pages, self.reached, self.tokens)
        self._send.extend({"window": pages})
        self._window_pages += len(pages)

    def restart(self) -> None:
        """Call it before SGLang frees pages that the send has. Later steps send everything."""
        if self.is_open:
            self._send.restart()
        self.reached = self._window_pages = 0
        self.kv_mgr.free(self.held_frees)

    def send(self, _: object, __: object, num_kv_tokens: int, **___: object) -> None:
        """The KV has gone with the steps. Before the last call, SGLang has filled the row."""
        self._handed_over += num_kv_tokens
        if self._handed_over < self.tokens or not self.is_open:
            return
        if self.reached < self.tokens:
            self.fail("kvxferd: SGLang has computed this prompt without a step")
        elif self.kv_mgr.sends_rows:
            self._send.set_payload(self.kv_mgr.rows.read(self._row, self._weights))

    def poll(self) -> int:
        if self.is_open and self._has_succeeded(self._send):
            # A later pipeline stage's payload may end it before this one has its result.
            done = self._handed_over == self.tokens
            return int(KVPoll.Success if done else KVPoll.WaitingForInput)
        if self.is_open and self._has_succeeded(self._ready):
            return int(KVPoll.WaitingForInput)
        return int(KVPoll.Bootstrapping if self.is_open else KVPoll.Failed)

    # A send succeeds only once decode has every stage's KV, and fails with any stage.
    poll_pp_consensus = poll_pp_release = poll

    def clear(self) -> None:
        super().clear()
        self.kv_mgr.free(self.held_frees)

    def failed_by_requested_abort(self) -> bool:
        return self._problem in (ABORT_REASON_REQUEST, ABORT_REASON_DECODE)

    def get_transfer_metric(self) -> KVTransferMetric:
        return KVTransferMetric()

    def _described(self, error: kvxferd.TransferError) -> str:
        by_decode = error.reason == "cancelled" and "receiver" in error.detail
        return ABORT_REASON_DECODE if by_decode else super()._described(error)


def sender_of(req: Any) -> Sender | None:
    """A health check has SGLang's fake one."""
    sender = req.disagg_kv_sender
    return sender if isinstance(sender, Sender) else None


class Receiver(_Side, BaseKVReceiver):
    require_staging = abort_notified = False
    conclude_state = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._row: int | None = None  # from `send_metadata` until it is written
        self._has_called = False

    def init(self, prefill_dp_rank: int) -> None:
        """A daemon finds the request on whichever DP rank has it."""

    def send_metadata(
        self, kv_indices: Any, aux_index: int, state_indices: Any, decode_prefix_len: int
    ) -> None:
        if self._problem is not None:
            return
        self._row, tokens = aux_index, self._request.tokens
        blocks, have = self.kv_mgr.tables(kv_indices, state_indices, tokens, decode_prefix_len)
        nothing: dict[str, Any] = {"blocks": self._no_blocks, "tokens": 0}
        try:
            with self._engine.batch():
                self._receive(blocks, tokens, have)
                self._engine.receive(self._ready_id, source=self._request.sources, **nothing)
        except ValueError as error:  # such as a room that another open request has
            self.fail(f"kvxferd: {error}")

    def poll(self) -> int:
        if self._transfers and self._has_succeeded(receive := self._transfers[0]):
            try:
                if self._row is not None:
                    weights = self.kv_mgr.worker.updates.digest
                    self.kv_mgr.rows.write(self._row, receive.payload, weights)
                self._row = None
                return int(KVPoll.Success)
            except ValueError as error:
                self.fail(f"kvxferd: {error}")
        if self._problem is not None:
            return int(KVPoll.Failed)
        return int(KVPoll.Transferring if self._transfers else KVPoll.WaitingForInput)

    def clear(self) -> None:
        if not self._has_called:  # so prefill waits, and hears of the end only by a call
            with contextlib.suppress(ValueError):
                self._receive(self._no_blocks, 0, 0)
        super().clear()

    def _receive(self, blocks: Any, tokens: int, have: int) -> None:
        self._has_called = True
        call = {"blocks": blocks, "tokens": tokens, "have": have, **self._names}
        sources = self._request.sources
        self._transfers = [
            self._engine.receive(self._id, source=sources, wants_payload=True, **call)
        ]
