"""Prints the figures that docs/sglang.md lists."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from support.private_network import private_network

from benchmarks.rows import Series, print_parts, row, verdict
from benchmarks.sglang import answers, pairs, speed


def _speed_rows(folder: Path, rounds: int) -> Iterator[str]:
    found = speed.compare(folder, rounds)

    def series(figure: str, unit: str = "ms") -> list[Series]:
        scale, labels = 1e3 if unit == "ms" else 1, {pairs.OURS: "", pairs.MOONCAKE: "Mooncake"}
        return [Series(labels[b], [v * scale for v in found[figure][b]], unit) for b in labels]

    ours, theirs = series("hand-off")
    yield row("Slow link: prefill's end to decode's first step", ours, theirs, high=0.2)
    link, prefill = (series(figure)[0].values for figure in ("link", "prefill"))
    yield row("The link", Series("", link, "ms"), Series("prefill's pass", prefill, "ms"))
    for what, figure in (("first token", "first"), ("between tokens", "between")):
        ours, theirs = series(figure)
        yield row(f"Loopback: {what}", ours, theirs, high=1)
    ours, theirs = series("requests", "/s")
    yield row("Loopback: requests", ours, theirs, low=1)


def _hook_rows(folder: Path, rounds: int) -> Iterator[str]:
    found = speed.hooks(folder)
    polls = Series("", [step.pop("poll") / 1e6 for step in found], "ms")
    steps = Series("", [sum(step.values()) / 1e6 for step in found], "ms")
    result = verdict(statistics.median(steps.values) < 1)
    yield f"| Inside the hooks, a prefill step | {steps} | | | under 1 | {result} |"
    for name in found[-1]:
        part = Series("", [step.get(name, 0) / 1e6 for step in found], "ms")
        yield f"| Of that, in `{name}` | {part} | | | | |"
    yield f"| One poll of a request | {polls} | | | | |"


def _answer_rows(folder: Path, rounds: int) -> Iterator[str]:
    outcome = answers.mixed(folder)
    met = outcome.answers.keys() == {"equal"}
    yield _outcome_row("mixed requests, against one server", outcome, "all equal", met)


def _fault_rows(folder: Path, rounds: int) -> Iterator[str]:
    outcome = answers.with_faults(folder)
    met = outcome.answers["equal"] > outcome.answers["failed"] and not outcome.answers["wrong"]
    yield _outcome_row(
        f"requests with aborts and {outcome.kills} kills", outcome, "none wrong", met
    )


def _outcome_row(what: str, outcome: answers.Outcome, target: str, met: bool) -> str:
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(outcome.answers.items()))
    total, held = outcome.answers.total(), outcome.used_tokens
    result = verdict(met and not held)
    return f"| {total} {what} | {counts}, {held} held | | | {target}, no page held | {result} |"


def main() -> None:
    parts = {
        "speed": _speed_rows,
        "hooks": _hook_rows,
        "answers": _answer_rows,
        "faults": _fault_rows,
    }
    with private_network():
        print_parts(__doc__, parts)


if __name__ == "__main__":
    main()
