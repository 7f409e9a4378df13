"""A GCS that keeps its state in a real Redis."""

import pytest

from raycluster_sdk import Cluster
from tests.support.clusters import changed, eventually, kinds, node_ids
from tests.support.needs import require
from tests.support.real import leftovers

pytestmark = [pytest.mark.ray, pytest.mark.slow]

COUNTER = """
import ray

@ray.remote(num_cpus=1)
class Counter:
    count = 0
    def add(self):
        self.count += 1
        return self.count

ray.init(namespace="test")
counter = Counter.options(name="counter", lifetime="detached", get_if_exists=True).remote()
print(ray.get(counter.add.remote(), timeout=120))
"""
# Given a kept state, Ray starts its dashboard and its agent at once, and waits 15 s for the agent.
# On a busy machine that is enough only if the dashboard stands back.
AGENT_FIRST = """
import os, sys

if any(word.endswith("dashboard/dashboard.py") for word in sys.orig_argv):
    os.nice(15)
"""


async def test_workers_outlive_their_head_for_as_long_as_redis_has_its_state(rack):
    head, worker, store, _ = rack
    require(store.run("command -v redis-server", check=False), "needs redis-server")
    store.run("redis-server --daemonize yes --save '' --requirepass hunter2hunter2 --bind 0.0.0.0")
    await eventually(lambda: 6379 in store.listening())
    head.path("~/sitecustomize.py").write_text(AGENT_FIRST)
    config = rack.config(
        0,
        (1,),
        env={"RAY_REDIS_ADDRESS": f"{store.ip}:6379"},
        ray={"head_start_params": {"num-cpus": 0, "redis-password": "hunter2hunter2"}},
        activate="export PYTHONPATH=$HOME",
        hooks={"on_ready": ["echo >>readied"]},
    )

    async def count():
        return (await cluster.run(["python", "-c", COUNTER])).stdout.split()[-1]

    async with Cluster(config) as cluster:
        await cluster.up()
        before = (await node_ids(cluster))[worker.ip]
        assert await count() == "1"

        plan = (await cluster.up(changed(config, head_setup_commands=["true"]))).plan
        assert (kinds(plan), plan.loses_state) == ({head.ip: "reinit"}, False)
        assert await count() == "2"
        assert (await node_ids(cluster))[worker.ip] == before
        assert (await (await cluster.submit("true")).wait(120)).ok
        assert head.path("~/readied").read_text() == "\n"

        head.run("pkill -KILL -x gcs_server")
        store.run("redis-cli -a hunter2hunter2 flushall")
        plan = (await cluster.up()).plan
        assert kinds(plan) == {head.ip: "restart", worker.ip: "restart"}
        assert "stored state: gone -> new" in str(plan)
        assert await count() == "1"
        assert head.path("~/readied").read_text() == "\n\n"
        assert not await cluster.plan()
        await cluster.down()
    assert leftovers(head) == leftovers(worker) == []
