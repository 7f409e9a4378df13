"""Blocking starts, temp folders and deaths, with real Ray."""

import asyncio
import importlib.metadata
import re
import sys

import attrs
import pytest

from raycluster_sdk import Cluster, UnreachableError
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.state import Node
from raycluster_sdk.updater.decide.resolve import Layout
from tests.node.tools import allow_sudo, failure, observe
from tests.support.clusters import eventually
from tests.support.real import leftovers, raylets

pytestmark = pytest.mark.ray

SMALL = "--num-cpus=1 --object-store-memory=80000000"
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC"


async def death_of(cluster, host):
    await eventually(lambda: not raylets(host))
    first = (await observe(cluster, host)).death
    await asyncio.sleep(1.1)
    assert (await observe(cluster, host)).death == first
    return first


async def test_a_blocking_head_and_the_ways_a_worker_ends(rack):
    head, worker = rack[0], rack[1]
    for host in (head, worker):
        host.path("~/.bashrc").write_text("[[ $- == *i* ]] || ulimit -Sn 1024")
    commands = [f"ray start --head {SMALL} --temp-dir=/var/tmp/mine --block | cat", "touch next"]
    config = rack.config(workers=(1,), head_start_ray_commands=commands)
    async with Cluster(config) as cluster:
        await cluster.up()
        assert head.path("~/next").exists()
    async with Cluster(config) as cluster:
        assert not await cluster.plan()
        assert any("--block" in line for line in head.processes().values())
        for host in (head, worker):
            state = await observe(cluster, host)
            assert (state.death, state.session_lost) == ("", False)
            assert state.logs.startswith("/var/tmp/mine/session_")
            soft, hard = host.run(
                f"prlimit -p {raylets(host)[0]} -n --noheadings -o SOFT,HARD"
            ).split()
            assert int(soft) == min(int(hard), 2**20)
        # No login shell is needed for the versions.
        worker.path("~/.bash_profile").write_text("exit 1")
        node = Node(Layout(config).spec(worker.ip), state, (await observe(cluster, head)).head)
        versions = await cluster.provider.driver(node).versions("running")
        assert versions == Versions(importlib.metadata.version("ray"), sys.version.split()[0])
        worker.path("~/.bash_profile").unlink()

        worker.run("mv /var/tmp/mine /var/tmp/gone")
        assert (await observe(cluster, worker)).session_lost
        worker.run("mv -T /var/tmp/gone /var/tmp/mine")

        worker.run(f"kill -KILL {raylets(worker)[0]}")
        assert re.fullmatch(
            f"the raylet was killed soon after {TIME}", await death_of(cluster, worker)
        )
        assert (await observe(cluster, worker)).logs == state.logs
        worker.reboot()
        await eventually(lambda: observe_or_none(cluster, worker))
        assert re.fullmatch(f"the host rebooted at {TIME}", await death_of(cluster, worker))
        await cluster.down()
    await eventually(lambda: leftovers(head) == leftovers(worker) == [], 5)


async def observe_or_none(cluster, host):
    try:
        return await observe(cluster, host)
    except UnreachableError:
        return None


@pytest.mark.slow
async def test_a_head_that_loses_its_parts_one_by_one(rack):
    head, drained, orphan, _ = rack
    base = "/var/tmp/a-folder-that-is-far-too-long-for-sockets"
    env = {"RAY_gcs_rpc_server_reconnect_timeout_s": "5"}
    # Ray picks the dashboard's port, and the command has more to do after `ray start`.
    commands = [f"ray start --head {SMALL} && sleep 3 && touch later"]
    config = rack.config(
        head_start_ray_commands=commands,
        env=env,
        activate=f"[[ $(hostname) == {head.name} ]] || export RAY_TMPDIR={base}",
    )
    async with Cluster(config) as cluster:
        await cluster.up()
        assert head.path("~/later").exists()
        assert orphan.run(f"ls {base}/ray-*/session_latest/logs/raylet.out")
        task = (
            "import ray; print(ray.get(ray.remote(resources={'node:%s': 1})(lambda: 7).remote()))"
        )
        assert (await cluster.run(["python", "-c", task % orphan.ip])).stdout.endswith("7\n")
        whole = (await observe(cluster, head)).head

        node_id = (await observe(cluster, drained)).raylet.node_id
        await cluster.run(
            f"ray drain-node --node-id {node_id} --reason DRAIN_NODE_REASON_PREEMPTION"
            " --reason-message test"
        )
        assert (await death_of(cluster, drained)).startswith("the raylet exited after a drain at")

        head.run(f"kill {raylets(head)[0]}")
        assert (await death_of(cluster, head)).startswith("the raylet exited on SIGTERM at")
        assert (await observe(cluster, head)).head == whole
        head.run("mv .local elsewhere")
        state = await observe(cluster, head)
        assert (state.damaged, state.head) == (True, attrs.evolve(whole, token=None))
        head.run("mv elsewhere .local; pkill -KILL -x gcs_server")

        said = await death_of(cluster, orphan)
        assert re.match(f"the raylet lost the GCS and exited at {TIME}: Failed to connect", said)
        await cluster.down()
    assert orphan.run(f"ls {base}") == ""


