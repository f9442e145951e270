"""The rows of a table of targets, and a command that prints them."""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

HEAD = ("| | kvxferd | Against | Ratio (range) | Target | |", "|---|---|---|---|---|---|")


@dataclass(frozen=True)
class Series:
    label: str
    values: list[float]
    unit: str

    def __str__(self) -> str:
        value = statistics.median(self.values)
        figure = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
        return f"{self.label} {figure} {self.unit}".strip()


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def row(what: str, ours: Series, theirs: Series, low: float = 0, high: float = 0) -> str:
    ratios = [a / b for a, b in zip(ours.values, theirs.values, strict=True)]
    ratio = statistics.median(ratios)
    target = f"at least {low:g}" if low else f"at most {high:g}" if high else ""
    outcome = verdict(low <= ratio <= (high or ratio)) if target else ""
    spread = f"{ratio:.3g} ({min(ratios):.3g} to {max(ratios):.3g})"
    return f"| {what} | {ours} | {theirs} | {spread} | {target} | {outcome} |"


def print_parts(about: str, parts: Mapping[str, Callable[[Path, int], Iterable[str]]]) -> None:
    """A benchmark's `main`. Each part gets an empty folder and the number of rounds."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    print(*HEAD, sep="\n")
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory(prefix="kvxferd-") as folder:
            for line in parts[name](Path(folder), options.rounds):
                print(line, flush=True)
