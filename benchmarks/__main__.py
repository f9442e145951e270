"""Runs every contender in turn, round after round, and reports the ratios."""

import argparse
import json
import socket
import subprocess
import sys
from pathlib import Path

from benchmarks import compression, contenders, direct, report

# Tables that can be run alone, and how the names of their launches start.
_ALONE = {
    "cluster": (report.cluster_table, "cluster"),
    "compression": (compression.table, "compression"),
    "direct": (direct.table, "direct"),
    "stretch": (
        report.stretch_table,
        "tcp_32k/kvxferd,tcp_32k/NIXL,tcp_4k/kvxferd,tcp_4k/NIXL,shm_32k/kvxferd,shm_32k/C,"
        "reno,layer/scraped,layer/NIXL",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument(
        "--only",
        default="",
        metavar="A,B",
        help=f"a table ({', '.join(_ALONE)}), or how launches' names start, which gives no table",
    )
    options = parser.parse_args()
    if any(map(_is_up, {name for _, name in socket.if_nameindex()} - {"lo"})):
        sys.exit("Mooncake listens on every address: use `make bench`, which leaves only loopback")

    options.out.mkdir(parents=True, exist_ok=True)
    limits = options.out / "limits"
    source = Path(__file__).with_name("limits.c")
    if subprocess.call(["cc", "-O3", "-march=native", "-o", limits, source, "-lisal"]):
        sys.exit("the C program needs ISA-L; on Debian: apt-get install libisal-dev libibverbs1")

    table, starts = _ALONE.get(options.only, (None, options.only))
    only = tuple(starts.split(","))
    launches = {k: v for k, v in contenders.launches(limits).items() if k.startswith(only)}
    if not launches:
        parser.error(f"no launch starts with {options.only}; see benchmarks/contenders.py")
    results: report.Results = {name: [] for name in launches}
    for round in range(options.rounds):
        for name in launches if round % 2 == 0 else reversed(launches):
            results[name].append(figures := launches[name]())
            shown = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
            print(f"round {round + 1}/{options.rounds}  {name}: {shown}", flush=True)
        (options.out / "results.json").write_text(json.dumps(results, indent=1))
    if table is not None:
        print(f"\n{table(results)}")
    elif not options.only:
        print(f"\n{report.table(results)}\n\n{report.stretch_table(results)}")
        print(f"\n{report.staging_table(results)}")
        print(f"\n{report.sizing_table(results)}")
        print(f"\n{report.recovery_table(results)}")
        print(f"\n{report.cluster_table(results)}")
        print(f"\n{direct.table(results)}")
        print(f"\n{compression.table(results)}")
        report.plot(results, options.out / "performance.png")
        print(f"\nThe figures and the plot are in {options.out}.")


def _is_up(interface: str) -> bool:
    return bool(subprocess.check_output(["ip", "link", "show", "up", "dev", interface]))


if __name__ == "__main__":
    main()
