"""A prefill and a decode server over TCP, with kvxferd or with SGLang's own Mooncake back end."""

import contextlib
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from serving.processes import MODEL
from sglang_serving.processes import Server, SglangRouter, body_of

from benchmarks.ports import free_port
from kvxferd._cli.launch import LocalDaemon

OURS, MOONCAKE = "kvxferd", "mooncake_tcp"
KV_BITS = 46080 * 8  # for one token of the model
_FLAGS = "--context-length 4096 --max-total-tokens 8192 --chunked-prefill-size 2048"


class Answer(NamedTuple):
    times: list[float]  # of its events, in seconds from the call
    tokens: list[int]


class Pair(NamedTuple):
    prefill: Any
    decode: Any
    router: Any


def server(folder: Path, mode: str | None, daemon: Any, flags: str = "", **options: Any) -> Any:
    return Server(folder, MODEL, mode, daemon, f"{_FLAGS} {flags}", **options)


@contextlib.contextmanager
def launched(folder: Path, backend: str, **options: Any) -> Iterator[Pair]:
    """Behind sglang-router, with no radix cache."""
    with contextlib.ExitStack() as stack:
        servers, port = [], free_port()
        for mode in ("decode", "prefill"):
            daemon, flags = None, f"--disable-radix-cache --disaggregation-bootstrap-port {port}"
            if backend == OURS:
                daemon = stack.enter_context(LocalDaemon(folder, mode, transport="tcp"))
                port = int(daemon.address.rpartition(":")[2])
            started = server(folder, mode, daemon, flags, backend=backend, **options)
            servers.append(stack.enter_context(contextlib.closing(started)))
        decode, prefill = (each.ready() for each in servers)
        router = stack.enter_context(
            contextlib.closing(SglangRouter(folder, prefill, decode, port))
        )
        yield Pair(prefill, decode, router.ready())


def new_prompt(numbers: random.Random, tokens: int) -> list[int]:
    return [numbers.randrange(100, 40000) for _ in range(tokens)]


def ask(server: Any, prompt: list[int], new: int, **fields: Any) -> Answer:
    """Raises ConnectionError unless the whole answer comes."""
    began, times, tokens = time.monotonic(), [], []
    body = body_of(prompt, new, stream=True, return_logprob=False, **fields)
    with contextlib.closing(server.open("POST", "/generate", body)) as connection:
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                times.append(time.monotonic() - began)
                tokens = json.loads(line[6:]).get("output_ids", [])
    if len(tokens) != new:
        raise ConnectionError(f"{len(tokens)} of {new} tokens have come")
    return Answer(times, tokens)