@pytest.mark.slow
async def test_blocking_workers_restart_and_a_head_under_sudo_is_stopped(rack):
    head, worker = rack[0], rack[1]
    commands = [f'eval "$RAY_START_COMMAND {SMALL} --block" & wait']
    config = rack.config(
        workers=(1,), worker_start_ray_commands=commands, env={"TMPDIR": "/var/tmp"}
    )
    async with Cluster(config) as cluster:
        await cluster.up()
        assert (await observe(cluster, worker)).logs.startswith("/var/tmp/ray-")
        worker.run(f"kill -KILL {raylets(worker)[0]}")
        await eventually(lambda: not worker.processes())
        await cluster.up()
        assert not await cluster.plan()
        head.run("pkill -KILL -x gcs_server")
        assert (await observe(cluster, head)).death.startswith("the GCS was killed soon after")
        await cluster.down()
    await eventually(lambda: leftovers(head) == leftovers(worker) == [], 5)
    assert worker.run("ls -d /var/tmp/ray*", check=False) == ""

    allow_sudo(head)
    head.run("echo {} >/root/ray_bootstrap_config.yaml", "root")
    sealed = "RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/"
    command = f"sudo env {sealed} RAY_AUTH_MODE=disabled $(type -P ray) start --head {SMALL}"
    async with Cluster(rack.config(workers=(), head_start_ray_commands=[command])) as cluster:
        assert "was stopped" in str(await failure(cluster.up()))
        await cluster.down()
    await eventually(lambda: leftovers(head) == [], 5)


@pytest.mark.slow
async def test_a_blocking_start_in_a_container_that_runs_out_of_memory(docker_rack):
    head, worker, _ = rack = docker_rack
    worker.run("mkdir -m 777 /var/tmp/scratch")
    options = [*rack.images.run_options, "--ulimit nofile=1024:8192"]
    docker = {
        "image": rack.images.nonroot,
        "container_name": "ray",
        "run_options": options,
        "worker_run_options": [
            "-v /var/tmp/scratch:/scratch -e RAY_TMPDIR=/scratch --memory 1g --memory-swap 1g"
        ],
    }
    commands = [f'eval "$RAY_START_COMMAND {SMALL} --block"']
    env = {"RAY_memory_monitor_refresh_ms": "0"}
    config = rack.config(0, (1,), docker=docker, worker_start_ray_commands=commands, env=env)
    async with Cluster(config) as cluster:
        await cluster.up()
    async with Cluster(config) as cluster:
        assert not await cluster.plan()
        for host in (head, worker):
            limits = host.run(f"grep 'open files' /proc/{raylets(host)[0]}/limits", "root")
            assert limits.split()[3:5] == ["8192", "8192"]
        assert worker.run("ls /var/tmp/scratch").startswith("ray-")
        worker.run(f"echo 1000 >/proc/{raylets(worker)[0]}/oom_score_adj", "root")
        await cluster.run(["python", "-c", "b'x' * 2**31"], worker.ip, check=False)
        assert "memory" in await death_of(cluster, worker)
        await cluster.down()
    assert worker.run("ls /var/tmp/scratch") == ""
