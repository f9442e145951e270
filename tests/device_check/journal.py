"""What became of each test of a file, as lines of JSON. A test's last line counts."""

import json
from pathlib import Path
from typing import NamedTuple

NOT_RUN, RUNNING = "not run", "running"
PASSED, SKIPPED, FAILED = "passed", "skipped", "failed"
HARDWARE = "hardware: "  # starts the reason of a skip that depends on the machine's devices


class Entry(NamedTuple):
    state: str
    text: str


def note(path: Path, test: str, state: str, text: str = "") -> None:
    with path.open("a") as file:
        print(json.dumps([test, state, text]), file=file)


def read(path: Path) -> dict[str, Entry]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {test: Entry(*entry) for test, *entry in map(json.loads, lines)}
