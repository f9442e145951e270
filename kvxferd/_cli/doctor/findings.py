"""What a check has found."""

from typing import NamedTuple


class Finding(NamedTuple):
    verdict: str
    text: str
    fix: str = ""


def fine(text: str) -> Finding:
    return Finding("ok", text)


def warning(text: object, fix: str) -> Finding:
    """It works, but is slow or will stop working."""
    return Finding("warn", str(text), fix)


def failure(text: object, fix: str) -> Finding:
    return Finding("FAIL", str(text), fix)
