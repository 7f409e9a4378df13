"""`python -m tests.simulation [--seeds N] [--first N]`. With `--seeds 1`, it tells the story."""

import argparse
import collections
import sys

from tests.simulation.run import run

parser = argparse.ArgumentParser()
parser.add_argument("--seeds", type=int, default=10_000)
parser.add_argument("--first", type=int, default=0)
arguments = parser.parse_args()
failures = collections.defaultdict(list)
for seed in range(arguments.first, arguments.first + arguments.seeds):
    site = run(seed)
    if arguments.seeds == 1:
        print(*site.story, sep="\n")
    for rule, what in site.rules.broken.items():
        failures[site.kind, rule].append(seed)
        print(f"seed {seed}, {site.kind}, {rule}: {what[:300]}", flush=True)
for (kind, rule), seeds in sorted(failures.items()):
    print(f"{kind}, {rule}: broken by {len(seeds)}")
print(f"{len(set().union(*failures.values()))} of {arguments.seeds} seeds broke a rule")
sys.exit(bool(failures))
