"""Prints the figures that docs/sglang.md lists."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from support.private_network import private_network  # type: ignore[import-not-found]

from benchmarks.rows import HEAD, Series, row
from benchmarks.sglang import answers, pairs, speed


def _speed_rows(folder: Path, rounds: int) -> Iterator[str]:
    found = speed.compare(folder, rounds)

    def series(figure: str, unit: str = "ms") -> list[Series]:
        scale, labels = 1e3 if unit == "ms" else 1, {pairs.OURS: "", pairs.MOONCAKE: "Mooncake"}
        return [Series(labels[b], [v * scale for v in found[figure][b]], unit) for b in labels]

    ours, theirs = series("hand-off")
    yield row("Slow link: prefill's end to decode's first step", ours, theirs, high=0.2)
    yield row("", ours, Series("the link's own time", series("link")[0].values, "ms"))
    for what, figure in (("first token", "first"), ("between tokens", "between")):
        ours, theirs = series(figure)
        yield row(f"Loopback: {what}", ours, theirs, high=1)
    ours, theirs = series("requests", "/s")
    yield row("Loopback: requests", ours, theirs, low=1)


def _hook_rows(folder: Path, rounds: int) -> Iterator[str]:
    found = speed.hooks(folder)
    polls = Series("", [step.pop("poll") / 1e6 for step in found], "ms")
    steps = Series("", [sum(step.values()) / 1e6 for step in found], "ms")
    verdict = _verdict(statistics.median(steps.values) < 1)
    yield f"| Inside the hooks, a prefill step | {steps} | | | under 1 | {verdict} |"
    for name in found[-1]:
        part = Series("", [step.get(name, 0) / 1e6 for step in found], "ms")
        yield f"| Of that, in `{name}` | {part} | | | | |"
    yield f"| One poll of a request | {polls} | | | | |"


def _answer_rows(folder: Path, rounds: int) -> Iterator[str]:
    for outcome in answers.measure(folder):
        found, total = outcome.answers, outcome.answers.total()
        counts = ", ".join(f"{count} {kind}" for kind, count in sorted(found.items()))
        if outcome.kills:
            what, target = f"{total} requests with aborts and {outcome.kills} kills", "none wrong"
            met = found["equal"] > 0 and not found["wrong"]
        else:
            what, target = f"{total} mixed requests, against one server", "all equal"
            met = found["equal"] == total
        verdict = _verdict(met and not outcome.used_tokens)
        held = f"{outcome.used_tokens} pages held"
        yield f"| {what} | {counts}, {held} | | | {target}, none held | {verdict} |"


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def main() -> None:
    parts = {"speed": _speed_rows, "hooks": _hook_rows, "answers": _answer_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    print(*HEAD, sep="\n")
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory(prefix="kvxferd-") as folder, private_network():
            for line in parts[name](Path(folder), options.rounds):
                print(line, flush=True)


if __name__ == "__main__":
    main()
