"""What a router adds to the first token of a one-token prompt."""

import contextlib
import secrets
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from serving.processes import ExampleProxy, Router, Server, connector

from benchmarks.ports import free_port
from benchmarks.serving import calls
from kvxferd._cli.bench.rig import WrongBytesError
from kvxferd._cli.launch import LocalDaemon

_REQUESTS = 100
# One small layer, so that the model's own time and its noise do not hide the router's.
_SMALL = '{"num_hidden_layers": 1, "hidden_size": 36, "intermediate_size": 64}'
_FLAGS = "--max-model-len", 256, "--load-format", "dummy", "--hf-overrides", _SMALL


def measure(folder: Path, rounds: int) -> dict[str, list[float]]:
    """Each round's median, by way."""
    with contextlib.ExitStack() as stack:

        def keep(process: Any) -> Any:
            return stack.enter_context(contextlib.closing(process))

        near, far = (stack.enter_context(LocalDaemon(folder, name)) for name in ("near", "far"))
        producer = connector("kv_producer", near, bootstrap=f"127.0.0.1:{(port := free_port())}")
        prefill = keep(Server(folder, producer, *_FLAGS))
        decode = keep(Server(folder, connector("kv_consumer", far), *_FLAGS)).ready()
        routers = {"router": keep(Router(folder, [prefill.ready()], [decode]))}
        for kind in ("together", "in turn"):
            routers[f"proxy {kind}"] = keep(ExampleProxy(folder, kind, prefill, decode, port))
        ways = {name: partial(_through, router.ready()) for name, router in routers.items()}
        ways["direct"] = partial(_direct, prefill, decode, f"kvxferd1@{near.address}")
        medians = [_round(dict(ways)) for _ in range(rounds + 1)][1:]
        return {name: [median[name] for median in medians] for name in ways}


def _round(ways: dict[str, Callable[[list[int]], calls.Answer]]) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(_REQUESTS):
        prompt, tokens = calls.new_prompt(1), set()
        for name, way in ways.items():
            time.sleep(0.02)  # until the last request has left both engines
            began = time.monotonic()
            answer = way(prompt)
            seconds[name].append(answer.first_token_at - began)
            tokens.add(tuple(answer.tokens))
        if len(tokens) > 1:
            raise WrongBytesError(f"the tokens differ: {tokens}")
    return {name: statistics.median(values) for name, values in seconds.items()}


def _through(router: Any, prompt: list[int]) -> calls.Answer:
    return calls.streamed(calls.ask(router, prompt, 1))


def _direct(prefill: Any, decode: Any, engine_id: str, prompt: list[int]) -> calls.Answer:
    first, second = calls.both_params(secrets.token_hex(8), engine_id)
    stream = calls.ask(decode, prompt, 1, second)
    reply = calls.ask(prefill, prompt, 1, first, stream=False)
    answer = calls.streamed(stream)
    calls.whole(reply)
    return answer
