"""A row of a table of targets."""

import statistics
from dataclasses import dataclass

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


def row(what: str, ours: Series, theirs: Series, low: float = 0, high: float = 0) -> str:
    ratios = [a / b for a, b in zip(ours.values, theirs.values, strict=True)]
    ratio = statistics.median(ratios)
    target = f"at least {low:g}" if low else f"at most {high:g}" if high else ""
    verdict = "" if not target else "met" if low <= ratio <= (high or ratio) else "**missed**"
    spread = f"{ratio:.3g} ({min(ratios):.3g} to {max(ratios):.3g})"
    return f"| {what} | {ours} | {theirs} | {spread} | {target} | {verdict} |"
