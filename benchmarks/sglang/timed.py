"""Launches SGLang with a clock that runs while prefill is inside kvxferd's adapter.

When a request ends, it adds a line to the file that KVXFERD_BENCH_STEPS names: each hook's
nanoseconds since the last, and those of one poll. SGLang's workers import this file again.
"""

import json
import os
from collections import Counter
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import sglang_serving.serve  # noqa: F401

from kvxferd.engines._sglang import requests, worker

_spent: Counter[str] = Counter()
_polls = 0


def _timed_hook(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Counts the hook's time, less that of what it wraps."""
    original, took = getattr(owner, name), 0

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        nonlocal took
        took += perf_counter_ns()
        result = original(*args, **kwargs)
        took -= perf_counter_ns()
        return result

    def hooked(*args: Any, **kwargs: Any) -> Any:
        nonlocal took
        took = -perf_counter_ns()
        result = around(wrapped, *args, **kwargs)
        took += perf_counter_ns()
        _spent[name] += took
        return result

    setattr(owner, name, hooked)


def _timed_method(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        global _polls
        began = perf_counter_ns()
        result = method(*args, **kwargs)
        took = perf_counter_ns() - began
        _spent[name] += took
        _polls += name == "poll"
        if name == "clear":
            _spent["poll"] //= _polls
            with open(os.environ["KVXFERD_BENCH_STEPS"], "a") as steps:
                print(json.dumps(_spent), file=steps)
            _spent.clear()
            _polls = 0
        return result

    return timed


worker.hook = _timed_hook
for _name in ("__init__", "init", "send", "poll", "clear"):
    setattr(requests.Sender, _name, _timed_method(_name, getattr(requests.Sender, _name)))

if __name__ == "__main__":
    from sglang.cli.main import main

    main()
