"""All kinds of request at once through vllm-router, against the answers of one engine alone.

KVXFERD_MIXED_REQUESTS sets how many go through each of the router's two modes.
"""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from benchmarks.ports import free_port
from serving.processes import Server, VllmRouter, connector
from serving.stepped import save_model

COUNT = int(os.environ.get("KVXFERD_MIXED_REQUESTS", "30"))
CLIENTS = 8
LENGTH = 128

pytestmark = [pytest.mark.long, pytest.mark.timeout(600 + 2 * COUNT)]

# Prefill gets other limits on the answer's length, and never streams. So it takes the first three.
_REJECTED = [
    {"min_tokens": 9},
    {"max_tokens": LENGTH},
    {"stream": False, "stream_options": {"include_usage": True}},  # no connector hears of this one
    {"prompt": [5] * (LENGTH + 1)},
]


class Call(NamedTuple):
    body: dict
    hang_up_after: float | None  # seconds


def mixed_calls(numbers):
    def prompt():
        return [numbers.randrange(3, 256) for _ in range(numbers.choice([1, 2, 20, 33, 34, 70]))]

    for number in range(COUNT):
        body = {
            "prompt": numbers.choice([prompt(), [prompt() for _ in range(numbers.randint(1, 3))]]),
            "n": numbers.choice([1, 1, 2, 3, 4]),
            "max_tokens": numbers.randint(1, 4),
            "temperature": 1,
            "seed": number,
            "stream": numbers.random() < 0.3,
            "return_token_ids": True,
        }
        if number % 7 == 1:
            body |= _REJECTED[number // 7 % len(_REJECTED)]
        hangs_up = number % 5 == 2
        yield Call(body, 2 ** numbers.uniform(-8, 0) if hangs_up else None)


def answer(server, call):
    """The status, and each choice's tokens and why it ended."""
    if call.hang_up_after is not None:
        connection = server.open("POST", "/v1/completions", call.body)
        time.sleep(call.hang_up_after)
        connection.close()
        return None
    status, text = server.call("POST", "/v1/completions", call.body)
    if status != 200:
        return status, json.loads(text)["error"]["type"]
    events = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
    choices = {}
    for event in events if call.body["stream"] else [text]:
        for choice in json.loads(event)["choices"]:
            tokens, _ = choices.get(choice["index"], ([], None))
            choices[choice["index"]] = tokens + choice["token_ids"], choice["finish_reason"]
    return status, choices


def answers(server, calls):
    with ThreadPoolExecutor(CLIENTS) as clients:
        return list(clients.map(lambda call: answer(server, call), calls))


class Stack:
    def __init__(self, cluster, shared):
        self.folder, self.bootstrap_port = cluster.folder, free_port()
        self.daemons = near, far = [cluster.daemon(transport="tcp") for _ in range(2)]
        # Only this option frees an idle prefill's blocks if a client hangs up between the calls.
        options = {"bootstrap": f"127.0.0.1:{self.bootstrap_port}", "receiver_timeout_seconds": 3}
        flags = "--skip-tokenizer-init", "--max-model-len", LENGTH
        small = {"model": save_model(self.folder, "plain"), "cache_mib": 8}
        self.servers = self.prefill, self.decode = [
            shared(Server(self.folder, transfer, *flags, **small))
            for transfer in (
                connector("kv_producer", near, **options),
                connector("kv_consumer", far),
            )
        ]
        self.calls = list(mixed_calls(random.Random(6)))
        whole = [call for call in self.calls if call.hang_up_after is None]
        self.expected = answers(self.prefill.ready(), whole)
        self.decode.ready()

    def held(self):
        usage = [server.metric("vllm:kv_cache_usage_perc") for server in self.servers]
        return usage + [daemon.metric("held_blocks") for daemon in self.daemons]

    def received(self):
        name = "kvxferd_vllm_transfer_seconds_count"
        return self.decode.metric(name, kind="receive", outcome="ok")


@pytest.fixture(scope="module")
def stack(shared_cluster, shared):
    return Stack(shared_cluster, shared)


@pytest.mark.parametrize("mode", ["nixl", "mooncake"])
def test_each_is_answered_as_by_one_engine_and_no_block_stays_held(stack, started, mode):
    for server in stack.servers:
        assert json.loads(server.call("POST", "/reset_prefix_cache")[1])["success"]
    router = started(VllmRouter(stack.folder, mode, *stack.servers, stack.bootstrap_port)).ready()
    before = stack.received()
    found = [found for found in answers(router, stack.calls) if found is not None]
    deadline = time.monotonic() + 5
    assert found == stack.expected
    assert {status for status, _ in found} == {200, 400}
    while any(held := stack.held()):
        assert time.monotonic() < deadline, held
        time.sleep(0.1)
    whole = [call.body for call in stack.calls if call.hang_up_after is None]
    served = zip(whole, found, strict=True)
    prompts = sum(len(choices) // body["n"] for body, (status, choices) in served if status == 200)
    assert stack.received() - before >= prompts
