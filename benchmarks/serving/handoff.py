"""From prefill's end to decode's first token, over a capped link."""

import contextlib
import secrets
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from serving.processes import Server, connector

from benchmarks.namespaces import HOSTS, cap_link, inside, joined_namespaces
from benchmarks.serving import calls, pairs
from kvxferd._cli.bench.rig import WrongBytesError
from kvxferd._cli.launch import LocalDaemon

_TOKENS, _NEW_TOKENS = 2048, 8
_KV_BITS = _TOKENS * pairs.KV_BITS
# UCX looks for its device in /sys, which shows the namespace of whoever mounted it.
_OWN_SYSFS = "unshare", "--mount", "sh", "-c", 'mount -t sysfs none /sys && exec "$@"', "sh"

Samples = dict[str, list[float]]


class _Run(NamedTuple):
    prefill_seconds: float
    exposed_seconds: float
    tokens: list[int]


class _Node:
    """A server in a network namespace. It is stopped while it has no part."""

    def __init__(self, namespace: int, *arguments: Any, **options: Any) -> None:
        self._namespace = namespace
        with inside(namespace):
            self.server = Server(*arguments, *pairs.FLAGS, under=_OWN_SYSFS, **options)

    def open(self, *arguments: Any) -> Any:
        with inside(self._namespace):
            return self.server.open(*arguments)

    def computed(self) -> float:
        with inside(self._namespace):
            return pairs.computed_tokens(self.server)

    def ready(self) -> None:
        with inside(self._namespace):
            root = psutil.Process(self.server.ready().process.pid)
        self._processes = [root, *root.children(recursive=True)]
        self._stop()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._resume()
        yield
        self._stop()

    def close(self) -> None:
        self._resume()
        self.server.close()

    def _stop(self) -> None:
        for process in self._processes:
            process.suspend()

    def _resume(self) -> None:
        for process in getattr(self, "_processes", ()):
            process.resume()


def measure(folder: Path, rounds: int) -> Samples:
    with joined_namespaces() as namespaces, contextlib.ExitStack() as stack:
        ours, nixl = [], []
        for index, namespace in enumerate(namespaces):
            ours.append(_ours(stack, folder, namespace, index))
            nixl.append(stack.enter_context(contextlib.closing(_nixl(folder, namespace, index))))
        for node in (*ours, *nixl):
            node.ready()
        for pair in (ours, nixl):
            _in_turn(pair, calls.new_prompt(64))  # warms up, and connects
        samples: Samples = {}
        prefill = statistics.median(_together(ours, calls.new_prompt(_TOKENS))[0] for _ in range(2))
        rate = int(_KV_BITS / (prefill / 2))
        cap_link(namespaces, rate)
        ways = [
            ("together", _together, ours),
            ("in turn", _in_turn, ours),
            ("NIXL", _in_turn, nixl),
        ]
        for _ in range(rounds):
            prompt = calls.new_prompt(_TOKENS)
            runs = {name: way(pair, prompt) for name, way, pair in ways}
            if len({tuple(run.tokens) for run in runs.values()}) > 1:
                raise WrongBytesError(f"the tokens differ: {runs}")
            for name, run in runs.items():
                samples.setdefault(name, []).append(run.exposed_seconds)
            ways.reverse()
        for _, decode in (ours, nixl):
            with decode.running():
                if decode.computed() >= _TOKENS:
                    raise RuntimeError("decode has computed a prompt itself")
        return samples | {"wire": [_KV_BITS / rate] * rounds}


def _ours(stack: contextlib.ExitStack, folder: Path, namespace: int, index: int) -> _Node:
    settings = {"listen": f"{HOSTS[index]}:7440", "allow_unauthenticated_peers": True}
    with inside(namespace):
        daemon = stack.enter_context(LocalDaemon(folder, f"d{index}", transport="tcp", **settings))
    node = _Node(namespace, folder, connector(pairs.ROLES[index], daemon))
    return stack.enter_context(contextlib.closing(node))


def _nixl(folder: Path, namespace: int, index: int) -> _Node:
    environment = pairs.nixl_environment(f"link{index}", HOSTS[index])
    return _Node(namespace, folder, pairs.nixl_config(pairs.ROLES[index]), environment=environment)


def _together(pair: list[_Node], prompt: list[int]) -> _Run:
    prefill, decode = pair
    first, second = calls.both_params(secrets.token_hex(8), f"kvxferd1@{HOSTS[0]}:7440")
    with prefill.running(), decode.running():
        began = time.monotonic()
        stream = calls.ask(decode, prompt, _NEW_TOKENS, second)
        calls.whole(calls.ask(prefill, prompt, 1, first, stream=False))
        ended = time.monotonic()
        answer = calls.streamed(stream)
    return _Run(ended - began, answer.first_token_at - ended, answer.tokens)


def _in_turn(pair: list[_Node], prompt: list[int]) -> _Run:
    prefill, decode = pair
    with prefill.running():
        began = time.monotonic()
        reply = calls.whole(calls.ask(prefill, prompt, 1, {"do_remote_decode": True}, stream=False))
        took = time.monotonic() - began
        with decode.running():
            time.sleep(0.2)  # for what has queued up while it was stopped
            ended = time.monotonic()
            stream = calls.ask(decode, prompt, _NEW_TOKENS, reply["kv_transfer_params"])
            answer = calls.streamed(stream)
            time.sleep(0.2)  # for prefill to hear that its blocks are free
    return _Run(took, answer.first_token_at - ended, answer.tokens)
