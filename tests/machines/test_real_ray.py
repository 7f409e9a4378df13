"""Real Ray on a pool and on Slurm."""

import asyncio
import json
import runpy
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from raycluster_sdk import ConflictError, NodeCondition, Step
from raycluster_sdk.events import ApplyFinished, StepFinished
from tests.support.clusters import changed, eventually, kinds, node_ids
from tests.support.pool import claimed, pool_config
from tests.support.real import leftovers, raylets
from tests.support.wheels import Wheels

pytestmark = [pytest.mark.ray, pytest.mark.sshd, pytest.mark.slow]
EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
ON_A_WORKER = """
import os, socket, ray
task = ray.remote(num_gpus={gpus}, resources={{"w": 1}})
print("ran", *ray.get(task(lambda: (socket.gethostname(), open("{path}").read())).remote()))
"""
DRIVER = """
import json, os, sys, ray
from raycluster_sdk import ClusterConfig
from raycluster_sdk.blocking import Cluster

with Cluster(ClusterConfig.from_dict(json.loads(sys.argv[1]))) as cluster:
    cluster.scale(1)
    cluster.init_ray()
    task = ray.remote(resources={"w": 1})(lambda: os.environ["SLURM_JOB_ID"])
    print("ran in job", ray.get(task.remote()))
"""


async def nodes(cluster):
    return {node.name: node for node in (await cluster.status()).nodes}


async def run_on_a_worker(cluster, gpus=0):
    program = ON_A_WORKER.format(gpus=gpus, path="/home/ops/app/note")
    job = await cluster.submit(["python", "-c", program])
    assert (await job.wait()).ok, await job.logs()
    return await job.logs()


async def test_slurm(slurm, client, tmp_path):
    (tmp_path / "note").write_text("mounted")
    worker = {"sbatch": {"cpus-per-task": 2, "gres": "gpu:1", "mem": "2G"}, "resources": {"w": 1}}
    config = slurm.config(
        sbatch={"nodelist": "host1", "mem": "3G"},
        worker_groups={"worker": worker},
        file_mounts={"~/app": str(tmp_path)},
    )
    first = client(config)
    await first.up()
    await first.close()
    assert slurm.calls().count("srun") == 2
    assert (len(raylets(slurm.rack[1])), raylets(slurm.login)) == (2, [])

    cluster = client(config)
    assert not await cluster.plan()
    head, worker = (await nodes(cluster)).values()
    assert (head.resources["CPU"], head.resources.get("GPU")) == (1, None)
    assert (worker.resources["CPU"], worker.resources["GPU"]) == (2, 1)
    memory = worker.resources["memory"] + worker.resources["object_store_memory"]
    assert memory == pytest.approx(2 * 2**30, rel=0.001)
    assert "ran host1 mounted" in await run_on_a_worker(cluster, gpus=1)
    # This blocks the event loop, as `ray.get` does.
    url = f"{await cluster.dashboard_url()}/api/authentication_mode"
    with urllib.request.urlopen(url, timeout=60) as reply:
        assert b"token" in reply.read()

    slurm.run(f"scancel {worker.machine.split()[1]}")

    async def is_lost():
        return "CANCELLED" in (await nodes(cluster))["worker-0"].detail

    await eventually(is_lost)
    assert slurm.run("ls ~/.local/state/raycluster_sdk/.slurm/*/logs/worker-0/raylet.out")
    assert kinds((await cluster.up()).plan) == {"worker-0": "replace"}
    after = await nodes(cluster)
    assert after["worker-0"].state is NodeCondition.READY
    assert after["head"].node_id == head.node_id
    await cluster.down()
    assert slurm.jobs() == {}
    assert not slurm.run("ls -d ~/.local/state ~/ray_bootstrap_config.yaml 2>/dev/null; :")
    assert [x for x in leftovers(slurm.rack[1]) if "ray" in x] == []


