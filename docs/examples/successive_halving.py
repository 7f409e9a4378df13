"""A scheduler that owns a cluster: it halves its trials at each rung, and its workers with them.

The best checkpoint is downloaded to best.json in the working directory.
"""

import asyncio
import json
import math
from pathlib import Path

from raycluster_sdk import Cluster, ClusterConfig

LEARNING_RATES = [0.001, 0.02, 0.2, 1.1]
TRIALS_PER_WORKER = 2
FIRST_RUNG_STEPS = 4

# Gradient descent on (weight - 3) ** 2. The training runs on a worker. The driver, and with it
# the checkpoint, stays on the head, so workers can come and go between rungs.
TRIAL = """
import json, pathlib, sys, ray

@ray.remote(num_cpus=1)
def train(state, until):
    for _ in range(state["steps"], until):
        state["weight"] -= state["rate"] * 2 * (state["weight"] - 3)
    return {**state, "steps": until, "loss": (state["weight"] - 3) ** 2}

path, rate, until = pathlib.Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
state = json.loads(path.read_text()) if path.exists() else {"rate": rate, "weight": 0, "steps": 0}
state = ray.get(train.remote(state, until))
path.write_text(json.dumps(state))
print("loss:", state["loss"])
"""

CONFIG = ClusterConfig.local(
    "successive-halving",
    workers=0,
    max_workers=2,
    ray={
        "head_start_params": {"num-cpus": 0},
        "worker_start_params": {"num-cpus": TRIALS_PER_WORKER},
    },
)


async def run_trial(cluster: Cluster, folder: str, rate: float, steps: int) -> float:
    """Train up to `steps`, and return the loss. A trial that fails comes last."""
    command = ["python", "-c", TRIAL, f"{folder}/{rate}.json", str(rate), str(steps)]
    job = await cluster.submit(command, job_id=f"rate-{rate}-steps-{steps}")
    if not (await job.wait()).ok:
        return math.inf
    lines = (await job.logs()).splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("loss:"))


async def search(cluster: Cluster, folder: str) -> float:
    rates, steps = LEARNING_RATES, FIRST_RUNG_STEPS
    while len(rates) > 1:
        workers = math.ceil(len(rates) / TRIALS_PER_WORKER)
        await cluster.scale(workers)
        losses = await asyncio.gather(*(run_trial(cluster, folder, rate, steps) for rate in rates))
        print(f"{len(rates)} trials, {steps} steps, {workers} workers: best loss {min(losses):.4f}")
        ranked = sorted(zip(losses, rates, strict=True))
        rates, steps = [rate for _, rate in ranked[: len(rates) // 2]], steps * 2
    return rates[0]


async def main() -> None:
    async with Cluster(CONFIG) as cluster:
        try:
            await cluster.up()
            folder = (await cluster.run(["mktemp", "-d"])).stdout.strip()
            try:
                best = await search(cluster, folder)
                await cluster.download(f"{folder}/{best}.json", "best.json")
            finally:
                await cluster.run(["rm", "-r", folder])
        finally:
            await cluster.down()
    print("best:", json.loads(Path("best.json").read_text()))


if __name__ == "__main__":
    asyncio.run(main())
