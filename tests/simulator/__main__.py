import argparse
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
    parser.add_argument("--failures", type=int, default=1, help="stop after so many")
    options = parser.parse_args()
    build.load(build.library(options.mutation))
    from simulator import runner  # only now may kvxferd be imported

    seeds = range(options.first, options.first + options.seeds)
    return 0 if runner.run(seeds, len(seeds) == 1, options.digests, options.failures) else 1


sys.exit(main())
