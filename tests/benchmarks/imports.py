"""The time to import, in a new interpreter."""

import compileall
import sys

import raycluster_sdk
from tests.benchmarks.figures import output_of

_STATEMENTS = {
    "import": "import raycluster_sdk",
    "import Cluster": "from raycluster_sdk import Cluster",
}


async def measure(figures, _folder):
    # As an installer does. Ray's own files were compiled when it was installed.
    compileall.compile_dir(raycluster_sdk.__path__[0], quiet=1)
    for run in range(1 + 3 * figures.runs):
        launcher = await _time_of("import ray.autoscaler.sdk")
        for row, statement in _STATEMENTS.items():
            ours = await _time_of(statement)
            # The first import reads from the disk.
            if run:
                figures.add(row, ours=ours, launcher=launcher)


async def _time_of(statement):
    script = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    return float(await output_of(sys.executable, "-c", script))
