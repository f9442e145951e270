"""Chooses the sends that give up their blocks, since their decode side may never come.

Decode asks for KV only once it has blocks for it. A request that has to queue there says so with a
claim: a receive of no tokens under a second id. When it matters, prefill opens a send of no tokens
under that id, which succeeds if there is a claim. So a busy decode still holds prefill back.

Decode gets all prompts of a list together. So once one has been asked for, the later ones need a
claim even if there is room: decode may have rejected the list, or be too old to fetch them.
"""

import math
import time
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm.v1.request import Request

from kvxferd.engines._vllm import internals, metadata
from kvxferd.engines._vllm.handoffs import SendingRequest
from kvxferd.engines._vllm.open_transfers import OpenTransfers
from kvxferd.engines._vllm.params import claim_id

CLAIM_AFTER_SECONDS = 0.25  # in decode's queue

_REVIEW_SECONDS = 0.05
_GRACE_SECONDS = 1  # before it looks for a claim, and again for the claim to come
_ANSWER_REVIEWS = 3  # however long steps take, the workers have answered a call by then
_CLAIM_SECONDS = 10  # claims count for nothing once no send has succeeded for this long
_LISTS_MAX = 4096


@dataclass
class _Held:
    since: float
    probe: int | None = None  # the send that looks for its claim
    probed_at: float = 0.0
    probed_in: int = 0  # a review's number
    withdrawn_in: int | None = None
    claimed: bool = False


class Unclaimed:
    def __init__(
        self, transfers: OpenTransfers, timeout: float | None, cache_manager: Any, block_size: int
    ) -> None:
        self._transfers, self._timeout = transfers, timeout
        self._block_pool, self._block_size = cache_manager.block_pool, block_size
        self._blocks_short = 0  # about how many this step lacked
        internals.on_shortage(cache_manager, self._lacks_blocks)
        self._held: dict[SendingRequest, _Held] = {}  # oldest first
        self._lists: dict[SendingRequest, str] = {}  # of open sends
        self._later: set[SendingRequest] = set()  # those that are not their list's first
        self._asked_at: OrderedDict[str, float] = OrderedDict()  # by list
        self._reviews = 0
        self._reviewed_at = self._sent_at = 0.0

    def opened(self, send: SendingRequest, list_id: str, later: bool) -> None:
        self._lists[send] = list_id
        if later:
            self._later.add(send)
        else:
            self._asked_at.pop(list_id, None)  # that was an earlier try

    def add(self, send: SendingRequest) -> None:
        """When its KV is computed, and again when its reply leaves, which starts its time anew."""
        if send.is_open:
            held = self._held.pop(send, None) or _Held(0)
            held.since = time.monotonic()
            self._held[send] = held

    def ended(self, send: SendingRequest, succeeded: bool) -> None:
        if (held := self._held.pop(send, None)) and held.probe is not None:
            self._transfers.call(metadata.Cancel(held.probe))
        self._later.discard(send)
        list_id = self._lists.pop(send, None)
        if succeeded:
            self._sent_at = time.monotonic()
        if succeeded and list_id is not None:
            self._asked_at.setdefault(list_id, self._sent_at)
            if len(self._asked_at) > _LISTS_MAX:
                self._asked_at.popitem(last=False)

    def review(self, receiving: bool, pausing: bool) -> None:
        """Once a step. If the engine is `receiving` too, the engine that has claimed its sends may
        be waiting for it in turn, so claims count only briefly. If it is `pausing`, as for sleep,
        it waits for every send to end."""
        short, self._blocks_short = self._blocks_short, 0
        if not self._held or not (short or pausing or self._timeout or self._later):
            return
        if (now := time.monotonic()) < self._reviewed_at + _REVIEW_SECONDS:
            return
        self._reviews, self._reviewed_at = self._reviews + 1, now
        claim_seconds = 2 * _GRACE_SECONDS if receiving else _CLAIM_SECONDS
        pressed = bool(short or pausing)
        for send, held in self._held.items():
            age = now - held.since
            if age < _GRACE_SECONDS:
                break
            deadline = self._deadline(send, held)
            if not pressed and now < deadline - _GRACE_SECONDS:
                continue
            if held.withdrawn_in is not None:  # if it stays open, its receiver is reading it
                short -= send.held * (self._reviews < held.withdrawn_in + _ANSWER_REVIEWS)
                continue
            needed = pausing or (short > 0 and send.held > 0)
            if held.claimed:
                due = needed and min(age, now - self._sent_at) >= claim_seconds
            else:
                due = self._has_no_claim(send, held, now) and (needed or now >= deadline)
            if due:
                send.withdraw()
                held.withdrawn_in = self._reviews
                short -= send.held

    def _deadline(self, send: SendingRequest, held: _Held) -> float:
        """For a claim, while the engine has room."""
        deadline = held.since + (self._timeout or math.inf)
        if send not in self._later:
            return deadline
        asked_at = self._asked_at.get(self._lists[send], math.inf)
        return min(deadline, max(held.since, asked_at) + 2 * _GRACE_SECONDS)

    def _lacks_blocks(self, request: Request, have: int) -> None:
        needed = -(-(request.num_tokens - have) // self._block_size)
        short = needed - self._block_pool.get_num_free_blocks()
        self._blocks_short = max(self._blocks_short, 1, short)

    def _has_no_claim(self, send: SendingRequest, held: _Held, now: float) -> bool:
        if held.probe is None:
            held.probe = self._transfers.open(partial(_answered, held))
            held.probed_at, held.probed_in = now, self._reviews
            self._transfers.call(metadata.Probe(held.probe, claim_id(send.handoff.id)))
        answered = self._reviews >= held.probed_in + _ANSWER_REVIEWS
        return answered and now >= held.probed_at + _GRACE_SECONDS


def _answered(held: _Held, succeeded: bool) -> None:
    held.claimed = succeeded
