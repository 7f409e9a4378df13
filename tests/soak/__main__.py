"""`python -m tests.soak [--rounds N] [--seed N]`, as root."""

import argparse
import asyncio
import collections
import os
import tempfile
import time
from pathlib import Path

from tests.soak.rounds import Soak
from tests.support.rack import Rack


async def main(rounds, seed, folder):
    faults = collections.Counter()
    began = time.monotonic()
    with Rack(4, docker=True) as rack:
        soak = Soak(rack, folder, seed)
        for number in range(1, rounds + 1):
            edit, fault = await soak.round(number)
            faults[fault] += 1
            where = "containers" if soak.in_containers else "bare"
            minutes = (time.monotonic() - began) / 60
            print(f"{number:4} {minutes:5.1f} min  {where:10}  {edit:10}  {fault}", flush=True)
        await soak.take_down()
    print(f"{rounds} rounds with seed {seed} converged and left nothing. Faults: {dict(faults)}")
    print(f"Lost, each as a plan had said: {soak.belongings.losses}")


parser = argparse.ArgumentParser()
parser.add_argument("--rounds", type=int, default=100)
parser.add_argument("--seed", type=int, default=1)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as mounted:
    os.environ["HOME"] = home
    asyncio.run(main(arguments.rounds, arguments.seed, Path(mounted)))
