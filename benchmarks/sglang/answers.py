"""Mixed requests through `kvxferd route`, against the answers of one server alone."""

import contextlib
import http.client
import random
import sys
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

_MIXED, _UNDER_FAULTS, _KINDS_UNDER_FAULTS, _CLIENTS = 200, 1000, 50, 8
_RESTART_SECONDS = 300
_FLAGS = {
    "prefill": "--chunked-prefill-size 64 --max-total-tokens 4096",
    "decode": "--page-size 8 --disaggregation-decode-enable-radix-cache --max-total-tokens 4096",
}
# Decode has so few pages that each is soon another request's.
_FAULT_FLAGS = _FLAGS | {
    "decode": f"{_FLAGS['decode']} --max-total-tokens 512 --num-reserved-decode-tokens 8"
}
_KILLS = [(mode, part) for part in ("daemon", "server", "daemon") for mode in _FLAGS]


class _Request(NamedTuple):
    prompt: list[int]
    tokens: list[int]  # of the server alone


class Outcome(NamedTuple):
    answers: Counter[str]  # "equal", "wrong", "failed" or "aborted"
    kills: int
    used_tokens: int  # in both servers afterwards, and blocks that their daemons hold


def mixed(folder: Path) -> Outcome:
    requests = _expected(folder, _MIXED, longest=200, most_new=8)
    with _routed(folder, _FLAGS) as (router, servers), ThreadPoolExecutor(_CLIENTS) as clients:
        found = Counter(clients.map(lambda request: _answer(router, request), requests))
        return Outcome(found, 0, _used(servers))


def with_faults(folder: Path) -> Outcome:
    """A fifth of the clients hang up. A quarter of the others miss both radix caches."""
    requests = _expected(folder, _KINDS_UNDER_FAULTS, longest=100, most_new=4)
    with (
        _routed(folder, _FAULT_FLAGS) as (router, servers),
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):

        def call(seed: int) -> str:
            numbers = random.Random(seed)
            request = numbers.choice(requests)
            _await_health(router)
            if numbers.random() < 0.2:
                return _hang_up(router, request, 2 ** numbers.uniform(-7, 0))
            return _answer(router, request, str(seed) if numbers.random() < 0.25 else None)

        found: Counter[str] = Counter()
        for number, answer in enumerate(clients.map(call, range(_UNDER_FAULTS)), 1):
            found[answer] += 1
            turn, rest = divmod(number, _UNDER_FAULTS // (len(_KILLS) + 1))
            if not rest and turn <= len(_KILLS):
                mode, part = _KILLS[turn - 1]
                print(f"{dict(found)}; killing {mode}'s {part}", file=sys.stderr, flush=True)
                _kill(folder, servers, mode, part)
        return Outcome(found, len(_KILLS), _used(servers))


@contextlib.contextmanager
def _routed(folder: Path, flags_by_mode: dict[str, str]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The router, and the servers by their mode."""
    with contextlib.ExitStack() as stack:
        servers = {}
        for mode, flags in flags_by_mode.items():
            daemon = stack.enter_context(Daemon(folder, mode, transport="tcp"))
            servers[mode] = pairs.server(folder, mode, daemon, flags)
            stack.callback(lambda mode: servers[mode].close(), mode)
        prefill, decode = (server.ready() for server in servers.values())
        router = stack.enter_context(contextlib.closing(Router(folder, [prefill], [decode])))
        yield router.ready(), servers


def _expected(folder: Path, count: int, longest: int, most_new: int) -> list[_Request]:
    """Half of the prompts begin with a part of one of four prefixes."""
    numbers, half = random.Random(0), longest // 2
    prefixes, calls = [pairs.new_prompt(numbers, half) for _ in range(4)], []
    for _ in range(count):
        shared = numbers.choice(prefixes)[: numbers.choice([0, numbers.randrange(half)])]
        own = pairs.new_prompt(numbers, int(half ** numbers.random()))
        calls.append((shared + own, numbers.randint(1, most_new)))
    with (
        contextlib.closing(pairs.server(folder, None, None)) as alone,
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):
        alone.ready()
        return list(clients.map(lambda c: _Request(c[0], pairs.ask(alone, *c).tokens), calls))


def _await_health(router: Any) -> None:
    deadline = time.monotonic() + _RESTART_SECONDS
    while router.call("GET", "/health")[0] != 200:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the router has no healthy pair:\n{router.log()[-4000:]}")
        time.sleep(0.25)


def _hang_up(router: Any, request: _Request, seconds: float) -> str:
    with contextlib.closing(router.open("POST", "/generate", body_of(request.prompt, 8))):
        time.sleep(seconds)
    return "aborted"


def _answer(router: Any, request: _Request, salt: str | None = None) -> str:
    try:
        tokens = pairs.ask(router, request.prompt, len(request.tokens), cache_salt=salt).tokens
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
        servers[mode] = pairs.server(folder, mode, old.daemon, _FAULT_FLAGS[mode], port=old.port)


def _used(servers: dict[str, Any], wait: bool = True) -> int:
    used = 0
    for server in servers.values():
        if "Scheduler hit an exception" in server.log():
            raise RuntimeError(f"a server has crashed:\n{server.log()[-4000:]}")
        if wait:
            eventually(server.is_idle, "an idle server")
            used += server.used_tokens() + int(server.daemon.metric("held_blocks"))
    return used
