"""The time to import, in a new interpreter."""

import sys

from tests.benchmarks.figures import output_of

_STATEMENTS = {
    "import": "import raycluster_sdk",
    "import Cluster": "from raycluster_sdk import Cluster",
}


async def measure(figures, _folder):
    for run in range(1 + 3 * figures.runs):
        launcher = await _time_of("import ray.autoscaler.sdk")
        for row, statement in _STATEMENTS.items():
            ours = await _time_of(statement)
            # The first import may have to compile.
            if run:
                figures.add(row, ours=ours, launcher=launcher)


async def _time_of(statement):
    script = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    return float(await output_of(sys.executable, "-c", script))
