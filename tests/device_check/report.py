"""The check's one report, in Markdown."""

from collections import Counter
from collections.abc import Sequence

from device_check.journal import FAILED, NOT_RUN, PASSED, SKIPPED
from device_check.parts import Part

_STATES = (PASSED, FAILED, SKIPPED, NOT_RUN)
_TEXT_MAX = 12_000
_SHOWN = ("machine", "benchmark", "direct path")


def passed(parts: Sequence[Part]) -> bool:
    return all(part.state in (PASSED, SKIPPED) for part in parts) and _counts(parts)[PASSED] > 0


def verdict(parts: Sequence[Part], device: str, seconds: float) -> str:
    where = "the test device, which proves nothing about hardware" if device == "test" else device
    counts = _counts(parts)
    tests = ", ".join(f"{counts[state]} {state}" for state in _STATES)
    word = "PASSED" if passed(parts) else "FAILED"
    return f"{word} on {where}. Tests: {tests}. It took {seconds:.0f} s."


def render(parts: Sequence[Part], summary: str) -> str:
    lines = ["# kvxferd device check, format 1", "", summary, ""]
    lines += [f"| Part | Result | Seconds | Tests {' | '.join(_STATES)} |", "|---" * 7 + "|"]
    for part in parts:
        counts = _counts([part])
        cells = " | ".join(str(counts[state] or "") for state in _STATES)
        lines.append(f"| {part.name} | {part.state} | {part.seconds:.0f} | {cells} |")
    for part in parts:
        if part.output and (part.name in _SHOWN or part.state != PASSED):
            lines += ["", f"## {part.name}: {part.state}", "", _quoted(part.output)]
    tests = [pair for part in parts for pair in part.tests.items()]
    for test, (state, text) in tests:
        if state == FAILED:
            lines += ["", f"## Failed: `{test}`", "", _quoted(text)]
    for wanted in (NOT_RUN, SKIPPED, PASSED):
        if found := [f"{test}  {text}".strip() for test, (state, text) in tests if state == wanted]:
            lines += ["", f"## Tests {wanted}", "", *(f"    {line}" for line in found)]
    return "\n".join(lines) + "\n"


def _counts(parts: Sequence[Part]) -> Counter[str]:
    return Counter(entry.state for part in parts for entry in part.tests.values())


def _quoted(text: str) -> str:
    if len(text := text.strip()) > _TEXT_MAX:
        text = f"{text[: _TEXT_MAX // 2]}\n[...]\n{text[-_TEXT_MAX // 2 :]}"
    return "\n".join(f"    {line}".rstrip() for line in text.splitlines())
