"""The scheduler's use of the daemon's prefix pool."""

from dataclasses import dataclass
from typing import Any

from vllm.v1.request import Request

import kvxferd
from kvxferd.engines._vllm import metadata
from kvxferd.engines._vllm.handoffs import BlockIds
from kvxferd.engines._vllm.open_transfers import OpenTransfers
from kvxferd.engines._vllm.prompts import pool_keys
from kvxferd.engines._vllm.settings import Settings


@dataclass
class _Prompt:
    request: Request
    keys: list[bytes]
    pooled: int  # leading blocks that the pool holds, or is being given
    slot: int
    have: int = 0


class Prefixes:
    def __init__(self, settings: Settings, transfers: OpenTransfers, cache_manager: Any) -> None:
        self._transfers = transfers
        self._cache_manager = cache_manager
        self._group = settings.groups[0]
        self._settings = settings
        self._engine: kvxferd.Engine | None = None
        self.prompts: dict[str, _Prompt] = {}  # of the requests that may still load or save
        self._loads: dict[int, _Prompt] = {}
        settings.updates.on_change = self.prompts.clear

    def connect(self) -> None:
        if self._engine is None and self._settings.uses_pool:
            self._engine = self._settings.connect(None)

    def missing(self, request: Request, have: int) -> int:
        """How many tokens beyond `have` the pool holds."""
        if self._engine is None or not self._engine.has_prefix_pool:
            return 0
        size = self._group.block_size
        prompt = self.prompts.get(request.request_id)
        if prompt is None:
            keys = pool_keys(request, self._settings, local_hit=have > 0)
            prompt = _Prompt(request, keys, self._engine.lookup(keys), self._transfers.new_slot())
            self.prompts[request.request_id] = prompt
        prompt.have = have
        usable: int = min(prompt.pooled, (request.num_tokens - 1) // size)
        return max(0, usable * size - have)

    def load(self, request: Request, block_ids: BlockIds, missing: int) -> None:
        prompt, size = self.prompts[request.request_id], self._group.block_size
        part = slice(prompt.have // size, -(-(prompt.have + missing) // size))
        self._loads[number := self._transfers.open()] = prompt
        arguments = prompt.keys[part], block_ids[self._group.number][part], part.start
        self._transfers.call(metadata.Load(number, request.request_id, *arguments))

    def ended(self, number: int, succeeded: bool) -> None:
        """A failed load is only a miss, whatever `kv_load_failure_policy` says. So the workers
        report it as received, and its request starts over from here."""
        prompt = self._loads.pop(number, None)
        if prompt is not None and not succeeded and not prompt.request.is_finished():
            self._cache_manager.free(prompt.request)
            prompt.request.num_computed_tokens = prompt.pooled = 0

    def step(self, request_id: str, block_ids: BlockIds, new: int) -> tuple[int, int, int] | None:
        """Saves the blocks that this step completes, and returns their chunk if there are any."""
        prompt = self.prompts[request_id]
        cached = prompt.request.num_computed_tokens
        end = min((cached + new) // self._group.block_size, len(prompt.keys))
        if end == len(prompt.keys):
            del self.prompts[request_id]
        if end <= prompt.pooled:
            return None
        part, prompt.pooled = slice(prompt.pooled, end), end
        number, blocks = self._transfers.open(), block_ids[self._group.number][part]
        self._transfers.call(
            metadata.Save(number, prompt.slot, prompt.keys[part], blocks, part.start)
        )
        self._transfers.hold(number, blocks)
        return prompt.slot, cached, new

    def forget(self, request_id: str) -> None:
        self.prompts.pop(request_id, None)
        for number, prompt in self._loads.items():
            if prompt.request.request_id == request_id:
                self._transfers.call(metadata.Cancel(number))

    def reset(self) -> None:
        """After a weight update, nothing that was saved so far may be a hit."""
        self._settings.updates.hide_pool()

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
