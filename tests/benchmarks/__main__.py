"""Measure the chosen rows, and print them as Markdown. Progress goes to standard error."""

import argparse
import asyncio
import os
import tempfile
from pathlib import Path

from tests.benchmarks import (
    busy,
    copying,
    door,
    far_away,
    imports,
    jobs,
    life_cycle,
    scale,
    supervising,
)
from tests.benchmarks.figures import Figures
from tests.benchmarks.report import report

SCENES = {
    **dict.fromkeys(life_cycle.ROWS, life_cycle.measure),
    "small-files": copying.small_files,
    "big-file": copying.big_file,
    "touch": copying.touched_files,
    "bytes": far_away.bytes_to_five_hosts,
    "fan-out": far_away.fan_out,
    "fast-link": far_away.fast_link,
    "round-trips": far_away.round_trips,
    **dict.fromkeys(jobs.ROWS, jobs.measure),
    **dict.fromkeys(busy.ROWS, busy.measure),
    "supervisor": supervising.measure,
    "door": door.measure,
    "plans": scale.large_plans,
    "import": imports.measure,
    "fake": scale.fake_nodes,
    "hosts": scale.real_hosts,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help=f"any of {', '.join(SCENES)}; by default all but door"
    )
    parser.add_argument("--runs", type=int, default=3, help="the runs behind each median")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in SCENES]:
        parser.error(f"there is no row {unknown[0]}; there are {', '.join(SCENES)}")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    figures = Figures(options.rows or [x for x in SCENES if x != "door"], options.runs)
    for name in [name for name in os.environ if name.startswith(("RAY_", "SSH_AUTH_SOCK"))]:
        del os.environ[name]
    try:
        for scene in dict.fromkeys(SCENES[name] for name in figures.chosen):
            with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
                os.environ["HOME"] = folder
                asyncio.run(scene(figures, Path(folder)))
    finally:
        print(report(figures))


if __name__ == "__main__":
    main()
