"""Prefill's own time while its KV moves, and on a server without a connector."""

import contextlib
import secrets
import statistics
import time
from pathlib import Path
from typing import Any

from serving.processes import Server

from benchmarks.serving import calls, pairs
from kvxferd._cli.bench.rig import WrongBytesError

_TOKENS, _REQUESTS = 512, 8
BESIDE_DECODE, ALONE = "with a waiting decode server", "without a connector"
OURS = "ours"


def measure(folder: Path, rounds: int) -> dict[str, list[float]]:
    """Each launch's median seconds."""
    medians: dict[str, list[float]] = {}
    for _ in range(rounds):
        with (
            contextlib.closing(Server(folder, None, *pairs.FLAGS)) as plain,
            pairs.ours(folder) as (prefill, decode),
        ):
            for name, seconds in _launch(plain.ready(), prefill, decode).items():
                medians.setdefault(name, []).append(statistics.median(seconds[1:]))
    return medians


def _launch(plain: Any, prefill: Any, decode: Any) -> dict[str, list[float]]:
    reply = calls.whole(calls.ask(prefill, [1], 1, {"do_remote_decode": True}, stream=False))
    engine_id = reply["kv_transfer_params"]["remote_engine_id"]
    calls.streamed(calls.ask(decode, [1], 1, reply["kv_transfer_params"]))
    samples: dict[str, list[float]] = {OURS: [], ALONE: [], BESIDE_DECODE: []}
    order = list(samples)
    for _ in range(1 + _REQUESTS):
        prompt, answers = calls.new_prompt(_TOKENS), set()
        for name in order:
            first, second = calls.both_params(secrets.token_hex(8), engine_id)
            waiting = None if name == ALONE else calls.ask(decode, prompt, 1, second)
            server, params = (prefill, first) if name == OURS else (plain, None)
            began = time.monotonic()
            reply = calls.whole(calls.ask(server, prompt, 1, params, stream=False))
            samples[name].append(time.monotonic() - began)
            answers.add(reply["choices"][0]["token_ids"][0])
            if waiting and name == OURS:
                answers.update(calls.streamed(waiting).tokens)
            elif waiting:
                waiting.close()
            time.sleep(0.1)
        if len(answers) > 1:
            raise WrongBytesError(f"the tokens differ: {answers}")
        order.append(order.pop(0))
    return samples
