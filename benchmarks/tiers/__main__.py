"""Prints the figures on the prefix pool's tiers and index that docs/performance.md lists."""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

from serving.processes import ENVIRONMENT

from benchmarks.rows import HEAD

_PARTS = ("disk", "restart", "index", "conversation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=_PARTS, nargs="+", default=_PARTS)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    options = parser.parse_args()
    print(*HEAD, sep="\n")
    for name in options.only:
        if name == "conversation":
            os.environ.update(ENVIRONMENT)  # before anything imports vLLM
        part = importlib.import_module(f"benchmarks.tiers.{name}")
        with tempfile.TemporaryDirectory(prefix="kvxferd-", dir=options.folder) as folder:
            for line in part.rows(Path(folder).resolve(), options.rounds):
                print(line, flush=True)


if __name__ == "__main__":
    main()
