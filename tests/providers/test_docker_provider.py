"""Whole clusters on one engine, and changes that spare their work."""

import asyncio
import importlib.util
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from raycluster_sdk import (
    ApplyError,
    Cluster,
    ClusterBusyError,
    DisruptionError,
    VersionMismatchError,
)
from raycluster_sdk.node import engine_lock
from tests.support.clusters import changed, kinds, node_ids, reasons
from tests.support.containers import free_port
from tests.support.real import caller, engine_leftovers, local_docker, on_engine, taken_down

pytestmark = pytest.mark.ray

TASKS = """
import os, time, ray

@ray.remote(max_retries=0)
def work():
    time.sleep(1.5)
    return os.environ["IMAGE_TAG"]

running = [work.remote() for _ in range(4)]
while not os.path.exists("/tmp/enough"):
    (done,), running = ray.wait(running)
    print("task on", ray.get(done), flush=True)
    running.append(work.remote())
print("last on", *ray.get(running))
"""
SLOW_DASHBOARD = """
import sys, time

if any(word.endswith("dashboard.py") for word in sys.orig_argv):
    time.sleep(4)
"""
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
print("count", ray.get(counter.add.remote()))
"""
NO_CPUS = {"head_start_params": {"num-cpus": 0, "object-store-memory": 80_000_000}}


async def job_output(cluster, code):
    job = await cluster.submit(["python", "-c", code])
    assert (await job.wait()).ok, await job.logs()
    return await job.logs()


@pytest.mark.slow
async def test_no_task_fails_while_every_worker_gets_a_new_image(images):
    config = on_engine(images, "roll", 2, internal=False, ray=NO_CPUS)
    async with taken_down(config) as cluster:
        await cluster.up()
        head = f"raycluster-{config.cluster_name}-head"
        url = await cluster.dashboard_url()
        assert local_docker(f"port {head}") == f"8265/tcp -> {url.removeprefix('http://')}\n"
        assert url.startswith("http://127.0.0.1:")

        job = await cluster.submit(["python", "-c", TASKS], job_id="steady")
        async for line in job.follow():
            if line == "task on v1\n":
                break
        with pytest.raises(DisruptionError, match="steady"):
            await cluster.up(changed(config, docker={"image": images.v2}))
        local = await cluster.forward(8000, "worker-0", local_port=free_port())
        result = await cluster.up(changed(config, docker={"worker_image": images.v2}))
        assert kinds(result.plan) == {"worker-0": "replace", "worker-1": "replace"}
        assert [work.id for work in result.plan.at_risk] == ["steady"]
        assert result.interrupted == ()
        await cluster.run("touch /tmp/enough")
        assert (await job.wait()).ok, await job.logs()
        tags = await cluster.run_all("echo $IMAGE_TAG")
        assert [each.stdout for each in tags.values()] == ["v1\n", "v2\n", "v2\n"]
        assert "\ntask on v2\n" in await job.logs()

        serve = "echo $IMAGE_TAG >/tmp/tag; python -m http.server -d /tmp 8000 &>/dev/null &"
        await cluster.run(
            f"{serve} until : </dev/tcp/127.0.0.1/8000; do sleep .1; done", "worker-0"
        )
        async with aiohttp.request("GET", f"http://127.0.0.1:{local[1]}/tag") as reply:
            assert await reply.text() == "v2\n"
        assert await cluster.forward(8000, "worker-0", local_port=local[1]) == local

        local_docker(f"rm -f raycluster-{config.cluster_name}-worker-1")
        assert reasons(await cluster.plan(), "worker-1") == ["container: gone -> running"]
        local_docker(f"kill {head}")
        assert "killed by SIGKILL (exit code 137) at" in (await cluster.status()).nodes[0].detail
        assert kinds(await cluster.plan()) == {
            "head": "restart",
            "worker-0": "restart",
            "worker-1": "replace",
        }
    assert engine_leftovers(local_docker, config.cluster_name) == []


@pytest.mark.slow
async def test_a_persistent_head_versions_and_rollback(images, tmp_path):
    config = on_engine(
        images,
        "persist",
        ray={**NO_CPUS, "persist_head": True},
        update={"rollback": True, "drain_timeout_s": 2},
    )
    async with taken_down(config) as cluster:
        await cluster.up()
        before = await node_ids(cluster)
        assert "count 1" in await job_output(cluster, COUNTER)
        (tmp_path / "sitecustomize.py").write_text(SLOW_DASHBOARD)
        slow = [f"-v {tmp_path}/sitecustomize.py:/slow/sitecustomize.py", "-e PYTHONPATH=/slow"]
        config = changed(
            config,
            docker={"head_image": images.v2, "head_run_options": slow},
            ray={"dashboard_port": 8300},
        )
        with pytest.raises(ApplyError, match="nosuch"):
            await cluster.up(changed(config, docker={"head_run_options": ["--runtime nosuch"]}))
        assert kinds((await cluster.up(config)).plan) == {"head": "replace"}
        assert "count 2" in await job_output(cluster, COUNTER)

        version = Path(importlib.util.find_spec("ray").origin).with_name("_version.py")
        (tmp_path / "version").write_text('version = "9.9.9"\n')
        other_ray = [f"-v {tmp_path / 'version'}:{version}:ro"]
        with pytest.raises(VersionMismatchError, match=r"worker-0 +9\.9\.9"):
            await cluster.up(changed(config, docker={"worker_run_options": other_ray}))
        plan = await cluster.plan(
            changed(config, docker={"run_options": images.run_options + other_ray})
        )
        assert plan.loses_state
        assert (await node_ids(cluster))["worker-0"] == before["worker-0"]

        # Only a start shows this, so the worker is stopped for it.
        broken = images.build("broken", "ENV RAY_START_HOOK=absent.hook")
        plan = await cluster.plan(changed(config, docker={"worker_image": broken}))
        assert [(work.name, work.node) for work in plan.at_risk] == [("counter", "worker-0")]
        events = cluster.events()
        with pytest.raises(ApplyError, match="No module named 'absent'") as raised:
            await cluster.apply(plan, force=True)
        events.close()
        assert raised.value.rolled_back == ("worker-0",)
        assert any(["interrupting actor" in str(event) async for event in events])
        assert not await cluster.plan(config)
    assert engine_leftovers(local_docker, config.cluster_name) == []


async def test_the_lease_keeps_others_out_and_frees_itself(images, monkeypatch):
    config = on_engine(images, "lease", 0, setup_commands=["echo in; sleep 1000"])
    async with taken_down(config):
        with caller(config) as other:
            await asyncio.to_thread(lambda: next(x for x in other.stdout if x.startswith("Output")))
            # Long enough for the holder to have renewed.
            await asyncio.sleep(4)
            async with Cluster(changed(config, update={"lock_timeout_s": 0})) as impatient:
                with pytest.raises(ClusterBusyError, match=f"pid {other.pid}"):
                    await impatient.down()
        monkeypatch.setattr(engine_lock, "_EXPIRY_S", 5)
    assert engine_leftovers(local_docker, config.cluster_name) == []


@pytest.mark.slow
def test_the_example(images):
    example = Path(__file__).parents[2] / "docs/examples/docker_cluster.py"
    argv = [sys.executable, "-W", "error", example, images.v1, images.v2, *images.run_options]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"image: {images.v1} -> {images.v2}\n1 to replace." in done.stdout
    assert "Cluster docker-example: ready" in done.stdout
    assert engine_leftovers(local_docker, "docker-example") == []
