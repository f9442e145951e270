"""Saves the blocks that a request generates, so that its conversation's next turn finds them.

A block goes once its tokens are final, which is at least a step after it was computed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import Request

from kvxferd.engines._vllm.handoffs import BlockIds
from kvxferd.engines._vllm.pool_saves import PoolSaves, State, paged_tables
from kvxferd.engines._vllm.prompts import pool_keys
from kvxferd.engines._vllm.settings import Settings

_TOKENS_PER_SAVE = 512  # each save costs every worker some time in its step


@dataclass
class _Answer:
    request: Request
    received: int  # tokens, from prefill
    first: int  # the first key that no save of its prompt has covered
    saved: int  # keys


class Answers:
    def __init__(
        self,
        settings: Settings,
        saves: PoolSaves,
        cache_manager: Any,
        name: Callable[[Request, list[bytes], int], None],
    ) -> None:
        """`name` hears of the keys that it saves, and of the first one's number."""
        self._settings, self._saves, self._cache_manager = settings, saves, cache_manager
        self._name = name
        self.open: dict[str, _Answer] = {}
        # vLLM frees a window's blocks as it moves on, so they go before that.
        tokens = min(
            [_TOKENS_PER_SAVE, *(group.window for group in settings.groups if group.window)]
        )
        self._keys_per_save = max(tokens // settings.key_tokens, 1)

    def admit(self, request: Request, received: int | None) -> None:
        """`received` is how many tokens prefill was to send, if any."""
        # The next turn's prompt would be named by what this engine never sees.
        unnamed = request.prompt_embeds is not None
        if request.sampling_params and not (unnamed or request.resumable):
            tokens = request.num_prompt_tokens if received is None else received
            first = tokens // self._settings.key_tokens
            self.open.setdefault(request.request_id, _Answer(request, received or 0, first, first))

    def step(self, request_id: str, states: Iterable[State]) -> None:
        """`states` are those that vLLM will keep of this step."""
        answer = self.open[request_id]
        if self._final_keys(answer.request) >= answer.saved + self._keys_per_save:
            self._save(answer)
        if states:
            keys = self._keys(answer.request)
            self._name(answer.request, keys[answer.saved :], answer.saved)
            self._saves.save_states(keys, answer.first, states)

    def finish(self, request_id: str, normal: bool) -> None:
        """While it still has its blocks."""
        if (answer := self.open.pop(request_id, None)) is None or not normal:
            return
        if self._final_keys(answer.request) > answer.saved:
            self._save(answer)
        if self._settings.has_state and (states := self._last_states(answer.request)):
            self._saves.save_states(self._keys(answer.request), answer.first, states)

    def _final_keys(self, request: Request) -> int:
        return min(_processed(request), int(request.num_tokens) - 1) // self._settings.key_tokens

    def _keys(self, request: Request) -> list[bytes]:
        return pool_keys(request, self._settings, local_hit=True, tokens=request.num_tokens)

    def _save(self, answer: _Answer) -> None:
        """It starts a key early where it can. That tells the pool which prefix it continues."""
        request, settings = answer.request, self._settings
        keys, new = self._keys(request), range(answer.saved, self._final_keys(request))
        answer.saved = new.stop
        if not (new := range(new.start, min(new.stop, len(keys)))):
            return
        part = range(max(new.start - 1, 0), new.stop)
        tables = paged_tables(settings, self._block_ids(request), part)
        for group in settings.groups:
            if group.window:  # of the block in which prefill's window starts, only the end came
                each = settings.key_tokens // group.block_size
                whole = max(
                    -(-group.first_token(answer.received) // group.block_size), new.start * each
                )
                skipped = tables[group.name][: whole - part.start * each]
                tables[group.name][: len(skipped)] = [None] * len(skipped)
        self._name(request, keys[new.start : new.stop], new.start)
        self._saves.save(keys, part, tables, None)

    def _last_states(self, request: Request) -> list[State]:
        """vLLM keeps the state at the last block's end that decoding has passed. After a
        preemption, that block may have another."""
        block_ids, states = self._block_ids(request), []
        for group in self._settings.groups:
            index = _processed(request) // group.block_size - 1
            generated = index >= request.num_prompt_tokens // group.block_size
            if group.state and generated and (block := block_ids[group.number][index]):
                states.append((group.number, block, (index + 1) * group.block_size))
        return [] if request.num_preemptions else states

    def _block_ids(self, request: Request) -> BlockIds:
        block_ids: BlockIds = self._cache_manager.get_block_ids(request.request_id)
        return block_ids


def _processed(request: Request) -> int:
    return max(int(request.num_computed_tokens - request.num_in_flight_tokens), 0)
