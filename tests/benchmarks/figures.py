"""Taking measurements, and keeping them."""

import asyncio
import collections
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

_PROJECT = Path(__file__).parents[2]
_TICK_S = 0.005


class Figures:
    """Samples by row and column."""

    def __init__(self, chosen, runs):
        self.chosen, self.runs = chosen, runs
        self.load = os.getloadavg()[0]
        self.began = time.monotonic()
        self._samples = collections.defaultdict(list)

    def add(self, row, **columns):
        for column, value in columns.items():
            self._samples[row, column].append(value)
        print(row, *(f"{name}={value:.4g}" for name, value in columns.items()), file=sys.stderr)

    def median(self, row, column):
        samples = self._samples.get((row, column))
        return statistics.median(samples) if samples else None

    def worst(self, row, column):
        return max(self._samples.get((row, column), ()), default=None)


def in_turn(run, *contenders):
    """Someone else goes first in each run."""
    first = run % len(contenders)
    return contenders[first:] + contenders[:first]


async def timed(work):
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


@contextlib.asynccontextmanager
async def loop_watch():
    """Gives a dict whose `hold` is the longest that a timer had to wait for the event loop.

    The wait for a free core is left out, since the hosts' work runs on this machine too.
    """
    seen = {"hold": 0}

    async def tick():
        while True:
            queued, due = _wait_for_a_core(), time.perf_counter() + _TICK_S
            await asyncio.sleep(_TICK_S)
            late = time.perf_counter() - due
            seen["hold"] = max(seen["hold"], late - (_wait_for_a_core() - queued))

    task = asyncio.create_task(tick())
    await asyncio.sleep(0)
    try:
        yield seen
        # Lets the timer notice a hold at the very end.
        await asyncio.sleep(_TICK_S)
    finally:
        task.cancel()


def _wait_for_a_core():
    return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9


def peak_megabytes():
    """Unlike `getrusage`, this does not count what the parent process held."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


async def output_of(*argv):
    process = await asyncio.create_subprocess_exec(
        *map(str, argv), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, cwd=_PROJECT
    )
    output, _ = await process.communicate()
    if process.returncode:
        raise RuntimeError(f"{argv[:4]} failed with status {process.returncode}")
    return output.decode()


async def probe(name, **arguments):
    """Call a function of probes.py in a process of its own."""
    argv = (sys.executable, "-m", "tests.benchmarks.probes", name, json.dumps(arguments))
    return json.loads(await output_of(*argv))
