"""Run by an installed package: `drive.py up|use|down CONFIG`. Prints what it saw, as JSON."""

import asyncio
import importlib.util
import json
import sys

import raycluster_sdk
from raycluster_sdk import Cluster, ClusterConfig


async def use(cluster):
    plan = await cluster.plan()
    job = await cluster.submit("cat greeting", working_dir="job")
    return {
        "package": raycluster_sdk.__file__,
        "python": "{}.{}".format(*sys.version_info),
        "has_ray": importlib.util.find_spec("ray") is not None,
        "actions": [action.kind for action in plan.actions],
        "hostname": (await cluster.run("hostname")).stdout,
        "job": (await job.wait()).status,
        "logs": await job.logs(),
    }


async def main(verb, path):
    async with Cluster(ClusterConfig.from_yaml(path)) as cluster:
        if verb == "use":
            return await use(cluster)
        result = await (cluster.up() if verb == "up" else cluster.down())
        return [action.kind for action in result.plan.actions]


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(*sys.argv[1:]))))
