"""Injects faults into real daemons and engines under verified load. Exits with 1 on a violation."""

import argparse
import asyncio
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from chaos.network import isolate


def main():
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--transfers", type=int, default=100_000, help="verified ones")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--only", nargs="+", default=[], metavar="FAULT", help="such as flip_kv")
    parser.add_argument("--details", action="store_true", help="count failures by their detail")
    parser.add_argument("--sabotage", action="store_true", help="show that the checks can fail")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    isolate()
    from chaos.faults import WEIGHTS  # these load libraries that may start threads
    from chaos.run import Run

    if not set(options.only) <= WEIGHTS.keys():
        parser.error(f"the faults are {', '.join(WEIGHTS)}")
    weights = {kind: WEIGHTS[kind] for kind in options.only or WEIGHTS}
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="kvxferd-") as folder:
        run = Run(Path(folder), random.Random(options.seed), options.sabotage)
        asyncio.run(run.run(weights, options.faults, options.transfers))
    print(f"{run.tally.summary(options.details)}, in {time.monotonic() - began:.0f} s")
    sys.exit(bool(run.tally.violations))


if __name__ == "__main__":
    main()
