"""`vllm bench serve` through a router, on loopback and on a slow link. Each round launches anew."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from serving.processes import ENVIRONMENT, MODEL, Router, VllmRouter

from benchmarks.namespaces import run
from benchmarks.ports import free_port
from benchmarks.serving import calls, pairs
from kvxferd._cli.bench.rig import WrongBytesError

OURS, OURS_IN_TURN = "kvxferd route", "kvxferd behind vllm-router"
NIXL, SPINNING_NIXL = "NixlConnector", "NixlConnector as shipped"


class _Load(NamedTuple):
    tokens: int
    new_tokens: int
    requests: int
    at_once: int


_LOADS = {"fast": _Load(256, 32, 16, 4), "slow": _Load(512, 2, 5, 1)}

Results = dict[tuple[str, str], list[dict[str, Any]]]  # by link and contender, one for each round


def measure(folder: Path, rounds: int) -> Results:
    bench = _Bench(folder)
    launches = [bench.ours, bench.nixl, bench.spinning_nixl]
    for seed in range(rounds):
        for launch in launches:
            launch(seed)
        launches.reverse()
        for link in _LOADS:
            found = {who: runs[-1] for (on, who), runs in bench.results.items() if on == link}
            if len({tuple(result["generated_texts"]) for result in found.values()}) > 1:
                raise WrongBytesError(f"the answers of {', '.join(found)} differ")
    return bench.results


class _Bench:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bits_per_second = 0  # at which a transfer takes half as long as its prefill
        self.results: Results = defaultdict(list)

    def ours(self, seed: int) -> None:
        with pairs.ours(self._folder) as (prefill, decode):
            self._bits_per_second = self._bits_per_second or _slow_rate(prefill)
            self._through(Router(self._folder, [prefill], [decode]), OURS, decode, seed)
            self._through(self._vllm_router(prefill, decode), OURS_IN_TURN, decode, seed)

    def nixl(self, seed: int) -> None:
        with pairs.nixl(self._folder) as (prefill, decode):
            self._through(self._vllm_router(prefill, decode), NIXL, decode, seed)

    def spinning_nixl(self, seed: int) -> None:
        with pairs.nixl(self._folder, sleeping=False) as (prefill, decode):
            self._through(self._vllm_router(prefill, decode), SPINNING_NIXL, decode, seed)

    def _vllm_router(self, prefill: Any, decode: Any) -> Any:
        return VllmRouter(self._folder, "nixl", prefill, decode, free_port())

    def _through(self, router: Any, who: str, decode: Any, seed: int) -> None:
        with contextlib.closing(router):
            for _ in range(3):  # warms up, and connects
                calls.streamed(
                    calls.ask(router.ready(), calls.new_prompt(_LOADS["fast"].tokens), 4)
                )
            self._run(router, "fast", who, decode, seed)
            if who != SPINNING_NIXL:
                with _capped_loopback(self._bits_per_second):
                    self._run(router, "slow", who, decode, seed)

    def _run(self, router: Any, link: str, who: str, decode: Any, seed: int) -> None:
        load, path, before = (
            _LOADS[link],
            self._folder / "result.json",
            pairs.computed_tokens(decode),
        )
        flags = {
            "base-url": router.url,
            "model": MODEL,
            "dataset-name": "random",
            "input-len": load.tokens,
            "output-len": load.new_tokens,
            "num-prompts": load.requests,
            "max-concurrency": load.at_once,
            "seed": seed,
            "temperature": 0,
            "result-filename": path,
        }
        command = [str(Path(sys.executable).with_name("vllm")), "bench", "serve", "--ignore-eos"]
        command += ["--save-result", "--save-detailed", *(f"--{k}={v}" for k, v in flags.items())]
        subprocess.run(command, env=os.environ | ENVIRONMENT, check=True, capture_output=True)
        result = json.loads(path.read_text())
        if result["completed"] != load.requests:
            raise RuntimeError(f"requests through {who} have failed: {result['errors']}")
        if pairs.computed_tokens(decode) - before >= load.tokens:
            raise RuntimeError(f"decode has computed a prompt itself, with {who}")
        self.results[link, who].append(result)


def _slow_rate(prefill: Any) -> int:
    tokens, seconds = _LOADS["slow"].tokens, []
    for _ in range(5):
        began = time.monotonic()
        calls.streamed(calls.ask(prefill, calls.new_prompt(tokens), 1))
        seconds.append(time.monotonic() - began)
    return int(tokens * pairs.KV_BITS / (statistics.median(seconds) / 2))


@contextlib.contextmanager
def _capped_loopback(bits_per_second: int) -> Iterator[None]:
    """`make bench-vllm` runs in a network namespace of its own."""
    if [line for line in Path("/proc/net/dev").read_text().splitlines()[2:] if "lo:" not in line]:
        raise RuntimeError("this caps the loopback device, so run it with `make bench-vllm`")
    run(f"tc qdisc add dev lo root tbf rate {bits_per_second}bit burst 128kb latency 50ms")
    try:
        yield
    finally:
        run("tc qdisc delete dev lo root")
