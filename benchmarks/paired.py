"""Compares this installation with another in alternating runs. Exits with 1 if it is slower."""

import argparse
import json
import math
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_CONFIDENCE = 0.95
_ROUNDS_MIN = 6  # fewer give no interval at that confidence
_KIB, _MIB = 1 << 10, 1 << 20
# Each installation runs the rig behind its own `kvxferd bench`, one measurement at a time, so that
# the two runs of a pair are seconds apart.
_LAUNCH = """
import json, sys
sys.path.append(sys.argv[2])
try:
    from kvxferd._cli.bench.rig import rig
except ModuleNotFoundError:
    from kvxferd._cli.bench_rig import rig  # where e29c662 has it
setup, method, arguments = json.loads(sys.argv[1])
with rig(*setup) as it:
    print(json.dumps(getattr(it, method)(*arguments)))
"""


class Case(NamedTuple):
    title: str
    setup: tuple[str | int, ...]  # transport, the bytes of a block and of a pool, perhaps the ranks
    method: str
    arguments: tuple[float, ...]


def _throughput(title: str, transport: str, block: int, total: int, requests: int = 1) -> Case:
    return Case(title, (transport, block, total), "throughput", (total, 7, requests))


def _staged(case: Case) -> Case:
    """Both installations need torch for it."""
    setup = (*case.setup, "benchmarks.staged_ranks")
    return case._replace(title=f"{case.title}, staged", setup=setup)


_CASES = {
    "tcp_32k": _throughput("TCP, 32 KiB blocks", "tcp", 32 * _KIB, 512 * _MIB),
    "tcp_4k": _throughput("TCP, 4 KiB blocks", "tcp", 4 * _KIB, 512 * _MIB),
    "shm_32k": _throughput("Same host, 32 KiB blocks", "shm", 32 * _KIB, 512 * _MIB),
    "layer": Case("Last layer to `result()`", ("tcp", 32 * _KIB, 8 * _MIB), "last_layer", (50,)),
    "tcp_small": _throughput("TCP, 500 small requests", "tcp", 4 * _KIB, 125 * _MIB, 500),
    "shm_small": _throughput("Same host, 500 small requests", "shm", 4 * _KIB, 125 * _MIB, 500),
    "tcp_layers": Case(
        "CPU time for 100 small requests, layer by layer",
        ("tcp", 4 * _KIB, 25 * _MIB),
        "_repeat",
        (7, 100, 1, 0.003),
    ),
}
_CASES |= {f"staged_{name}": _staged(_CASES[name]) for name in ("tcp_32k", "layer", "tcp_small")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_python", type=Path, help="the other installation's interpreter")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--only", nargs="+", choices=_CASES, default=list(_CASES), metavar="CASE")
    options = parser.parse_args()
    if options.rounds < _ROUNDS_MIN:
        parser.error(f"an interval needs {_ROUNDS_MIN} rounds")
    pythons = sys.executable, str(options.other_python.absolute())
    pairs: dict[Case, list[tuple[float, float]]] = {_CASES[name]: [] for name in options.only}
    for round in range(options.rounds):
        for case, found in pairs.items():
            figures = {n: _measure(pythons[n], case) for n in (round % 2, 1 - round % 2)}
            found.append((figures[0], figures[1]))
            shown = f"{figures[0]:.4g} against {figures[1]:.4g} {_unit(case)}"
            print(f"round {round + 1}/{options.rounds}  {case.title}: {shown}", flush=True)
    print(f"\n| | This | Other | Speed ratio ({_CONFIDENCE:.0%} interval) | |\n{'|---' * 5}|")
    verdicts = [_report(case, found) for case, found in pairs.items()]
    sys.exit(0 if all(verdicts) else 1)


def _unit(case: Case) -> str:
    return {"throughput": "GB/s", "last_layer": "µs", "_repeat": "ms"}[case.method]


def _measure(python: str, case: Case) -> float:
    """With -I, neither interpreter takes the package from this checkout before its own."""
    command = [python, "-I", "-c", _LAUNCH, json.dumps(case[1:]), str(Path(__file__).parents[1])]
    figures = json.loads(subprocess.check_output(command))
    if case.method == "_repeat":
        return float(statistics.median(cpu_seconds for *_, cpu_seconds in figures)) * 1e3
    return float(figures["gb_per_second" if case.method == "throughput" else "median_us"])


def _report(case: Case, pairs: list[tuple[float, float]]) -> bool:
    """Returns False if the whole interval says slower."""
    ratios = [a / b if case.method == "throughput" else b / a for a, b in pairs]
    low, high = _median_interval(ratios)
    ours, theirs = (f"{statistics.median(s):.3g} {_unit(case)}" for s in zip(*pairs, strict=True))
    spread = f"{statistics.median(ratios):.3f} ({low:.3f} to {high:.3f})"
    verdict = "**slower**" if high < 1 else "faster" if low > 1 else "no difference shown"
    print(f"| {case.title} | {ours} | {theirs} | {spread} | {verdict} |")
    return high >= 1


def _median_interval(values: list[float]) -> tuple[float, float]:
    """The sign test's, which assumes nothing about the shape of the noise."""
    count, ordered = len(values), sorted(values)

    def confidence(dropped: int) -> float:
        return 1 - 2 * sum(math.comb(count, k) for k in range(dropped + 1)) / (1 << count)

    dropped = max(n for n in range(count // 2) if confidence(n) >= _CONFIDENCE)
    return ordered[dropped], ordered[-1 - dropped]


if __name__ == "__main__":
    main()
