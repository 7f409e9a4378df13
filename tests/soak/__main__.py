"""`python -m tests.soak [--rounds N] [--seed N] [--provider NAME] [--fault NAME]`, as root."""

import argparse
import asyncio
import collections
import contextlib
import os
import tempfile
import time
from pathlib import Path

from tests.soak.machines import PoolSoak, SlurmSoak
from tests.soak.rounds import FAULTS, Soak
from tests.support.rack import Rack
from tests.support.slurm import Slurm


@contextlib.contextmanager
def soak_of(provider, folder, seed):
    if provider == "slurm":
        with Rack(3, shared_home=True) as rack, Slurm(rack) as slurm:
            yield SlurmSoak(slurm, folder, seed)
    else:
        with Rack(4, docker=provider == "local") as rack:
            yield (Soak if provider == "local" else PoolSoak)(rack, folder, seed)


async def main(provider, rounds, seed, only, supervised, folder):
    faults = collections.Counter()
    began = time.monotonic()
    with soak_of(provider, folder, seed) as soak:
        soak.faults = {name: n for name, n in soak.faults.items() if name in (only or FAULTS)}
        if supervised:
            soak.supervise()
        for number in range(1, rounds + 1):
            edit, fault = await soak.round(number)
            faults[fault] += 1
            where = "containers" if soak.in_containers else "bare"
            minutes = (time.monotonic() - began) / 60
            print(f"{number:4} {minutes:5.1f} min  {where:10}  {edit:10}  {fault}", flush=True)
        await soak.take_down()
    print(f"{rounds} rounds with seed {seed} converged and left nothing. Faults: {dict(faults)}")
    print(f"Ended by force, each as a plan had said: {soak.belongings.losses}")


parser = argparse.ArgumentParser()
parser.add_argument("--rounds", type=int, default=100)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--provider", choices=("local", "pool", "slurm"), default="local")
parser.add_argument("--fault", action="append", choices=FAULTS, help="strike only with these")
parser.add_argument("--supervise", action="store_true", help="give each node a supervisor")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as mounted:
    os.environ["HOME"] = home
    asyncio.run(
        main(
            arguments.provider,
            arguments.rounds,
            arguments.seed,
            arguments.fault,
            arguments.supervise,
            Path(mounted),
        )
    )
