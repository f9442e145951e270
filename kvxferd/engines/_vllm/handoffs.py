"""The scheduler's side of one request's way from prefill to decode."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from vllm.v1.request import Request

from kvxferd.engines._vllm import internals, metadata
from kvxferd.engines._vllm.open_transfers import OpenTransfers
from kvxferd.engines._vllm.params import Handoff, claim_id
from kvxferd.engines._vllm.settings import Group, Settings

BlockIds = Sequence[list[int]]  # for each of vLLM's groups; 0 is its null block
Name = tuple[bytes | None, dict[str, bytes]]  # a prompt's tag and inputs


class _Side:
    def __init__(
        self,
        request: Request,
        handoff: Handoff,
        name: Name,
        settings: Settings,
        transfers: OpenTransfers,
    ) -> None:
        self.request, self.handoff = request, handoff
        self._name, self._settings, self._groups, self._transfers = (
            name,
            settings,
            settings.groups,
            transfers,
        )
        self.tokens: int = max(0, request.num_prompt_tokens - settings.tokens_left_to_decode)
        if request.skip_reading_external_kv:  # as for the prompt's logprobs: decode computes it all
            self.tokens = 0
        if settings.has_state and self.tokens == 1:  # see _shorten
            self.tokens = 0


class SendingRequest(_Side):
    """Opens its send before the request is scheduled, so that decode knows that it is here."""

    computed = False  # every token that it sends is in a step by now
    held = 0  # blocks
    held_back = False  # its chunks are left out of the steps; see siblings.py
    _reached = 0  # tokens, in those chunks
    _cancelled = False

    def start(self, ended: Callable[["SendingRequest", bool], None]) -> None:
        if self._settings.stops_short and self.tokens:
            _shorten(self.request, self.tokens, self._settings)
        self._slot = self._transfers.new_slot()
        self._given: list[list[int | None]] = [[] for _ in self._groups]  # of each table
        self._number = self._transfers.open(partial(ended, self), early=True)
        arguments = self.handoff.id, self.tokens, self._slot, *self._name
        self._transfers.call(metadata.Send(self._number, *arguments))

    @property
    def is_open(self) -> bool:
        return self._number in self._transfers

    @property
    def serves(self) -> bool:
        """Whether its id is taken, so that the workers refuse a router's retry under it."""
        return self.is_open and not self._cancelled

    def step(self, block_ids: BlockIds, new: int) -> tuple[int, int, int] | None:
        """Returns its chunk. A local prefix hit is not declared as written: its blocks may be those
        of a request that this very step computes."""
        number, cached = self._number, self.request.num_computed_tokens
        self.computed = cached + new >= self.tokens
        added: metadata.Tables = {}
        groups = self._groups if self.tokens else []
        for index, group in enumerate(groups):
            if self.computed or not group.state:
                table = _table(group, block_ids, self.tokens)
                added[group.name], self._given[index] = table[len(self._given[index]) :], table
        if any(added.values()):
            self._transfers.call(metadata.Extend(number, added))
        if self.computed:
            # Until now the send could not succeed, whatever it read, so it needed no hold.
            tables = (_table(group, block_ids, self.tokens) for group in groups)
            blocks = [block for table in tables for block in table if block]
            self._transfers.hold(number, blocks)
            self.held = len(blocks)
        if self.held_back:
            self._reached = min(cached + new, self.tokens)
            return None
        return self._slot, cached, new

    def catch_up(self) -> None:
        reached, self._reached, self.held_back = self._reached, 0, False
        if reached:
            self._transfers.call(metadata.Written(self._number, self._slot, reached))

    def first_token_in(self, block_ids: set[int]) -> int | None:
        tokens = (
            index * group.block_size
            for group, table in zip(self._groups, self._given, strict=True)
            for index, block in enumerate(table)
            if block in block_ids
        )
        return min(tokens, default=None)

    def preempted(self) -> None:
        if any(self._given) and not self.computed:
            self._transfers.call(metadata.Restart(self._number))
            self._given, self._reached = [[] for _ in self._groups], 0

    def start_over(self) -> None:
        """While it is held back, so that no worker has read its blocks."""
        self._transfers.release(self._number)
        self.computed, self.held = False, 0
        self.preempted()

    def cancel(self, outcome: str | None = None) -> None:
        self._cancelled = True
        self._transfers.call(metadata.Cancel(self._number, outcome))

    def withdraw(self) -> None:
        self._transfers.call(metadata.Withdraw(self._number))


class ReceivingRequest(_Side):
    _have = 0
    _number: int | None = None  # of the receive that the request waits for
    asked = False  # it asks once. After a failure or a preemption, the request is computed here

    def start(self, ended: Callable[["ReceivingRequest", bool], None]) -> None:
        self._ended, self.arrived_at = partial(ended, self), time.monotonic()

    def missing(self, have: int) -> int:
        """0 if a window reaches into a hit that has no KV for it. vLLM then computes that KV."""
        self._have = have
        for group in self._groups:
            if group.window and not group.prefix_cached and have > group.first_token(self.tokens):
                return 0
        return max(0, self.tokens - have)

    def claim(self) -> None:
        """Tells prefill that the request waits for its turn here; see unclaimed.py."""
        number, id = self._transfers.open(), claim_id(self.handoff.id)
        self._transfers.call(metadata.Release(number, id, self.handoff.sources, None))

    def fetch(self, block_ids: BlockIds, missing: int) -> None:
        if not missing:
            self.release("ok")
            return
        tokens = self._have + missing
        tables = {group.name: _table(group, block_ids, tokens) for group in self._groups}
        self.asked, self._number = True, self._transfers.open(self._ended)
        arguments = self.request.request_id, *self.handoff, tables, self._have, tokens, *self._name
        self._transfers.call(metadata.Receive(self._number, *arguments))

    def leading_blocks_not_whole(self, missing: int) -> Iterator[tuple[int, int]]:
        """By group. Tokens before a window do not come, though a block may have room for them. A
        prefix hit that ends before this request's last token could read those."""
        for group in self._groups:
            if (first := group.first_token(self._have + missing)) > self._have:
                yield group.number, -(-first // group.block_size)

    def release(self, outcome: str) -> None:
        """Takes nothing, so that prefill lets go."""
        self.asked = True
        self._transfers.call(metadata.Release(self._transfers.open(), *self.handoff, outcome))

    def cancel(self, outcome: str | None = None) -> None:
        if not self.asked:
            self.release(outcome or "cancelled")
        elif self._number is not None:
            self._transfers.call(metadata.Cancel(self._number, outcome))


def _table(group: Group, block_ids: BlockIds, tokens: int) -> list[int | None]:
    """As far as vLLM has allocated it, for a transfer of that many tokens."""
    ids, end = block_ids[group.number], -(-tokens // group.block_size)
    if group.state:
        return [ids[0 if group.circular else end - 1]]
    first = group.first_token(tokens) // group.block_size
    return [*[None] * min(first, len(ids)), *ids[first:end]]


def _shorten(request: Request, tokens: int, settings: Settings) -> None:
    size = settings.caches.hash_block_size
    internals.shorten(request, tokens, size, settings.config.num_hash_lookahead_tokens)
    # With a drafter, vLLM pads a new request that has one token left, and a state would pass it.
    if settings.has_state and (tokens - 1) % size == 0:
        request.prefix_cache_hit_limit = tokens - 2
