import argparse
import os
import sys

from simulator import build


def main():
    parser = argparse.ArgumentParser(
        prog="simulator", description="With one seed, prints all its events."
    )
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--mutation", choices=build.MUTATIONS, help="break the product this way")
    parser.add_argument("--digests", action="store_true", help="print a hash of each seed's events")
    parser.add_argument("--failures", type=int, default=0, help="stop after so many; 0 goes on")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes")
    parser.add_argument("--hang-seconds", type=float, default=60, help="the most that a seed takes")
    options = parser.parse_args()
    if min(options.seeds, options.jobs, options.hang_seconds) <= 0:
        parser.error("--seeds, --jobs and --hang-seconds must be above 0")
    build.load(options.mutation)
    from simulator import runner  # only now may kvxferd be imported

    return 0 if runner.run(options) else 1


sys.exit(main())
