"""Two prefill and two decode servers under load, behind our router and vllm-router at once. Each
engine and each daemon is restarted in turn, and then killed in turn. `make test-fleet` runs it."""

import contextlib
import http.client
import json
import random
import sys
import threading
import time
from collections import Counter
from typing import NamedTuple

import psutil
import pytest

from benchmarks.ports import free_port
from serving.processes import Process, Router, Server, connector
from serving.stepped import prompt_of, save_model

pytestmark = pytest.mark.timeout(900)

CLIENTS = 3  # for each router
NEW = 40
NAMES = "prefill 0", "prefill 1", "decode 0", "decode 1"
_LEAVE_SECONDS, _BACK_SECONDS = 8, 120


class Outcome(NamedTuple):
    router: str
    began: float
    tokens: list
    expected: list
    engine: str | None  # that had begun to stream
    problem: str | None


class Node:
    """An engine and its daemon. Its answers give its name as their model."""

    def __init__(self, cluster, name):
        self.daemon = cluster.daemon(transport="tcp", drain_timeout_seconds=8)
        role = "kv_producer" if name.startswith("prefill") else "kv_consumer"
        flags = "--skip-tokenizer-init", "--max-model-len", 256, "--no-enable-prefix-caching"
        flags += "--shutdown-timeout", 20, "--served-model-name", name, "fleet"
        flags += "--middleware", "serving.leaving.readiness"
        small = {"model": save_model(cluster.folder, "plain"), "cache_mib": 16}
        # Only this option frees an idle prefill's blocks if their decode server has died.
        transfer = connector(role, self.daemon, "recompute", receiver_timeout_seconds=10)
        self.server = Server(cluster.folder, transfer, *flags, **small)
        self._kind = "send" if role == "kv_producer" else "receive"

    def stop_engine(self, kill):
        if kill:
            root = psutil.Process(self.server.process.pid)
            for process in [*root.children(recursive=True), root]:
                process.kill()
        else:
            self.server.call("DELETE", "/in-service")
            time.sleep(_LEAVE_SECONDS)
        self.server.close()

    def start_engine(self):
        server = self.server
        Process.__init__(server, server.log_path.parent, server.port, server.process.args)
        server.ready()

    def moved(self):
        name = "kvxferd_vllm_transfer_seconds_count"
        return self.server.metric(name, kind=self._kind, outcome="ok")

    def close(self):
        self.server.close()


class Load:
    def __init__(self, routers, answers):
        self.outcomes, self._answers, self._stop = [], answers, threading.Event()
        self._clients = [
            threading.Thread(target=self._client, args=(name, router, seed))
            for name, router in routers.items()
            for seed in range(CLIENTS)
        ]
        for client in self._clients:
            client.start()

    def _client(self, name, router, seed):
        numbers = random.Random(f"{name} {seed}")
        while not self._stop.wait(numbers.uniform(0, 0.5)):
            prompt, expected = numbers.choice(self._answers)
            began = time.monotonic()
            tokens, engine, problem = complete(router, prompt, stream=numbers.random() < 0.5)
            self.outcomes.append(Outcome(name, began, tokens, expected, engine, problem))

    def close(self):
        self._stop.set()
        for client in self._clients:
            client.join()


def complete(server, prompt, stream):
    body = {"model": "fleet", "prompt": prompt, "max_tokens": NEW, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True, "stream": stream}
    tokens, engine = [], None
    try:
        with contextlib.closing(server.open("POST", "/v1/completions", body)) as connection:
            response = connection.getresponse()
            if response.status != 200:
                return [], None, f"{response.status} {response.read()[:300]}"
            events = (line[6:] for line in response if line.startswith(b"data: {"))
            for event in map(json.loads, events if stream else [response.read()]):
                if "error" in event:
                    return tokens, engine, str(event)
                tokens += event["choices"][0]["token_ids"]
                engine = event["model"] if stream and tokens else None
    except (OSError, http.client.HTTPException) as error:
        return tokens, engine, repr(error)
    return tokens, engine, None if len(tokens) == NEW else "it ended early"


def vllm_router(folder, servers):
    port = free_port()
    command = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-startup-check-interval", 1]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command += ["--health-check-interval-secs", 1, "--policy", "round_robin"]
    command += ["--health-check-endpoint", "/in-service", "--log-level", "error"]
    command += ["--health-failure-threshold", 1, "--health-success-threshold", 1]
    for name, server in servers.items():
        command += [f"--{name.split()[0]}", server.url]
    return Process(folder, port, command)


@pytest.fixture(scope="module")
def fleet(shared_cluster, shared):
    nodes = {name: shared(Node(shared_cluster, name)) for name in NAMES}
    servers = {name: node.server.ready() for name, node in nodes.items()}
    first, second, *decodes = servers.values()
    prompts = [prompt_of(tokens) for tokens in range(20, 200, 9)]
    answers = [(prompt, complete(first, prompt, stream=False)[0]) for prompt in prompts]
    assert {len(tokens) for _, tokens in answers} == {NEW}
    routers = {
        "kvxferd route": shared(Router(shared_cluster.folder, [first, second], decodes)).ready(),
        "vllm-router": shared(vllm_router(shared_cluster.folder, servers)).ready(),
    }
    return nodes, routers, answers


def await_transfers(nodes):
    """Until KV has moved to or from each engine again."""
    deadline = time.monotonic() + _BACK_SECONDS
    for name, (node, before) in {name: (n, n.moved()) for name, n in nodes.items()}.items():
        while node.moved() < before + 4:
            assert time.monotonic() < deadline, f"{name} moves no KV"
            time.sleep(0.3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("part", ["engine", "daemon"])
@pytest.mark.parametrize("kill", [False, True], ids=["restart", "kill"])
def test_only_a_killed_engines_streams_are_lost(fleet, kill, part, name):
    nodes, routers, answers = fleet
    node = nodes[name]
    with contextlib.closing(Load(routers, answers)) as load:
        await_transfers(nodes)
        if part == "engine":
            node.stop_engine(kill)
            stopped = time.monotonic()
            node.start_engine()
        else:
            node.daemon.kill() if kill else node.daemon.stop()
            time.sleep(1)
            node.daemon.start()
        await_transfers(nodes)

    def is_excused(outcome):
        if not kill or part == "daemon":
            return False
        if outcome.router == "vllm-router":  # it tries no request again, with any connector
            return outcome.began < stopped + _LEAVE_SECONDS
        return outcome.engine == name and outcome.began < stopped

    assert all(each.tokens == each.expected[: len(each.tokens)] for each in load.outcomes)
    failed = [outcome for outcome in load.outcomes if outcome.problem]
    counts = [Counter(outcome.router for outcome in each) for each in (load.outcomes, failed)]
    print(*(f"{r}: {counts[0][r]} requests, {counts[1][r]} failed." for r in routers))
    assert [(each.router, each.problem) for each in failed if not is_excused(each)] == []
    deadline = time.monotonic() + _BACK_SECONDS
    while any(held := [each.daemon.metric("held_blocks") for each in nodes.values()]):
        assert time.monotonic() < deadline, held
        time.sleep(0.3)
