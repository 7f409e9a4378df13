"""`python -m tests.simulation [--seeds N] [--first N] [--jobs N]`. One seed tells its story."""

import argparse
import collections
import multiprocessing
import os
import sys

from tests.simulation.run import run


def verdict(seed):
    site = run(seed)
    return seed, site.kind, site.rules.broken


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if arguments.seeds == 1:
        print(*run(arguments.first).story, sep="\n")
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    failures = collections.defaultdict(list)
    with multiprocessing.Pool(min(arguments.jobs, len(seeds))) as processes:
        for seed, kind, broken in processes.imap(verdict, seeds):
            for rule, what in broken.items():
                failures[kind, rule].append(seed)
                print(f"seed {seed}, {kind}, {rule}: {what[:300]}", flush=True)
            if seed % 500 == 499:
                print(f"through seed {seed}", flush=True)
    for (kind, rule), found in sorted(failures.items()):
        print(f"{kind}, {rule}: broken by {len(found)}")
    print(f"{len(set().union(*failures.values()))} of {arguments.seeds} seeds broke a rule")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
