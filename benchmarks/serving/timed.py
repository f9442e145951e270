"""The connector with a clock around each method that vLLM calls.

Each step adds a line to the file that KVXFERD_BENCH_STEPS names. The scheduler and the worker share
a process, so a line counts both.
"""

import functools
import inspect
import json
import os
from collections import Counter
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from kvxferd.engines.vllm import KvxferdConnector

_spent: Counter[str] = Counter()
_inside = False


def _timed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        global _inside
        if _inside:
            return method(*arguments, **options)
        _inside = perf_counter_ns() > 0  # so that the clock itself is in the cache
        began = perf_counter_ns()
        try:
            return method(*arguments, **options)
        finally:
            took = perf_counter_ns() - began
            _inside = False
            _spent[name] += took

    return call


class Timed(KvxferdConnector):
    def clear_connector_metadata(self) -> None:
        chunks = self._connector_metadata.chunks
        super().clear_connector_metadata()
        kind = "prefill" if chunks else "no model" if chunks is None else "idle"
        with open(os.environ["KVXFERD_BENCH_STEPS"], "a") as steps:
            print(json.dumps([kind, _spent]), file=steps)
        _spent.clear()


for _name, _method in vars(KvxferdConnector).items():
    if inspect.isfunction(_method) and not _name.startswith("_"):
        setattr(Timed, _name, _timed(_name, _method))
