"""Prints the figures on serving that docs/performance.md lists."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rows import Series, print_parts, row, verdict
from benchmarks.serving import handoff, hooks, load, prefill, routers


def _ms(label: str, seconds: list[float]) -> Series:
    return Series(label, [value * 1e3 for value in seconds], "ms")


def _load_rows(folder: Path, rounds: int) -> Iterator[str]:
    found = load.measure(folder, rounds)

    def rows(what: str, link: str, key: str, unit: str, **target: float) -> Iterator[str]:
        series = {
            who: Series(who, [result[key] for result in results], unit)
            for (on, who), results in found.items()
            if on == link
        }
        yield row(what, series[load.OURS], series[load.NIXL], **target)
        yield row("", series[load.OURS_IN_TURN], series[load.NIXL], **target)
        if load.SPINNING_NIXL in series:
            yield row("", series[load.OURS], series[load.SPINNING_NIXL])

    yield from rows("Loopback: first token", "fast", "mean_ttft_ms", "ms", high=1)
    yield from rows("Loopback: between tokens", "fast", "mean_tpot_ms", "ms", high=1)
    yield from rows("Loopback: requests", "fast", "request_throughput", "/s", low=1)
    yield from rows("Slow link: first token", "slow", "median_ttft_ms", "ms", high=0.75)


def _prefill_rows(folder: Path, rounds: int) -> Iterator[str]:
    found = {name: _ms(name, each) for name, each in prefill.measure(folder, rounds).items()}
    yield row("Prefill beside its transfer", found[prefill.OURS], found[prefill.ALONE], high=1.03)
    yield row("", found[prefill.OURS], found[prefill.BESIDE_DECODE])


def _handoff_rows(folder: Path, rounds: int) -> Iterator[str]:
    found = handoff.measure(folder, rounds)
    ours = _ms("", found["together"])
    yield row("Prefill's end to the first token", ours, _ms("NIXL", found["NIXL"]), high=0.2)
    yield row("The same", ours, _ms("called in turn", found["in turn"]), high=0.2)
    yield row("The same", ours, _ms("the link's own time", found["wire"]))


def _hook_rows(folder: Path, rounds: int) -> Iterator[str]:
    found = hooks.measure(folder, rounds)
    for kind, what, most in (("prefill", "a prefill step", 1), ("idle", "nothing to move", 0.1)):
        series = _ms("", found[kind])
        outcome = verdict(statistics.median(series.values) < most)
        yield f"| Inside the hooks, {what} | {series} | | | under {most} | {outcome} |"


def _router_rows(folder: Path, rounds: int) -> Iterator[str]:
    found = routers.measure(folder, rounds)

    def added(way: str, label: str = "") -> Series:
        return _ms(label, [a - b for a, b in zip(found[way], found["direct"], strict=True)])

    for kind in ("together", "in turn"):
        theirs = added(f"proxy {kind}", f"vLLM's proxy ({kind})")
        yield row("Router's added time to the first token", added("router"), theirs, high=0.5)
    yield f"| That first token with no router | {_ms('', found['direct'])} | | | | |"


def main() -> None:
    parts = {
        "load": _load_rows,
        "prefill": _prefill_rows,
        "handoff": _handoff_rows,
        "hooks": _hook_rows,
        "router": _router_rows,
    }
    print_parts(__doc__, parts)


if __name__ == "__main__":
    main()
