"""`supervise` with real Ray. The caller that starts a cluster is killed before anything happens."""

import asyncio
import json
import shlex

import pytest

from raycluster_sdk import ApplyError, Cluster, ConflictError
from tests.support.clusters import changed, eventually, kinds, node_ids, reasons
from tests.support.pool import claimed, pool_config, pool_files
from tests.support.rack import Rack
from tests.support.real import (
    caller,
    engine_leftovers,
    leftovers,
    local_docker,
    on_engine,
    raylets,
    taken_down,
)
from tests.support.slurm import Slurm

pytestmark = pytest.mark.ray
ON_A_WORKER = """
import os, ray
where = ray.remote(resources={"far": 1})(lambda: os.environ["WORD"]).remote()
print("said", ray.get(where))
"""
SERVE = """
from ray import serve
model = serve.deployment(ray_actor_options={"num_cpus": 0})(lambda request: "ok")
serve.run(model.bind(), name="shop")
"""
RETURNING = {
    "supervise": {"restart": True},
    "env": {"WORD": "it's 100% $secret"},
    "worker_groups": {"worker": {"resources": {"far": 1}}},
    "hooks": {"on_ready": ["echo ready >>~/hooks"], "post_start": ["echo started >>~/hooks"]},
}
IDLE_S = 18


def python(text):
    return f"python -c {shlex.quote(text)}"


async def up_and_die(config):
    with caller(config) as process:
        lines = iter(process.stdout.readline, "")
        assert await asyncio.to_thread(any, (x.startswith("ApplyFinished") for x in lines))


def history(head):
    text = head.run("cat ~/.local/state/raycluster_sdk/*/*/supervisor.jsonl", check=False)
    return [json.loads(line)["summary"] for line in text.splitlines()]


async def is_whole_again(cluster, hooks="started ready started ready"):
    async def has_run_hooks():
        is_ready = (await cluster.status()).ready
        return is_ready and (await cluster.run("cat ~/hooks")).stdout.split() == hooks.split()

    await eventually(has_run_hooks, 200)
    job = await cluster.submit(python(ON_A_WORKER))
    await job.wait()
    assert "said it's 100% $secret" in await job.logs()
    assert not await cluster.plan()


async def reboots_head_last(rack, config):
    head, worker = rack[0], rack[1]
    await up_and_die(config)
    for host in (head, worker):
        host.halt()
    worker.boot()
    await asyncio.sleep(5)
    assert not raylets(worker)
    head.boot()
    await eventually(lambda: raylets(worker), 200)


async def test_a_head_starts_again_and_ends_at_its_age(rack):
    host = rack[0]
    host.install_cron()
    config = rack.config(workers=(), supervise={"restart": True}, hooks=RETURNING["hooks"])
    async with Cluster(config) as cluster:
        await cluster.up()
        (gcs,) = (pid for pid, line in host.processes().items() if "gcs/gcs_server " in line)
        host.run(f"kill -KILL {gcs}")
        await eventually(lambda: host.run("cat ~/hooks").split() == ["started", "ready"] * 2)
        await eventually(lambda: len(history(host)) == 2)
        assert not await cluster.plan()
        await cluster.up(changed(config, supervise={"max_hours": 1e-6}))
        await eventually(lambda: not host.processes() and not host.run("crontab -l", check=False))
        assert "max_hours" in (await cluster.status()).ended
        done = [each.operation for each in await cluster.history()]
        assert done == ["up", "restart", "restart", "up", "end"]
        await cluster.down()
    assert not leftovers(host)


