"""A whole cluster on one Docker engine, whose workers then get a new image.

    python docker_cluster.py IMAGE NEW_IMAGE [RUN_OPTION...]

Both images need ray[default], with the same versions of Ray and Python.
"""

import asyncio
import sys

import attrs

from raycluster_sdk import Cluster, ClusterConfig


async def main(image: str, new_image: str, *run_options: str) -> None:
    config = ClusterConfig.from_dict(
        {
            "cluster_name": "docker-example",
            "provider": {"type": "docker", "internal_network": True},
            "docker": {"image": image, "run_options": run_options},
            "min_workers": 1,
        }
    )
    async with Cluster(config, progress=True) as cluster:
        try:
            await cluster.up()
            docker = attrs.evolve(config.docker, worker_image=new_image)
            plan = await cluster.plan(attrs.evolve(config, docker=docker))
            print(plan)
            await cluster.apply(plan)
            print(await cluster.status())
        finally:
            await cluster.down()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
