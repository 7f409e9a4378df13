"""Moving from `ray up` with the file as it is."""

import asyncio
import json
import sysconfig

import pytest

from raycluster_sdk import Cluster, ClusterConfig, ConflictError
from tests.support.clusters import changed, eventually, kinds
from tests.support.real import STOCK_COMMANDS, raylets

pytestmark = pytest.mark.ray

# Ray is on no PATH until a command activates it.
BASHRC = f"""
case $- in *i*) ;; *) return ;; esac
echo Welcome
PATH=/usr/bin:/bin
conda() {{ PATH={sysconfig.get_path("scripts")}:$PATH; }}
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
"""
SLOW_TASK = """
import os, time, ray

@ray.remote(max_retries=0, resources={"node:%s": 0.01})
def work():
    open(os.path.expanduser("~/working"), "w").close()
    while not os.path.exists(os.path.expanduser("~/finish")):
        time.sleep(0.1)

ray.get(work.remote())
"""


@pytest.mark.slow
async def test_taking_over_a_cluster_from_ray_up(rack, tmp_path):
    head, worker, desk, _ = rack
    for host in (head, worker, desk):
        host.path("~/.bashrc").write_text(BASHRC)
    commands = {
        key: [f"conda activate ray && PYTHONPATH=/src && {command}" for command in stock]
        for key, stock in STOCK_COMMANDS.items()
    }
    written = rack.config_dict(0, (1,), **commands)
    del written["ray"]
    (tmp_path / "cluster.yaml").write_text(json.dumps(written))
    with open(rack.key) as key:
        desk.run("umask 077; cat >key", stdin=key)
    desk.path("~/cluster.yaml").write_text(json.dumps(written).replace(rack.key, "~/key"))
    sealed = "RAY_USAGE_STATS_ENABLED=0 RAY_UP_enable_autoscaler_v2=0"
    await asyncio.to_thread(desk.run, f"{sealed} ray up --yes cluster.yaml")
    await eventually(lambda: raylets(worker), 180)
    await eventually(lambda: "ray start" not in str(worker.processes()))
    theirs = raylets(head), raylets(worker)

    config = ClusterConfig.from_yaml(tmp_path / "cluster.yaml")
    async with Cluster(config) as cluster:
        with pytest.raises(ConflictError, match="a Ray that `ray up` started"):
            await cluster.up()
        await cluster.down()
        assert (raylets(head), raylets(worker)) == theirs

        await cluster.up(force=True)
        assert not await cluster.plan()
        assert [len(raylets(host)) for host in (head, worker)] == [1, 1]
        (monitor,) = (line for line in head.processes().values() if "_private/monitor.py" in line)
        assert "--autoscaling-config" not in monitor

        async def ray_status_is_truthful():
            said = (await cluster.run("conda activate ray && ray status")).stdout
            return "0.0/2.0 CPU" in said and said.count(" 1 node_") == 2

        await eventually(ray_status_is_truthful)

        job = await cluster.submit(["python", "-c", SLOW_TASK % worker.ip])
        await eventually(worker.path("~/working").exists)
        events = cluster.events()
        change = asyncio.create_task(cluster.up(changed(config, worker_setup_commands=["true"])))
        await eventually(
            lambda: "drain" in worker.run("cat /tmp/ray/session_latest/logs/raylet.out").lower()
        )
        worker.run("touch finish")
        assert kinds((await change).plan) == {worker.ip: "reinit"}
        assert (await job.wait()).ok
        events.close()
        assert [event async for event in events if type(event).__name__ == "Notice"] == []
        await cluster.down()
    await eventually(lambda: not head.processes() and not worker.processes())
