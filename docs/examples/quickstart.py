"""A real Ray cluster on this machine: start it, run a job, change it, take it down."""

import asyncio

import attrs

from raycluster_sdk import Cluster, ClusterConfig

JOB = """
import os, ray

@ray.remote(num_cpus=0)
def greet():
    return f"{os.environ['GREETING']} from {ray.util.get_node_ip_address()}"

ray.init(logging_level="ERROR")
for node in ray.nodes():
    if node["Alive"]:
        there = {f"node:{node['NodeManagerAddress']}": 0.01}
        print(ray.get(greet.options(resources=there).remote()))
"""


async def main() -> None:
    # For your own hosts: ClusterConfig.from_yaml("cluster.yaml")
    config = ClusterConfig.local("quickstart", workers=2, env={"GREETING": "hello"})
    async with Cluster(config) as cluster:
        try:
            print(await cluster.plan())
            print(await cluster.up())

            job = await cluster.submit(["python", "-c", JOB])
            result = await job.wait()
            print(*(line for line in (await job.logs()).splitlines() if "hello" in line), sep="\n")
            assert result.ok, result.message

            # Only the workers are concerned, so the head is left alone.
            changed = attrs.evolve(config, worker_groups={"worker": {"resources": {"slots": 4}}})
            plan = await cluster.plan(changed)
            print(plan)
            print(await cluster.apply(plan))
            print(await cluster.plan())
            print(await cluster.status())
        finally:
            print(await cluster.down())


if __name__ == "__main__":
    asyncio.run(main())
