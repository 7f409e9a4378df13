"""Many nodes: thousands on the fake, and a hundred real SSH hosts. And large configs."""

import time

from raycluster_sdk import Cluster
from tests.benchmarks.figures import probe
from tests.support.clusters import counted
from tests.support.rack import Rack

FAKE_SIZES = (100, 1_000, 10_000)
HOSTS = 100
DESCRIPTORS = 1024


async def fake_nodes(figures, _folder):
    for _ in range(figures.runs):
        for size in FAKE_SIZES:
            for work, found in (await probe("fake", size=size)).items():
                figures.add((work, size), **found)


async def large_plans(figures, _folder):
    """CPU time, to plan a change of every group or of every variable."""

    def groups(size, value):
        each = {"min_workers": 1, "env": {"VERSION": value}}
        return counted(0, worker_groups={f"group{n}": each for n in range(size)})

    def variables(size, value):
        # Values this long count as secrets, which is the harder case.
        return counted(env={f"NAME_{n}": f"{value}-value-number-{n}" for n in range(size)})

    for make in (groups, variables):
        for size in (100, 1_000):
            async with Cluster(make(size, "old")) as cluster:
                await cluster.up()
                for run in range(figures.runs):
                    config, began = make(size, f"new{run}"), time.process_time()
                    assert await cluster.plan(config)
                    figures.add((make.__name__, size), ours=time.process_time() - began)

    old, new = (f"echo {letter * 10**6}" for letter in "ab")
    async with Cluster(counted(20, setup_commands=[old])) as cluster:
        await cluster.up()
        plan = await cluster.plan(counted(20, setup_commands=[new]))
        figures.add("saved plan", ours=len(plan.to_json()) / 1e6)


async def real_hosts(figures, _folder):
    with Rack(HOSTS) as rack:
        config = rack.config_dict(workers=range(1, HOSTS))
        for _ in range(figures.runs):
            for work, found in (await probe("hosts", config=config, limit=DESCRIPTORS)).items():
                figures.add(work, **found)
