"""Starts that cannot succeed, a slow dashboard, and what status says of a cluster in trouble."""

import asyncio

import pytest

from raycluster_sdk import ApplyError, Cluster, CommandError, CommandTimeoutError, NodeCondition
from raycluster_sdk.events import Notice
from tests.node.tools import failure
from tests.support.clusters import changed, eventually, kinds, reasons
from tests.support.real import leftovers, raylets

pytestmark = [pytest.mark.ray, pytest.mark.slow]

SMALL = "--num-cpus=1 --object-store-memory=80000000"
# The program is held up once, for longer than Ray waits by itself.
SLOW = """
import os, sys, time

if any(word.endswith("dashboard/%s.py") for word in sys.orig_argv):
    os.remove(__file__)
    time.sleep(61)
"""


async def test_a_head_that_fails_after_its_raylet_ran_takes_its_workers_along(rack):
    head, worker = rack[0], rack[1]
    fails = "until [ -e fail ]; do sleep 0.1; done; pkill -ABRT -x raylet; sleep 1; false"
    config = rack.config(
        0,
        (1,),
        head_start_ray_commands=[f"$RAY_START_COMMAND {SMALL}", fails],
        worker_start_ray_commands=["sleep 1000"],
    )
    async with Cluster(config) as cluster:
        up = asyncio.create_task(cluster.up())
        await eventually(lambda: up.done() or "sleep 1000" in worker.processes().values(), 180)
        head.run("touch fail")
        with pytest.raises(ApplyError) as raised:
            await up
        assert (list(raised.value.failed), raised.value.skipped) == ([head.ip], (worker.ip,))
        assert isinstance(raised.value.failed[head.ip], CommandError)
        assert "SIGABRT" in str(raised.value)
        await eventually(lambda: head.processes() == worker.processes() == {}, 5)


async def test_a_certificate_that_lacks_the_nodes_address(rack):
    head = rack[0]
    head.run(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=other"
        " -addext subjectAltName=DNS:other"
    )
    files = {"SERVER_CERT": "cert", "SERVER_KEY": "key", "CA_CERT": "cert"}
    env = {f"RAY_TLS_{name}": f"/home/{rack.user}/{file}" for name, file in files.items()}
    config = rack.config(0, (), env={"RAY_USE_TLS": "1", **env}, update={"ready_timeout_s": 25})
    async with Cluster(config) as cluster:
        error = await failure(cluster.up())
        assert isinstance(error, CommandTimeoutError)
        assert "ready_timeout_s (25 s)" in str(error)
        assert f"Failed to connect to GCS at address {head.ip}" in error.output
        await eventually(lambda: not head.processes(), 5)


async def test_a_head_whose_agent_is_slow_once_is_started_again_and_its_worker_joins(rack):
    rack[0].path("~/sitecustomize.py").write_text(SLOW % "agent")
    config, events = rack.config(0, (1,), activate="export PYTHONPATH=$HOME"), []
    async with Cluster(config, on_event=events.append) as cluster:
        await cluster.up()
        assert (await cluster.status()).ready
    notices = [each for each in events if isinstance(each, Notice)]
    assert any(each.node == rack[0].ip and "started again" in each.message for each in notices)


async def test_a_slow_dashboard_a_tmp_cleaner_and_hosts_that_go_silent(rack):
    head, worker = rack[0], rack[1]
    head.path("~/sitecustomize.py").write_text(SLOW % "dashboard")
    config = rack.config(0, (1,), activate="export PYTHONPATH=$HOME", auth={"connect_timeout_s": 3})
    async with Cluster(config) as cluster:
        await cluster.up()
        for node in (await cluster.status()).nodes:
            assert node.state is NodeCondition.READY
            assert node.ray_version and node.python_version

        worker.run("rm -rf /tmp/ray-*")
        plan = await cluster.plan()
        assert kinds(plan) == {worker.ip: "restart"}
        assert reasons(plan, worker.ip) == ["session folder: deleted -> a new one"]
        await cluster.apply(plan)
        job = await cluster.submit("true", resources={f"node:{worker.ip}": 0.01})
        assert (await job.wait(120)).ok

    head.cut()
    async with Cluster(config) as cluster:
        first, second = (await cluster.status()).nodes
        assert (first.state, second.state) == (NodeCondition.UNREACHABLE, NodeCondition.READY)
        assert "the head cannot be reached" in second.detail
    head.mend()

    async with Cluster(config) as cluster:
        worker.run(f"kill {raylets(worker)[0]}")
        await eventually(lambda: not raylets(worker))
        assert "the raylet exited on SIGTERM at" in (await cluster.status()).nodes[1].detail
        assert "exited on SIGTERM" in str(await cluster.plan())

    worker.cut()
    async with Cluster(changed(config, provider={"worker_ips": []})) as cluster:
        assert f"call forget({worker.ip!r})" in str(await failure(cluster.up()))
        await cluster.forget(worker.ip)
        await cluster.down()
    assert leftovers(head) == []
