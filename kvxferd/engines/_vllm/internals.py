"""Does what vLLM's connector interface has no call for. releases.py lists the names that it uses.

Three objects come from hooks on vLLM's methods that run at start, never in a step.

| Object | Needed for |
|---|---|
| `VllmConfig`, once built | Refusals and the weights' digest, before anything loads; see vllm.py |
| The worker | Its loaded model, whose own code and further weights count in the model's name |
| The engine core | Its weight updates, and its scheduler's tables of failed requests |
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.outputs import RequestError
from vllm.v1.request import Request
from vllm.v1.worker.worker_base import WorkerBase


def _before(kind: type, method: str, hook: Callable[[Any], None]) -> None:
    """Makes that method call `hook(self)` first."""
    original = getattr(kind, method)

    @functools.wraps(original)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> Any:
        hook(self)
        return original(self, *arguments, **options)

    setattr(kind, method, wrapper)


def _latest(kind: type, method: str) -> Callable[[], Any]:
    """Returns a function that gives the last object on which the method was called, or None."""
    seen: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
    kinds = [kind]
    for each in kinds:  # the subclass that Ray makes for an actor has its own copy of each method
        kinds += each.__subclasses__()
        if method in vars(each):
            _before(each, method, functools.partial(seen.__setitem__, method))
    return functools.partial(seen.get, method)


# This comes in time in a worker's own process too: the config that it is started with holds a
# `Naming`, whose module imports this one.
worker = _latest(WorkerBase, "__init__")


@functools.cache
def watch_engine_core() -> Callable[[], Any]:
    """What it returns gives the engine core, from the workers' handshake on."""
    from vllm.v1.engine.core import EngineCore  # which a server's front end does without

    return _latest(EngineCore, "_set_kv_connector_handshake_metadata")


def on_config(hook: Callable[[VllmConfig], None]) -> None:
    """vLLM imports a connector's module while it builds an engine's config, a little before it
    calls this method."""
    _before(VllmConfig, "_post_init_kv_transfer_config", hook)


def on_shortage(cache_manager: Any, hook: Callable[[Request, int], None]) -> None:
    """Calls it with each request that gets no blocks, and the tokens that it has blocks for.
    vLLM's own hook for a shortage misses requests with a prefix hit."""
    allocate = cache_manager.allocate_slots

    def allocate_slots(request: Request, *arguments: Any, **options: Any) -> Any:
        if (blocks := allocate(request, *arguments, **options)) is None:
            hook(request, request.num_computed_tokens + options.get("num_new_computed_tokens", 0))
        return blocks

    cache_manager.allocate_slots = allocate_slots


def refuse(scheduler: Any, request: Request, cause: str) -> None:
    """The scheduler ends each request in this table after its next step, with that error."""
    error = RequestError(code="validation_error", message=cause)
    scheduler.grammar_compile_error_reqs[request.request_id] = error


def recompute(scheduler: Any, request: Request) -> None:
    """As `kv_load_failure_policy: recompute` does for a request that waits for remote KV."""
    request.num_computed_tokens = 0
    scheduler._refresh_queued_workload(request)  # noqa: SLF001
    scheduler.failed_recving_kv_req_ids.add(request.request_id)


def evict(scheduler: Any, invalid: set[int]) -> None:
    """Takes blocks whose load has failed out of the prefix cache, with those computed from them.
    vLLM 0.35 leaves them there under `kv_load_failure_policy: recompute`."""
    manager, spoiled = scheduler.kv_cache_manager, set(invalid)
    for request in scheduler.running:
        for table in manager.get_block_ids(request.request_id):
            spoiled.update(itertools.dropwhile(lambda block: block not in invalid, table))
    manager.evict_blocks(spoiled)


def keep_uncached(scheduler: Any, request: Request, group: int, blocks: int) -> None:
    """Keeps the request's first blocks in that group out of the prefix cache."""
    manager = scheduler.kv_cache_manager.coordinator.single_type_managers[group]
    cached = manager.num_cached_block
    cached[request.request_id] = max(blocks, cached.get(request.request_id, 0))


def shorten(request: Request, tokens: int, hash_block_size: int, lookahead: int) -> None:
    """Makes prefill stop after exactly that many tokens of the prompt."""
    if request.prompt_token_ids is not None:
        del request.prompt_token_ids[tokens:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:tokens]
    del request._all_token_ids[tokens:]  # noqa: SLF001
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    request.truncate_block_hashes(hash_block_size, lookahead)
