"""A Ray Tune run on this machine whose trials make the cluster grow, and whose end shrinks it."""

import asyncio

from raycluster_sdk import Cluster, ClusterConfig
from raycluster_sdk.events import Scaled

SEARCH = """
import tempfile
from ray import tune

def objective(config):
    tune.report({"loss": (config["x"] - 3) ** 2})

with tempfile.TemporaryDirectory() as storage:  # across machines, this must be shared
    results = tune.Tuner(
        objective,
        param_space={"x": tune.grid_search([1, 3, 6])},
        tune_config=tune.TuneConfig(metric="loss", mode="min", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=storage, verbose=0),
    ).fit()
    print("best:", results.get_best_result().config)
"""

CONFIG = ClusterConfig.local(
    "tune-autoscale",
    workers=0,
    max_workers=2,
    idle_timeout_minutes=0.05,
    # With no CPU on the head, every trial waits for a worker.
    ray={"head_start_params": {"num-cpus": 0}, "worker_start_params": {"num-cpus": 1}},
    # Ray reports its demand every second, instead of every five.
    env={"AUTOSCALER_UPDATE_INTERVAL_S": "1"},
)


async def main(config: ClusterConfig = CONFIG) -> None:
    async with Cluster(config) as cluster:
        try:
            await cluster.up()
            events = cluster.events()
            async with cluster.autoscale(interval=0.5):
                job = await cluster.submit(["python", "-c", SEARCH])
                result, logs = await job.wait(), await job.logs()
                if not result.ok:
                    raise SystemExit(logs)
                async for event in events:
                    if isinstance(event, Scaled):
                        print(f"workers: {event.before} -> {event.after}")
                        if event.after == 0:
                            break
            print(*(line for line in logs.splitlines() if line.startswith("best:")))
        finally:
            await cluster.down()


if __name__ == "__main__":
    asyncio.run(main())
