"""Helpers for tests with real Ray."""

import contextlib
import json
import subprocess
import sys

from raycluster_sdk import Cluster, ClusterConfig
from tests.support.rack import SMALL_NODE

STOCK_COMMANDS = {
    "head_start_ray_commands": [
        "ray stop",
        "ulimit -n 4096 && ray start --head --port=6379 --object-store-memory=80000000"
        " --num-cpus=1 --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-port=8300",
    ],
    "worker_start_ray_commands": [
        "ray stop",
        "ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=80000000 --num-cpus=1",
    ],
}

_CALLER = """
import asyncio, json, sys
from raycluster_sdk import Cluster, ClusterConfig

def report(event):
    print(type(event).__name__, event.node, flush=True)

async def main():
    config = ClusterConfig.from_dict(json.loads(sys.argv[1]))
    async with Cluster(config, on_event=report) as cluster:
        await getattr(cluster, sys.argv[2])(**json.loads(sys.argv[3]))

asyncio.run(main())
"""


@contextlib.contextmanager
def caller(config, call="up", **arguments):
    """Another process that makes one call and prints its events. It is killed at the end."""
    argv = [
        sys.executable,
        "-c",
        _CALLER,
        json.dumps(config.to_dict()),
        call,
        json.dumps(arguments),
    ]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.asynccontextmanager
async def taken_down(config, **options):
    async with Cluster(config, **options) as cluster:
        try:
            yield cluster
        finally:
            await cluster.down()


def on_engine(images, name, workers=1, *, internal=True, docker=None, ray=None, **keys):
    """A cluster of the docker provider on this machine's engine."""
    small = {"head_start_params": SMALL_NODE, "worker_start_params": SMALL_NODE}
    return ClusterConfig.from_dict(
        {
            "cluster_name": f"{images.repository}-{name}",
            "provider": {"type": "docker", "internal_network": internal},
            "docker": {"image": images.v1, "run_options": images.run_options, **(docker or {})},
            "min_workers": workers,
            "ray": {**small, **(ray or {})},
            **keys,
        }
    )


def raylets(host):
    return [pid for pid, line in host.processes().items() if "raylet/raylet " in line]


def leftovers(host):
    """The processes and files that a cluster has left on a host."""
    found = host.run(
        "ls -d ~/.local ~/.ray ~/ray_bootstrap_config.yaml /tmp/ray-* /tmp/raycluster*", check=False
    )
    return [*host.processes().values(), *found.split()]


def engine_leftovers(docker, cluster):
    """`docker` runs the Docker CLI with a line of arguments."""
    listings = ("ps -a", "volume ls", "network ls")
    labels = ("raycluster.cluster", "raycluster.lock.of")
    return [
        name
        for listing in listings
        for label in labels
        for name in docker(f"{listing} -q --filter label={label}={cluster}").split()
    ]


def local_docker(arguments):
    done = subprocess.run(f"docker {arguments}", shell=True, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
