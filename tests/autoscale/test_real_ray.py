"""One real cluster, shared by the tests of this file."""

import asyncio

import pytest

from raycluster_sdk import Cluster, ClusterConfig
from raycluster_sdk.autoscale import default_policy
from raycluster_sdk.events import UnmetDemand
from tests.autoscale.leaks import holdings
from tests.autoscale.tools import moves, notices, of_type
from tests.support.clusters import eventually

pytestmark = pytest.mark.ray

DEMAND = """
import time, ray
from ray.autoscaler.sdk import request_resources
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

@ray.remote
def make():
    return bytes(2**20)

@ray.remote
class Actor: ...

kept = make.options(resources={"my_res": 1}).remote()
ray.wait([kept], fetch_local=False)
tasks = [make.options(num_cpus=2, resources={"my_res": 1}).remote() for _ in range(2)]
actor = Actor.options(num_cpus=0, num_gpus=1).remote()
group = placement_group([{"CPU": 1}] * 2, strategy="STRICT_SPREAD")
inside = make.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote()
request_resources(bundles=[{"big_disk": 1}])
time.sleep(600)
"""


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    """The cluster's records are in HOME, so that must last as long."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module")
def config(home):
    config = ClusterConfig.local(
        "scaling-real",
        max_workers=1,
        idle_timeout_minutes=0.05,
        env={"AUTOSCALER_UPDATE_INTERVAL_S": "1"},
        ray={
            "head_start_params": {"num-cpus": 0},
            "worker_start_params": {"num-cpus": 1, "resources": {"my_res": 1}},
        },
    )

    async def call(method):
        async with Cluster(config) as cluster:
            await method(cluster)

    try:
        asyncio.run(call(Cluster.up))
        yield config
    finally:
        asyncio.run(call(Cluster.down))


@pytest.mark.slow
async def test_each_kind_of_demand_is_read_and_an_object_holds_its_worker(config):
    views, heard = [], []

    def policy(view):
        views.append(view)
        return default_policy(view)

    def complete():
        return [each for each in views if each.requested and len(each.pending) >= 3]

    async with (
        Cluster(config, on_event=heard.append) as cluster,
        cluster.autoscale(policy=policy, interval=0.3),
    ):
        job = await cluster.submit(["python", "-c", DEMAND])
        await eventually(lambda: len(complete()) >= 5, 180)
        view = views[-1]
        assert sorted(view.pending, key=len) == [{"GPU": 1}, *[{"CPU": 2, "my_res": 1}] * 2]
        assert view.placement_groups == (("STRICT_SPREAD", ({"CPU": 1},) * 2),)
        assert view.requested == ({"big_disk": 1},)
        (worker,) = (node for node in view.nodes if node.group)
        assert (list(worker.used), worker.idle_s) == (["object_store_memory"], None)
        unmet = sorted(of_type(UnmetDemand, heard)[-1].shapes, key=sorted)
        assert unmet == [{"CPU": 1}, {"CPU": 2, "my_res": 1}, {"GPU": 1}, {"big_disk": 1}]
        await job.stop()
        await eventually(lambda: len(moves(heard)) == 2, 120)
    assert moves(heard) == [("worker", 0, 1), ("worker", 1, 0)]
    assert not notices(heard)


@pytest.mark.slow
async def test_opening_and_closing_a_running_cluster_leaks_nothing(config):
    async def cycle():
        async with Cluster(config) as cluster, cluster.autoscale():
            cluster.events()
            assert (await cluster.wait_for(resources={"memory": 1})).ready
            await cluster.forward(1)

    await cycle()
    before = await holdings()
    for _ in range(10):
        await cycle()
    assert await holdings() == before
