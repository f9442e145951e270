"""Mixed requests through `kvxferd route`, against the answers of one server alone."""

import contextlib
import http.client
import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from sglang_serving.processes import Router, body_of
from support.cluster import Daemon
from support.waiting import eventually

from benchmarks.sglang import pairs

_MIXED, _UNDER_FAULTS, _CLIENTS = 200, 1000, 8
_FLAGS = {
    "prefill": "--chunked-prefill-size 64 --max-total-tokens 4096",
    "decode": "--page-size 8 --disaggregation-decode-enable-radix-cache --max-total-tokens 4096",
}
_KILLS = [(mode, part) for part in ("daemon", "server", "daemon") for mode in _FLAGS]


class _Request(NamedTuple):
    prompt: list[int]
    tokens: list[int]  # of the server alone


class Outcome(NamedTuple):
    answers: Counter[str]  # "equal", "wrong", "failed" or "aborted"
    kills: int
    used_tokens: int  # in both servers afterwards, and blocks that their daemons hold


def measure(folder: Path) -> Iterator[Outcome]:
    """Without faults, and then with them."""
    numbers = random.Random(0)
    requests = _expected(folder, numbers)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(_CLIENTS) as clients:
        servers = {}
        for mode, flags in _FLAGS.items():
            daemon = stack.enter_context(Daemon(folder, mode, transport="tcp"))
            servers[mode] = pairs.server(folder, mode, daemon, flags)
            stack.callback(lambda mode: servers[mode].close(), mode)
        prefill, decode = (server.ready() for server in servers.values())
        router = stack.enter_context(
            contextlib.closing(Router(folder, [prefill], [decode]))
        ).ready()
        found = Counter(clients.map(lambda request: _answer(router, request, None), requests))
        yield Outcome(found, 0, _used(servers))

        def with_faults(seed: int) -> str:
            own = random.Random(seed)
            while router.call("GET", "/health")[0] != 200:
                time.sleep(0.1)
            hang_up = 2 ** own.uniform(-7, 0) if own.random() < 0.2 else None
            return _answer(router, own.choice(requests), hang_up)

        found = Counter()
        for number, answer in enumerate(clients.map(with_faults, range(_UNDER_FAULTS)), 1):
            found[answer] += 1
            turn, rest = divmod(number, _UNDER_FAULTS // (len(_KILLS) + 1))
            if not rest and turn <= len(_KILLS):
                _kill(folder, servers, *_KILLS[turn - 1])
        yield Outcome(found, len(_KILLS), _used(servers))


def _expected(folder: Path, numbers: random.Random) -> list[_Request]:
    """Of 1 to 200 tokens. Half of them begin with a part of one of four prefixes."""
    prefixes, calls = [pairs.new_prompt(numbers, 100) for _ in range(4)], []
    for _ in range(_MIXED):
        shared = numbers.choice(prefixes)[: numbers.choice([0, numbers.randrange(100)])]
        own = pairs.new_prompt(numbers, int(100 ** numbers.random()))
        calls.append((shared + own, numbers.randint(1, 8)))
    with (
        contextlib.closing(pairs.server(folder, None, None)) as alone,
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):
        alone.ready()
        return list(clients.map(lambda c: _Request(c[0], pairs.ask(alone, *c).tokens), calls))


def _answer(router: Any, request: _Request, hang_up: float | None) -> str:
    if hang_up is not None:
        with contextlib.closing(router.open("POST", "/generate", body_of(request.prompt, 8))):
            time.sleep(hang_up)
        return "aborted"
    try:
        tokens = pairs.ask(router, request.prompt, len(request.tokens)).tokens
    except (ConnectionError, http.client.HTTPException):
        return "failed"
    return "equal" if tokens == request.tokens else "wrong"


def _kill(folder: Path, servers: dict[str, Any], mode: str, part: str) -> None:
    old = servers[mode]
    if part == "daemon":
        old.daemon.kill()
        old.daemon.start()
    else:
        _used({mode: old}, wait=False)
        old.close()
        servers[mode] = pairs.server(folder, mode, old.daemon, _FLAGS[mode], port=old.port)


def _used(servers: dict[str, Any], wait: bool = True) -> int:
    used = 0
    for server in servers.values():
        if "Scheduler hit an exception" in server.log():
            raise RuntimeError(f"a server has crashed:\n{server.log()[-4000:]}")
        if wait:
            eventually(server.is_idle, "an idle server")
            used += server.used_tokens() + int(server.daemon.metric("held_blocks"))
    return used