async def test_a_driver_outside_slurm_uses_a_worker_that_scale_added(slurm, client):
    config = slurm.config(0, {"mem": "3G"}, worker_groups={"worker": {"resources": {"w": 1}}})
    cluster = client(config)
    await cluster.up()
    argv = [sys.executable, "-c", DRIVER, json.dumps(config.to_dict())]
    done = await asyncio.to_thread(
        subprocess.run, argv, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    worker = slurm.jobs()[f"ray:{config.cluster_name}:worker-0"]
    assert f"ran in job {worker}" in done.stdout
    await cluster.scale(0)
    assert list(slurm.jobs()) == [f"ray:{config.cluster_name}:head"]
    await cluster.down()


async def test_pool(rack, client, tmp_path):
    (tmp_path / "note").write_text("mounted")
    config = pool_config(
        rack,
        0,
        order=(0, 1),
        worker_groups={"worker": {"resources": {"w": 1}}},
        file_mounts={"~/app": str(tmp_path)},
    )
    await client(config).up()
    cluster = client(config)
    await cluster.scale(1)
    assert not await cluster.plan()
    assert "ran host1 mounted" in await run_on_a_worker(cluster)
    with pytest.raises(ConflictError, match=f"held by the cluster {rack.cluster_name}"):
        await client(changed(config, cluster_name="other")).up(force=True)
    listed = rack.config(1, (), cluster_name="listed", ray={"port": "auto"})
    note = f"The cluster {rack.cluster_name} also runs on {rack[1].ip}"
    assert note in str(await client(listed).plan())
    await cluster.scale(0)
    assert (claimed(rack), leftovers(rack[1])) == ([rack[0].ip], [])
    await cluster.down()
    assert (claimed(rack), leftovers(rack[0])) == ([], [])


async def test_min_ready_leaves_a_worker_queued_and_new_options_replace_its_job(slurm, client):
    update = {"min_ready": 0, "acquire_timeout_s": 20}
    held = {"worker": {"sbatch": {"hold": True}}}
    config = slurm.config(1, {"mem": "3G"}, worker_groups=held, update=update)
    cluster = client(config)
    assert "JobHeldUser" in str((await cluster.up()).failed["worker-0"])
    before = await nodes(cluster)
    assert [x.state for x in before.values()] == [NodeCondition.READY, NodeCondition.PENDING]

    free = slurm.config(1, {"mem": "3G"}, update=update)
    assert kinds((await cluster.up(free)).plan) == {"worker-0": "replace"}
    jobs = slurm.jobs()
    assert set(kinds((await cluster.up(changed(free, env={"A": "b"}))).plan).values()) == {
        "restart"
    }
    assert slurm.jobs() == jobs
    assert before["head"].machine in {f"job {number}" for number in jobs.values()}
    assert (await cluster.status()).ready
    await cluster.down()


async def test_a_worker_drains_itself_before_its_time_limit_and_watch_replaces_it(slurm, client):
    config = slurm.config(0, sbatch={"mem": "2G"}, update={"drain_timeout_s": 60})
    cluster = client(changed(config, worker_groups={"worker": {"sbatch": {"time": "3:00"}}}))
    # The worker's time is not to be spent on waiting for the head.
    await cluster.up()
    await cluster.scale(1)
    before = await nodes(cluster)
    await cluster.close()
    # Nobody is connected, and yet the raylet leaves while its job still runs.
    await eventually(lambda: sum(len(raylets(host)) for host in slurm.rack) == 1, 180)
    assert len(slurm.jobs()) == 2
    assert "drain" in (await nodes(cluster))["worker-0"].detail

    events = cluster.events()
    async with cluster.watch(interval=2), asyncio.timeout(240):
        async for event in events:
            print(event)
            if isinstance(event, StepFinished) and event.step is Step.ACQUIRE:
                # On a busy machine, the new job could reach its own limit before Ray is up.
                job = max(map(int, slurm.jobs().values()))
                slurm.login.run(f"scontrol update JobId={job} TimeLimit=30", "root")
            elif isinstance(event, ApplyFinished) and event.ok:
                break
    worker = (await nodes(cluster))["worker-0"]
    assert worker.state is NodeCondition.READY
    assert worker.machine != before["worker-0"].machine
    assert (await node_ids(cluster))["head"] == before["head"].node_id
    await cluster.down()


@pytest.mark.parametrize("kind", ["pool", "slurm"])
async def test_the_tune_example(kind, request, capsys):
    example = runpy.run_path(str(EXAMPLES / "tune_autoscale.py"))
    keys = {key: example["CONFIG"].to_dict()[key] for key in ("idle_timeout_minutes", "env")}
    ray = {"head_start_params": {"num-cpus": 0}}
    if kind == "pool":
        config = pool_config(request.getfixturevalue("rack"), 0, max_workers=2, ray=ray, **keys)
    else:
        slurm = request.getfixturevalue("slurm")
        config = slurm.config(0, sbatch={"mem": "3G"}, max_workers=2, ray=ray, **keys)
    await example["main"](config)
    printed = capsys.readouterr().out
    assert "workers: 0 -> " in printed
    assert "best: {'x': 3}" in printed


async def test_python_env_on_a_shared_home(slurm, client, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    wheels = Wheels(tmp_path / "wheels")
    wheels.add("demo", "1.0")
    wheels.add_working_ray()
    config = slurm.config(
        sbatch={"mem": "3G", "cpus-per-task": 3},
        env={"PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin", "UV_OFFLINE": "1"},
        python_env={"packages": ["demo"], "match_caller": True, "uv_args": wheels.uv_args},
    )
    cluster = client(config)
    await cluster.up()
    found = await cluster.run_all("hostname; python -c 'import demo; print(demo.VERSION)'")
    assert sorted(x.stdout for x in found.values()) == ["host1\n1.0\n", "host2\n1.0\n"]
    assert not await cluster.plan()
    await cluster.down()
    assert slurm.jobs() == {}


async def test_containers_on_a_pool(docker_rack, client):
    images = docker_rack.images
    docker = {"image": images.v1, "run_options": images.run_options}
    cluster = client(pool_config(docker_rack, 1, docker=docker))
    await cluster.up()
    assert not await cluster.plan()
    assert [len(host.run("docker ps -q").split()) for host in docker_rack] == [1, 1, 0]
    await cluster.up(replace=["worker-0"])
    assert claimed(docker_rack) == [docker_rack[0].ip, docker_rack[2].ip]
    assert (await cluster.status()).ready
    await cluster.down()
    assert [host.run("docker ps -aq; docker volume ls -q") for host in docker_rack] == [""] * 3
