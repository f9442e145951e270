"""Reaches the objects of vLLM that its connector interface does not pass on.

Each comes from a hook on one of vLLM's methods that run at start, never in a step.

| Object | Needed for |
|---|---|
| `VllmConfig`, once built | Refusals and the weights' digest, before anything loads; see vllm.py |
| The worker | Its loaded model, whose own code and further weights count in the model's name |
| The engine core | Its weight updates, and its scheduler's tables of failed requests |
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from vllm.v1.worker.worker_base import WorkerBase


def before(kind: type, method: str, hook: Callable[[Any], None]) -> None:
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
            before(each, method, functools.partial(seen.__setitem__, method))
    return functools.partial(seen.get, method)


# This comes in time in a worker's own process too: the config that it is started with holds a
# `Naming`, whose module imports this one.
worker = _latest(WorkerBase, "__init__")


@functools.cache
def watch_engine_core() -> Callable[[], Any]:
    """What it returns gives the engine core, from the workers' handshake on."""
    from vllm.v1.engine.core import EngineCore  # which a server's front end does without

    return _latest(EngineCore, "_set_kv_connector_handshake_metadata")
