"""Judges the transfers that have failed lately on a daemon."""

from collections import Counter
from collections.abc import Iterator

from kvxferd._cli.doctor.findings import Finding, failure, fine, warning
from kvxferd._cli.operator.advice import fix_for, summary
from kvxferd._core.protocol.overview import RECENT_SECONDS, RecentFailure

_ROUTINE = ("cancelled", "pool_full")
_LATELY = f"in the last {RECENT_SECONDS // 60} minutes"


def examine(failures: list[RecentFailure] | None, where: str = "") -> Iterator[Finding]:
    """A check fails if most transfers did, and none has succeeded since."""
    if failures is None:
        yield warning("the daemon keeps no record of failures", "Upgrade it, or read its log.")
        return
    if not failures:
        yield fine(f"no transfer has failed{where} {_LATELY}")
    totals: Counter[str] = Counter()
    for found in failures:
        totals[found.direction] += 0 if _is_routine(found) else found.count
    for found in failures:
        text = f"{_LATELY}{where}, {summary(found)}: {found.detail}"
        if _is_routine(found):
            yield warning(text, fix_for(found)) if found.count > found.successes else fine(text)
        elif totals[found.direction] > found.successes and not found.succeeded_since:
            yield failure(text, fix_for(found))
        else:
            yield warning(text, fix_for(found))


def _is_routine(found: RecentFailure) -> bool:
    return found.reason in _ROUTINE or (found.direction, found.reason) == ("load", "evicted")
