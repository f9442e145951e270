"""Streamed completions, timed."""

import contextlib
import http.client
import json
import random
import time
from typing import Any, NamedTuple

_numbers = random.Random(6)


class Answer(NamedTuple):
    first_token_at: float
    tokens: list[int]


def new_prompt(tokens: int) -> list[int]:
    return [_numbers.randrange(100, 40000) for _ in range(tokens)]


def ask(
    server: Any, prompt: list[int], new: int, params: Any = None, stream: bool = True
) -> http.client.HTTPConnection:
    body = {"prompt": prompt, "max_tokens": new, "temperature": 0, "stream": stream}
    body |= {"ignore_eos": True, "return_token_ids": True}
    extra = {} if params is None else {"kv_transfer_params": params}
    connection: http.client.HTTPConnection = server.open("POST", "/v1/completions", body | extra)
    return connection


def whole(connection: http.client.HTTPConnection) -> Any:
    with contextlib.closing(connection):
        return json.load(_response(connection))


def streamed(connection: http.client.HTTPConnection) -> Answer:
    times, tokens = [], []
    with contextlib.closing(connection):
        for line in _response(connection):
            if line.startswith(b"data: {"):
                times.append(time.monotonic())
                tokens += json.loads(line[6:])["choices"][0]["token_ids"]
    return Answer(times[0], tokens)


def both_params(id: str, engine_id: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """For prefill and for decode, when they are called together."""
    return (
        {"transfer_id": id, "do_remote_decode": True},
        {"transfer_id": id, "do_remote_prefill": True, "remote_engine_id": engine_id},
    )


def _response(connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"a server answered {response.status}: {response.read()!r}")
    return response
