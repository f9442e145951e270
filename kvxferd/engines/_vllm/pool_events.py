"""Publishes vLLM's KV events for the blocks that the node's prefix pool gains and loses.

vLLM asks a connector for events only after a step, and the pool also changes while the engine is
idle. So a thread hands them to vLLM's publisher.
"""

import array
import contextlib
import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm.distributed import kv_events
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, to_event_extra_keys
from vllm.v1.request import Request

import kvxferd
from kvxferd.engines._vllm.settings import Settings

_MEDIA = {"host": kv_events.MEDIUM_CPU, "disk": kv_events.MEDIUM_STORAGE}
_RECENT_KEYS_MAX = 1 << 17
_WAIT_SECONDS = 0.25


@dataclass(eq=False)
class _Stretch:
    """What an event has to say of some blocks that follow one another in a request."""

    salt: bytes
    hashes: list[Any]  # of the block before, and then of each
    tokens: "array.array[int]"
    extra_keys: list[Any] | None
    lora: Any


class PoolEvents:
    def __init__(self, settings: Settings, engine: kvxferd.Engine, scheduler: Any) -> None:
        self._settings, self._engine = settings, engine
        self._publisher, self._manager = scheduler.kv_event_publisher, scheduler.kv_cache_manager
        self._groups = {group.name: group.number for group in settings.groups}
        self._recent: OrderedDict[bytes, tuple[_Stretch, int]] = OrderedDict()  # by key
        self._stored: dict[tuple[str, str], dict[bytes, Any]] = {}  # hashes, by group, tier and key
        self._salt = settings.updates.pool_salt
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="kvxferd-events", daemon=True)
        self._thread.start()

    def name(self, request: Request, keys: list[bytes], first: int = 0) -> None:
        """From now on it tells of these blocks, also if the pool has them already."""
        size, end = self._settings.key_tokens, first + len(keys)
        every = size // self._settings.caches.hash_block_size
        hashes = [
            maybe_convert_block_hash(request.block_hashes[n * every - 1]) if n else None
            for n in range(first, end + 1)
        ]
        reach = end * size + self._settings.config.num_hash_lookahead_tokens
        tokens = array.array("i", request.all_token_ids[first * size : reach])
        extra = self._extra_keys(request, range(first * size, end * size, size))
        stretch = _Stretch(
            self._settings.updates.pool_salt, hashes, tokens, extra, request.lora_request
        )
        for index, key in enumerate(keys):
            self._recent[key] = stretch, index
            self._recent.move_to_end(key)
        while len(self._recent) > _RECENT_KEYS_MAX:
            self._recent.popitem(last=False)
        self._engine.watch(keys)

    def close(self) -> None:
        self._closing = True
        self._thread.join()

    def _extra_keys(self, request: Request, starts: range) -> list[Any] | None:
        has_embeds = request.prompt_embeds is not None
        if not (request.lora_request or request.mm_features or request.cache_salt or has_embeds):
            return None
        found, item = [], 0
        for start in starts:
            keys, item = self._manager.block_pool.generate_event_extra_keys(
                request, start, start + starts.step, item
            )
            found.append(keys)
        return found

    def _run(self) -> None:
        while not self._closing:
            changes, events = self._engine.pool_changes(_WAIT_SECONDS), list[Any]()
            if self._salt != (salt := self._settings.updates.pool_salt):  # the weights are new
                self._salt = salt
                for where, stored in self._stored.items():
                    events += self._removed(kvxferd.PoolChange(list(stored), *where, False))
            for change in changes:
                events += self._added(change) if change.held else self._removed(change)
            if events:
                with contextlib.suppress(RuntimeError):  # vLLM closes its publisher first
                    self._publisher.publish(kv_events.KVEventBatch(ts=time.time(), events=events))

    def _added(self, change: kvxferd.PoolChange) -> Iterator[Any]:
        stored = self._stored.setdefault((change.group, change.tier), {})
        places = []
        for key in change.keys:
            if (place := self._recent.get(key)) and place[0].salt == self._salt:
                stored[key] = place[0].hashes[place[1] + 1]
                places.append(place)
        runs = itertools.groupby(enumerate(places), lambda p: (p[1][0], p[1][1] - p[0]))
        for (stretch, _), run in runs:
            indexes = [index for _, (_, index) in run]
            yield self._event(change, stretch, indexes[0], indexes[-1] + 1)

    def _event(self, change: kvxferd.PoolChange, stretch: _Stretch, first: int, end: int) -> Any:
        size, ahead = self._settings.key_tokens, self._settings.config.num_hash_lookahead_tokens
        group, lora, tokens = self._groups[change.group], stretch.lora, stretch.tokens
        kind, window = self._manager.kv_cache_event_metadata[group]
        ends = range((first + 1) * size, end * size + 1, size)
        return kv_events.BlockStored(
            block_hashes=stretch.hashes[first + 1 : end + 1],
            parent_block_hash=stretch.hashes[first],
            token_ids=tokens[first * size : end * size].tolist(),
            block_size=size,
            lora_id=lora and lora.adapter_id,
            medium=_MEDIA[change.tier],
            lora_name=lora and lora.name,
            extra_keys=stretch.extra_keys and to_event_extra_keys(stretch.extra_keys[first:end]),
            group_idx=group,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            locality="LOCAL",
            lookahead_token_ids=[tokens[at : at + ahead].tolist() for at in ends]
            if ahead
            else None,
        )

    def _removed(self, change: kvxferd.PoolChange) -> Iterator[Any]:
        stored = self._stored.get((change.group, change.tier), {})
        if hashes := [stored.pop(key) for key in change.keys if key in stored]:
            group = self._groups[change.group]
            yield kv_events.BlockRemoved(hashes, _MEDIA[change.tier], group, locality="LOCAL")
