"""Restarting one worker while a job holds the results of many small tasks."""

from raycluster_sdk import Cluster
from tests.benchmarks.figures import timed
from tests.support.clusters import changed, eventually
from tests.support.rack import Rack

ROWS = {"busy": 12_000, "busier": 120_000}
_HOLD = """
import ray, sys, time
task, held = ray.remote(lambda: 1), []
while len(held) < int(sys.argv[1]):
    held += (batch := [task.remote() for _ in range(2000)])
    ray.get(batch)
print("holding", flush=True)
time.sleep(3600)
"""


async def measure(figures, _folder):
    with Rack(2) as rack:
        config = rack.config(workers=(1,))
        async with Cluster(config) as cluster:
            await cluster.up()
            for row in ROWS:
                if row in figures.chosen:
                    await _measure(figures, row, cluster)


async def _measure(figures, row, cluster):
    job = await cluster.submit(["python", "-c", _HOLD, str(ROWS[row])])

    async def holds():
        return "holding" in (await job.logs()).splitlines()

    await eventually(holds, 900)
    config = changed(cluster.config, worker_groups={"worker": {"env": {"ROW": row}}})
    for _ in range(figures.runs):
        figures.add(row, plan=await timed(cluster.plan(config)))
    figures.add(row, up=await timed(cluster.up(config)))
    await job.stop()
