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
    parser.add_argument("--mooncake", action="store_true", help="as the transport of every route")
    parser.add_argument("--direct", choices=["nixl", "mooncake"], help="for every route")
    parser.add_argument("--fleet", type=int, metavar="N", help="eight nodes, N transfers a phase")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ["UCX_TLS"], os.environ["UCX_NET_DEVICES"] = "tcp", "eth0"
    isolate()
    from chaos.faults import MOONCAKE_WEIGHTS, WEIGHTS  # these may load libraries with threads
    from chaos.fleet import FleetRun
    from chaos.run import FaultRun

    known = WEIGHTS | (MOONCAKE_WEIGHTS if options.mooncake else {})
    if not set(options.only) <= known.keys():
        parser.error(f"the faults are {', '.join(known)}")
    weights = {kind: known[kind] for kind in options.only or known}
    transport = "mooncake" if options.mooncake else options.direct and f"direct-{options.direct}"
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="kvxferd-") as folder:
        common = Path(folder), random.Random(options.seed), transport
        if options.fleet:
            run = FleetRun(*common, options.fleet)
        else:
            run = FaultRun(*common, options.sabotage, weights, options.faults, options.transfers)
        asyncio.run(run.run())
    print(f"{run.tally.summary(options.details)}, in {time.monotonic() - began:.0f} s")
    sys.exit(bool(run.tally.violations))


if __name__ == "__main__":
    main()