@pytest.mark.slow
async def test_every_host_reboots_head_last_and_a_job_runs_on_a_worker(rack):
    head, worker = rack[0], rack[1]
    head.install_cron()
    worker.install_cron()
    config = rack.config(workers=[1], **RETURNING)
    async with Cluster(config) as cluster:
        plan = await cluster.plan()
    assert "supervisor: (none) -> a cron job" in reasons(plan, worker.ip)
    await reboots_head_last(rack, config)
    async with Cluster(config) as cluster:
        await is_whole_again(cluster)
        assert len(history(head)) == 3
        assert not any(
            "secret" in line for host in (head, worker) for line in host.processes().values()
        )

        # The worker is told of the empty head, and does not wait for its raylet to give up.
        (gcs,) = (pid for pid, line in head.processes().items() if "gcs/gcs_server " in line)
        head.run(f"kill -KILL {gcs}")
        await is_whole_again(cluster, "started ready " * 3)

        before = await node_ids(cluster)
        await cluster.up(changed(config, supervise={"restart": False}))
    await asyncio.sleep(3)
    async with Cluster(cluster.config) as cluster:
        assert await node_ids(cluster) == before
        await cluster.up(config)
        await cluster.down()
    assert not any(host.run("crontab -l", check=False) for host in (head, worker))
    await eventually(lambda: not leftovers(head) + leftovers(worker), 10)


@pytest.mark.slow
async def test_containers_on_hosts_come_back_and_end(docker_rack):
    rack, images = docker_rack, docker_rack.images
    for host in rack:
        host.install_cron()
    docker = {"image": images.nonroot, "run_options": images.run_options}
    config = rack.config(workers=[1], docker=docker, **RETURNING)
    await reboots_head_last(rack, config)
    async with Cluster(config) as cluster:
        await is_whole_again(cluster)
        await cluster.run("mkdir -p ~/ray_results && echo precious >~/ray_results/model")
        await cluster.up(changed(config, supervise={"idle_minutes": IDLE_S / 60}))
        await cluster.run(f"sleep {IDLE_S + 10}", node=rack[1].ip)
        assert (await cluster.status()).ready
        await eventually(
            lambda: not any(x.run("docker ps -q; crontab -l", check=False) for x in rack)
        )
        await eventually(lambda: not any(host.processes() for host in rack), 10)
        assert "idle" in (await cluster.status()).ended
        await cluster.up(config)
        assert (await cluster.run("cat ~/ray_results/model")).stdout == "precious\n"


@pytest.mark.slow
async def test_the_docker_provider_comes_back_and_ends(images):
    config = on_engine(images, "supervised", **RETURNING)
    async with taken_down(changed(config, supervise={"restart": False})) as cluster:
        await cluster.up()
        before = await node_ids(cluster)
        await up_and_die(config)
        assert await node_ids(cluster) == before
        ours = f"ps -q --filter label=raycluster.cluster={config.cluster_name}"
        # As far as a container can tell, its engine has come back.
        for container in local_docker(ours).split():
            local_docker(f"exec {container} bash -c 'kill -HUP 1' || true")
        async with Cluster(config) as client:
            await is_whole_again(client)
        await cluster.up(changed(config, supervise={"restart": False, "max_hours": 10 / 3600}))
        await eventually(lambda: not local_docker(ours))
        assert "max_hours" in (await cluster.status()).ended
        await cluster.up(changed(config, supervise={"restart": False}))
        assert not await cluster.plan()
    assert not engine_leftovers(local_docker, config.cluster_name)


@pytest.mark.slow
async def test_a_down_holds_for_a_host_that_was_off(rack):
    for host in rack:
        host.install_cron()
    quick = {"auth": {"connect_timeout_s": 3}, "supervise": {"restart": True}}
    configs = {
        rack[0]: rack.config(0, [1], **quick),
        rack[3]: rack.config(2, [3], **quick),
    }
    for off, config in configs.items():
        await up_and_die(config)
        await asyncio.sleep(3)
        off.halt()
        async with Cluster(config) as cluster:
            with pytest.raises(ApplyError):
                await cluster.down()
        off.boot()
    await asyncio.sleep(20)
    for off, config in configs.items():
        assert not raylets(off)
        async with Cluster(config) as cluster:
            assert "supervisor: it waits" in str(await cluster.status())
            await cluster.down()
        assert not off.run("crontab -l", check=False)
    await eventually(lambda: not any(map(leftovers, rack)), 10)


