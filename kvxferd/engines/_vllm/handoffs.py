"""The scheduler's side of one request's way from prefill to decode."""

import array
import hashlib
from collections.abc import Sequence

import msgspec
import torch
from vllm.v1.request import Request

from kvxferd.engines._vllm import orders
from kvxferd.engines._vllm.book import Book
from kvxferd.engines._vllm.params import Handoff
from kvxferd.engines._vllm.settings import Group, Settings

BlockIds = Sequence[list[int]]  # for each of vLLM's groups; 0 is its null block


class _Side:
    def __init__(self, request: Request, handoff: Handoff, settings: Settings, book: Book) -> None:
        self.request, self.handoff = request, handoff
        self._groups, self._book = settings.groups, book
        self._number: int | None = None
        self._tokens: int = max(0, request.num_prompt_tokens - settings.tokens_left_to_decode)
        if request.skip_reading_external_kv:  # as for the prompt's logprobs: decode computes it all
            self._tokens = 0
        if settings.has_state and self._tokens == 1:  # see _shorten
            self._tokens = 0
        self._tag = _tag(request)


class Outgoing(_Side):
    def __init__(self, request: Request, handoff: Handoff, settings: Settings, book: Book) -> None:
        super().__init__(request, handoff, settings, book)
        self._slot = book.new_slot()
        self._given = [0] * len(self._groups)  # entries of each table
        self.computed = False  # every token that it sends is in a step by now
        if settings.stops_short and self._tokens:
            _shorten(request, self._tokens, settings)

    def step(self, block_ids: BlockIds, new: int) -> tuple[int, int, int]:
        """Returns its chunk. A local prefix hit is not declared as written: its blocks may be those
        of a request that this very step computes."""
        number, cached = self._open(), self.request.num_computed_tokens
        self.computed = cached + new >= self._tokens
        added: orders.Tables = {}
        for index, group in enumerate(self._groups if self._tokens else ()):
            if self.computed or not group.state:
                table = _table(group, block_ids, self._tokens)
                added[group.name], self._given[index] = table[self._given[index] :], len(table)
        if any(added.values()):
            self._book.order(orders.Extend(number, added))
        if self.computed and self._tokens:
            # Until now the send could not succeed, whatever it read, so it needed no hold.
            tables = (_table(group, block_ids, self._tokens) for group in self._groups)
            self._book.hold(number, (block for table in tables for block in table if block))
        return self._slot, cached, new

    def preempted(self) -> None:
        if self._number is not None and not self.computed:
            self._book.order(orders.Restart(self._number))
            self._given = [0] * len(self._groups)

    def abort(self) -> None:
        """Also before its first step, since decode may be waiting."""
        self._book.order(orders.Cancel(self._open()))

    def _open(self) -> int:
        if self._number is None:
            self._number = self._book.open()
            call = self.handoff.id, self._tokens, self._slot, self._tag
            self._book.order(orders.Send(self._number, *call))
        return self._number


class Incoming(_Side):
    _have = 0

    @property
    def asked(self) -> bool:
        """It asks once. After a failure or a preemption, the request is computed here."""
        return self._number is not None

    def missing(self, have: int) -> int:
        self._have = have
        return max(0, self._tokens - have)

    def fetch(self, block_ids: BlockIds, missing: int) -> None:
        if not missing:
            self._release()
            return
        tokens = self._have + missing
        tables = {group.name: _table(group, block_ids, tokens) for group in self._groups}
        self._receive(self.request.request_id, tables, self._have, tokens, self._tag)

    def finished(self) -> None:
        if self._number is None:
            self._release()
        elif self._awaited:
            self._book.order(orders.Cancel(self._number))

    def _release(self) -> None:
        """Without a tag: for a request that it has rejected, vLLM makes up a prompt."""
        self._receive(None, {group.name: [] for group in self._groups}, 0, 0, None)

    def _receive(
        self, waiter: str | None, tables: orders.Tables, have: int, tokens: int, tag: bytes | None
    ) -> None:
        self._number, self._awaited = self._book.open(), waiter is not None
        self._book.order(
            orders.Receive(self._number, waiter, *self.handoff, tables, have, tokens, tag)
        )


def _tag(request: Request) -> bytes:
    lora, ids = request.lora_request, array.array("i", request.prompt_token_ids or ()).tobytes()
    tag = hashlib.sha256(msgspec.msgpack.encode((ids, lora and lora.lora_name, request.cache_salt)))
    if request.prompt_embeds is not None:
        tag.update(request.prompt_embeds.contiguous().view(torch.uint8).numpy())
    return tag.digest()


def _table(group: Group, block_ids: BlockIds, tokens: int) -> list[int | None]:
    """As far as vLLM has allocated it, for a transfer of that many tokens."""
    ids, end = block_ids[group.number], -(-tokens // group.block_size)
    if group.state:
        return [ids[end - 1]]
    first = max(0, tokens - group.window) // group.block_size if group.window else 0
    return [*[None] * min(first, len(ids)), *ids[first:end]]


def _shorten(request: Request, tokens: int, settings: Settings) -> None:
    """Makes prefill stop after exactly that many tokens of the prompt."""
    if request.prompt_token_ids is not None:
        del request.prompt_token_ids[tokens:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:tokens]
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    # With a drafter, vLLM pads a new request that has one token left, and a state would pass it.
    if settings.has_state and (tokens - 1) % settings.caches.hash_block_size == 0:
        request.prefix_cache_hit_limit = tokens - 2
    lookahead = settings.config.num_hash_lookahead_tokens
    request.truncate_block_hashes(settings.caches.hash_block_size, lookahead)
