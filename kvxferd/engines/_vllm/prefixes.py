"""The scheduler's use of the daemon's prefix pool."""

from dataclasses import dataclass
from typing import Any

from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

import kvxferd
from kvxferd.engines._vllm import metadata
from kvxferd.engines._vllm.answers import Answers
from kvxferd.engines._vllm.handoffs import BlockIds
from kvxferd.engines._vllm.open_transfers import OpenTransfers
from kvxferd.engines._vllm.pool_events import PoolEvents
from kvxferd.engines._vllm.pool_saves import PoolSaves, paged_tables
from kvxferd.engines._vllm.prompts import pool_keys
from kvxferd.engines._vllm.settings import Settings

_SOURCES = {
    "host": CacheHitSource.HOST,
    "disk": CacheHitSource.DISK,
    "store": CacheHitSource.EXTERNAL_UNSPECIFIED,
}


@dataclass
class _Prompt:
    request: Request
    keys: list[bytes]
    tiers: dict[str, int]  # how many keys each adds to its hit
    slot: int
    pooled: int  # leading keys that the pool holds, or is being given
    have: int = 0

    @property
    def hit(self) -> int:
        return sum(self.tiers.values())


class Prefixes:
    def __init__(self, settings: Settings, transfers: OpenTransfers, cache_manager: Any) -> None:
        self._transfers = transfers
        self._cache_manager = cache_manager
        self._settings, self._size = settings, settings.key_tokens
        # Any prefix of a hit is a hit too.
        self._divisible = not any(group.window or group.state for group in settings.groups)
        self._engine: kvxferd.Engine | None = None
        self._events: PoolEvents | None = None
        self._saves = PoolSaves(settings, transfers)
        self._answers = Answers(settings, self._saves, cache_manager, self._name)
        self.prompts: dict[str, _Prompt] = {}  # of the requests that may still load or save
        self._loads: dict[int, _Prompt] = {}
        self._updates = 0  # of the weights or an adapter
        self._admitted_at: dict[str, int] = {}  # by request, the updates before it
        settings.updates.on_change = self._stop_all

    def connect(self, scheduler: Any) -> None:
        if self._engine is None and self._settings.uses_pool:
            self._engine = self._settings.connect(None)
            events = self._settings.config.kv_events_config
            if events is not None and events.enable_kv_cache_events:
                self._events = PoolEvents(self._settings, self._engine, scheduler)

    def missing(self, request: Request, have: int) -> int:
        """How many tokens beyond `have` the pool holds."""
        if self._engine is None or not self._engine.has_prefix_pool:
            return 0
        most: int = (request.num_tokens - 1) // self._size  # vLLM computes the last token
        prompt = self.prompts.get(request.request_id)
        if prompt is None:
            keys = pool_keys(request, self._settings, local_hit=have > 0)
            tiers = self._engine.lookup_tiers(keys)
            if (pooled := sum(tiers.values())) > most and not self._divisible:
                tiers = self._engine.lookup_tiers(keys[:most])
                pooled = sum(tiers.values())
            prompt = _Prompt(request, keys, tiers, self._transfers.new_slot(), pooled)
            self.prompts[request.request_id] = prompt
            self._name(request, keys, 0)
        prompt.have = have
        return max(0, min(prompt.hit, most) * self._size - have)

    def sources(self, request: Request, missing: int) -> dict[CacheHitSource, int]:
        """Of the tokens that it loads."""
        if (prompt := self.prompts.get(request.request_id)) is None:
            return {CacheHitSource.HOST: missing}
        found, start = {}, 0
        for tier, keys in prompt.tiers.items():
            end = start + keys * self._size
            if tokens := len(range(max(start, prompt.have), min(end, prompt.have + missing))):
                found[_SOURCES[tier]] = tokens
            start = end
        return found

    def admit(self, request: Request, received: int | None) -> None:
        """vLLM admits a request again after its KV has come, which an update may have outdated."""
        current = self._admitted_at.setdefault(request.request_id, self._updates) == self._updates
        has_pool = self._engine and self._engine.has_prefix_pool
        if current and has_pool and self._settings.saves_answers:
            self._answers.admit(request, received)

    def load(self, request: Request, block_ids: BlockIds, missing: int) -> None:
        prompt = self.prompts[request.request_id]
        tokens = prompt.have + missing
        part = range(prompt.have // self._size, -(-tokens // self._size))
        tables = paged_tables(self._settings, block_ids, part)
        for group in self._settings.groups:
            if group.state:
                tables[group.name] = [block_ids[group.number][(tokens - 1) // group.block_size]]
        if tokens % self._size and not self._divisible:
            tables = {}  # vLLM has cut the hit to where nothing can resume. So the load is refused
        self._loads[number := self._transfers.open()] = prompt
        arguments = prompt.keys[part.start : part.stop], tables, part.start
        self._transfers.call(metadata.Load(number, request.request_id, *arguments))

    def ended(self, number: int, succeeded: bool) -> None:
        """A failed load is only a miss, whatever `kv_load_failure_policy` says. So the workers
        report it as received, and its request starts over from here."""
        prompt = self._loads.pop(number, None)
        if prompt is not None and not succeeded and not prompt.request.is_finished():
            self._cache_manager.free(prompt.request)
            prompt.request.num_computed_tokens = prompt.pooled = 0
            prompt.tiers = {}

    def step(self, output: Any) -> list[tuple[int, int, int]]:
        """Saves what this step completes. Returns the chunks that those saves follow."""
        self._saves.begin_step()
        chunks, tables, answers = [], output.kv_connector_block_state, self._answers.open
        for id, new in output.num_scheduled_tokens.items() if self.prompts or answers else ():
            states = tables.boundary_state_offloads.get(id, ())
            if prompt := self.prompts.get(id):
                self._saves.save_states(prompt.keys, prompt.hit, states)
                if chunk := self._save_prompt(prompt, tables.get_block_ids(id), new):
                    chunks.append(chunk)
            elif id in answers:
                self._answers.step(id, states)
        return chunks

    def _save_prompt(
        self, prompt: _Prompt, block_ids: BlockIds, new: int
    ) -> tuple[int, int, int] | None:
        cached = prompt.request.num_computed_tokens
        end = min((cached + new) // self._size, len(prompt.keys))
        if end == len(prompt.keys):
            del self.prompts[prompt.request.request_id]
        if end <= prompt.pooled:
            return None
        part, prompt.pooled = range(prompt.pooled, end), end
        tables = paged_tables(self._settings, block_ids, part)
        self._saves.save(prompt.keys, part, tables, prompt.slot)
        return prompt.slot, cached, new

    def stop(self, request_id: str) -> None:
        """Nothing more of the request is saved."""
        self.prompts.pop(request_id, None)
        self._answers.open.pop(request_id, None)

    def finish(self, request_id: str, normal: bool) -> None:
        self.prompts.pop(request_id, None)
        self._admitted_at.pop(request_id, None)
        self._answers.finish(request_id, normal)
        for number, prompt in self._loads.items():
            if prompt.request.request_id == request_id:
                self._transfers.call(metadata.Cancel(number))

    def reset(self) -> None:
        """After a weight update, nothing that was saved so far may be a hit."""
        self._settings.updates.hide_pool()

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
        if self._engine is not None:
            self._engine.close()

    def _stop_all(self) -> None:
        self._updates += 1
        self.prompts.clear()
        self._answers.open.clear()

    def _name(self, request: Request, keys: list[bytes], first: int) -> None:
        if self._events is not None and keys:
            self._events.name(request, keys, first)
