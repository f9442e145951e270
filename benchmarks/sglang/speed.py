"""The times: beside Mooncake on loopback and on a slow link, and inside the adapter's hooks."""

import contextlib
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.namespaces import run
from benchmarks.sglang import pairs
from kvxferd._cli.bench.rig import WrongBytesError

_HERE = Path(__file__).parent
_REQUESTS, _AT_ONCE, _TOKENS, _NEW_TOKENS = 20, 4, 128, 16
_LONG_REQUESTS, _LONG_TOKENS = 3, 512
_HOOKED_REQUESTS, _HOOKED_TOKENS = 40, 64

Results = dict[str, dict[str, list[float]]]  # by figure and back end, one for each round


def compare(folder: Path, rounds: int) -> Results:
    """Each round launches both anew, in turns."""
    results: Results = defaultdict(lambda: defaultdict(list))
    log, backends, rate = folder / "steps", [pairs.MOONCAKE, pairs.OURS], 0
    stamped = {"launcher": _HERE / "stamped.py", "environment": {"KVXFERD_BENCH_STEPS": str(log)}}
    for seed in range(rounds):
        answers = []
        for backend in backends:
            numbers = random.Random(seed)
            with pairs.launched(folder, backend, **stamped) as pair:
                pairs.ask(pair.router, pairs.new_prompt(numbers, 16), 2)  # connects
                _, _, first = _hand_off(pair.router, log, numbers)  # a first long pass is slower
                if not rate:
                    prefill, _, _ = _hand_off(pair.router, log, random.Random(rounds))
                    rate = int(_LONG_TOKENS * pairs.KV_BITS / (prefill / 2))
                figures, tokens = _load(pair.router, numbers)
                with _capped_loopback(rate):
                    slow = [_hand_off(pair.router, log, numbers) for _ in range(_LONG_REQUESTS)]
            figures["hand-off"] = statistics.median(exposed for _, exposed, _ in slow)
            figures["prefill"] = statistics.median(seconds for seconds, _, _ in slow)
            figures["link"] = _LONG_TOKENS * pairs.KV_BITS / rate
            print(f"round {seed + 1}, {backend}: {figures}", file=sys.stderr, flush=True)
            for name, value in figures.items():
                results[name][backend].append(value)
            answers.append([first, *tokens, *(each for _, _, each in slow)])
        if answers[0] != answers[1]:
            raise WrongBytesError("the two back ends' answers differ")
        backends.reverse()
    return results


def hooks(folder: Path) -> list[dict[str, int]]:
    """Nanoseconds by hook for each request, which is one step."""
    log, numbers = folder / "hooks", random.Random(0)
    timed = {"launcher": _HERE / "timed.py", "environment": {"KVXFERD_BENCH_STEPS": str(log)}}
    with pairs.launched(folder, pairs.OURS, **timed) as pair:
        for _ in range(_HOOKED_REQUESTS):
            pairs.ask(pair.router, pairs.new_prompt(numbers, _HOOKED_TOKENS), 1)
    return list(map(json.loads, log.read_text().splitlines()))


def _load(router: Any, numbers: random.Random) -> tuple[dict[str, float], list[list[int]]]:
    prompts = [pairs.new_prompt(numbers, _TOKENS) for _ in range(_REQUESTS)]
    began = time.monotonic()
    with ThreadPoolExecutor(_AT_ONCE) as clients:
        answers = list(clients.map(lambda ids: pairs.ask(router, ids, _NEW_TOKENS), prompts))
    figures = {
        "requests": _REQUESTS / (time.monotonic() - began),
        "first": statistics.mean(answer.times[0] for answer in answers),
        "between": statistics.mean((a.times[-1] - a.times[0]) / (_NEW_TOKENS - 1) for a in answers),
    }
    return figures, [answer.tokens for answer in answers]


def _hand_off(router: Any, log: Path, numbers: random.Random) -> tuple[float, float, list[int]]:
    """The seconds of prefill's pass, those from its end to decode's first, and the tokens."""
    log.write_text("")
    answer = pairs.ask(router, pairs.new_prompt(numbers, _LONG_TOKENS), 4)
    steps = [tuple(map(float, line.split())) for line in log.read_text().splitlines()]
    _, began, ended = max((step for step in steps if step[0]), key=lambda step: step[2] - step[1])
    first = min(start for is_prefill, start, _ in steps if not is_prefill and start > ended)
    return ended - began, first - ended, answer.tokens


@contextlib.contextmanager
def _capped_loopback(bits_per_second: int) -> Iterator[None]:
    run(f"tc qdisc add dev lo root tbf rate {bits_per_second}bit burst 128kb latency 50ms")
    try:
        yield
    finally:
        run("tc qdisc delete dev lo root")