async def test_restart_is_refused_on_a_host_that_would_not_come_back(rack):
    async with Cluster(rack.config(workers=(), supervise={"restart": True})) as cluster:
        with pytest.raises(ConflictError, match="Install and start cron"):
            await cluster.up()
        assert kinds(await cluster.plan()) == {rack[0].ip: "create"}
    assert not leftovers(rack[0])


async def gives_its_machines_back(config, held):
    await up_and_die(config)
    async with Cluster(config) as cluster:
        job = await cluster.submit(
            f"sleep {IDLE_S + 10}; {python(SERVE)}; echo served", job_id="friday"
        )
        await job.wait()
    await asyncio.sleep(IDLE_S + 10)
    assert len(held()) == 2
    async with Cluster(config) as cluster:
        await cluster.run(python("from ray import serve; serve.delete('shop')"))
    await eventually(lambda: not held(), IDLE_S + 45)
    async with Cluster(config) as cluster:
        assert "idle for 0.3 minutes" in str(await cluster.status())
        async with cluster.watch(interval=0.5):
            await asyncio.sleep(3)
        assert not held()
        assert (await cluster.history())[-1].operation == "end"
        await cluster.up()
        status = await cluster.status()
        assert (status.ready, status.ended, len(held())) == (True, "", 2)
        job = await cluster.job("friday")
        assert (await job.wait()).ok and "served" in await job.logs()
        assert [each.operation for each in await cluster.history()] == ["up", "end", "up"]
        await eventually(lambda: not held(), IDLE_S + 45)
        await cluster.down()
        assert not (await cluster.status()).ended


@pytest.mark.slow
async def test_an_idle_cluster_gives_its_hosts_back_to_the_pool(rack):
    pytest.importorskip("ray.serve", exc_type=ImportError)
    rack[0].install_cron()
    config = pool_config(rack, supervise={"idle_minutes": IDLE_S / 60})
    await gives_its_machines_back(config, lambda: claimed(rack))
    assert not any(map(leftovers, rack))
    assert not pool_files(rack)


@pytest.mark.sshd
@pytest.mark.slow
async def test_an_idle_cluster_ends_its_slurm_jobs():
    pytest.importorskip("ray.serve", exc_type=ImportError)
    with Rack(3, shared_home=True) as rack, Slurm(rack) as slurm:
        supervise = {"idle_minutes": IDLE_S / 60, "restart": True}
        config = slurm.config(sbatch={"mem": "3G"}, supervise=supervise)
        await gives_its_machines_back(config, slurm.jobs)
        assert not slurm.run("ls -d ~/.local/state/* 2>/dev/null; :")


@pytest.mark.sshd
@pytest.mark.slow
async def test_a_caller_that_dies_during_the_setup_leaks_no_slurm_job():
    with Rack(3, shared_home=True) as rack, Slurm(rack) as slurm:
        setup = ["touch ~/begun; sleep 1000"]
        config = slurm.config(setup_commands=setup, supervise={"idle_minutes": 0.1})
        with caller(config):
            await eventually(rack[0].path("~/begun").exists)
            await asyncio.sleep(10)
            assert len(slurm.jobs()) == 2
        await eventually(lambda: not slurm.jobs())


@pytest.mark.sshd
@pytest.mark.slow
async def test_a_jobs_log_and_the_history_outlast_the_slurm_jobs():
    with Rack(2, shared_home=True) as rack, Slurm(rack) as slurm:
        config = slurm.config(0, {"mem": "3G"}, supervise={"max_hours": 1})
        async with taken_down(config) as cluster:
            await cluster.up()
            await (await cluster.submit("echo loss 0.1; exit 3", job_id="friday")).wait()
            await cluster.up(changed(config, supervise={"max_hours": 0.001}))
            await eventually(lambda: not slurm.jobs())
            assert (await cluster.history())[-1].operation == "end"
            await cluster.up(config)
            job = await cluster.job("friday")
            assert ((await job.wait()).exit_code, "loss 0.1" in await job.logs()) == (3, True)
            assert [each.operation for each in await cluster.history()] == ["up", "up", "end", "up"]
        assert not slurm.run("ls -d ~/.local/state/* 2>/dev/null; :")
