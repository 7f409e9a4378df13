"""Operating a cluster of real hosts while a job runs."""

import asyncio

import pytest

from raycluster_sdk import (
    ApplyError,
    Cluster,
    DisruptionError,
    FoundCluster,
    JobStatus,
    LocalProvider,
    Step,
    Updater,
    find_clusters,
)
from raycluster_sdk.events import ApplyFinished, StepFinished
from tests.support.clusters import changed, eventually, kinds, node_ids
from tests.support.real import leftovers, on_engine, raylets, taken_down

pytestmark = pytest.mark.ray

HOLDS_AN_OBJECT = """
import time, ray
make = ray.remote(num_cpus=0, resources={"node:%s": 0.01})(lambda: [ray.put(bytes(2**20))])
kept = ray.get(make.remote())
print("held".upper(), flush=True)
time.sleep(1000)
"""


async def until_printed(job, text):
    """The log begins with the entrypoint, which therefore must not contain the text."""

    async def has_printed():
        return text in await job.logs()

    await eventually(has_printed, 120)


async def test_a_job_and_its_object_are_never_lost_unasked(rack):
    head, worker = rack[0], rack[1]
    config = rack.config(0, (1,), min_workers=0, initial_count=1, update={"drain_timeout_s": 1})
    async with Cluster(config) as cluster:
        await cluster.up()
        job = await cluster.submit(["python", "-c", HOLDS_AN_OBJECT % worker.ip])
        await until_printed(job, "HELD")
        with pytest.raises(DisruptionError, match=job.id):
            await cluster.down(if_idle=True)

        with pytest.raises(ApplyError, match=r"still has 1 object.*Nothing was killed"):
            await cluster.scale(0)
        result = await cluster.up(force=True)
        for listed in (result.plan.at_risk, result.interrupted):
            assert ("objects", worker.ip) in [(work.kind, work.node) for work in listed]
        assert result.drain_timeouts == (worker.ip,)
        assert await job.status() is JobStatus.RUNNING

        for damage in (
            "pkill -9 -f 'dashboard/dashboard[.]py'",
            "rm -r ~/.local/state/raycluster_sdk",
        ):
            head.run(damage)
            with pytest.raises(DisruptionError):
                await cluster.up()
            assert any("time.sleep(1000)" in line for line in head.processes().values())
        head.run("pkill -9 -x raylet")
        with pytest.raises(DisruptionError):
            await cluster.up()
        assert "could not be listed" in str(await cluster.down())
    assert leftovers(head) == leftovers(worker) == []


@pytest.mark.slow
async def test_a_job_outlives_a_refused_config_and_the_end_of_a_cluster_of_the_same_name(rack):
    ours, other = rack.config(0, (1,), min_workers=0), rack.config(2, ())
    async with Updater(LocalProvider()) as updater, Cluster(ours) as cluster:
        await updater.up(ours)
        job = await cluster.submit("sleep 1000")
        await updater.up(other)
        await updater.down(other)
        assert leftovers(rack[2]) == []

        refused = cluster.up(changed(ours, env={"VERSION": "new"}))
        refusal, _ = await asyncio.gather(refused, cluster.scale(1), return_exceptions=True)
        assert isinstance(refusal, DisruptionError)
        assert (await cluster.run("echo ${VERSION-old}", rack[1].ip)).stdout == "old\n"
        assert not await cluster.plan(ours)
        assert await job.status() is JobStatus.RUNNING
        await cluster.down()


async def test_a_mistyped_setup_maintenance_and_a_watch(rack, tmp_path):
    head, worker, finished = rack[0], rack[1], []
    (tmp_path / "code.py").write_text("first")
    mounts = {"~/app": {"source": str(tmp_path), "on_change": "sync"}}
    config = rack.config(0, (1,), file_mounts=mounts, worker_setup_commands=["echo ran >>~/setups"])

    def note(event):
        if isinstance(event, ApplyFinished):
            finished.append(event.ok)

    async with Cluster(config, on_event=note) as cluster:
        await cluster.up()
        before = await node_ids(cluster)
        await cluster.drain(worker.ip)
        assert raylets(worker) == [] and not await cluster.plan()
        (found,) = await find_clusters([worker.ip, head.ip], config.auth)
        names = (head.ip, worker.ip)
        assert found == FoundCluster(rack.cluster_name, head.ip, names, names[::-1], names[:1])

        await asyncio.to_thread(worker.reboot)
        await cluster.uncordon(worker.ip)
        finished.clear()
        async with cluster.watch(0.3):
            await eventually(lambda: finished == [True], 120)
            (tmp_path / "code.py").write_text("edited")
            await eventually(lambda: finished == [True, True])
        assert worker.run("cat ~/setups ~/app/code.py") == "ran\nedited"
        assert (await cluster.status()).ready and not await cluster.plan()

        with pytest.raises(ApplyError, match="tocrh: command not found"):
            await cluster.up(changed(config, setup_commands=["tocrh"]))
        assert await node_ids(cluster) == {head.ip: before[head.ip]}
        assert kinds(await cluster.plan(config)) == {worker.ip: "reinit"}
        await cluster.down()


@pytest.mark.slow
async def test_a_busy_node_and_a_failing_health_check_each_halt_a_rollout(rack):
    head, first, second = rack[0], rack[1], rack[2]
    update = {"drain_timeout_s": 2, "health_timeout_s": 3}
    config = rack.config(0, (1, 2), update=update, hooks={"health_check": ["test ! -e ~/sick"]})
    new = changed(config, worker_setup_commands=["true"])
    async with taken_down(config) as cluster:
        await cluster.up()
        before = await node_ids(cluster)
        job = await cluster.submit(["python", "-c", HOLDS_AN_OBJECT % first.ip])
        await until_printed(job, "HELD")
        with pytest.raises(ApplyError, match=f"{first.ip} still has .* Nothing was killed"):
            await cluster.up(new)
        assert await node_ids(cluster) == before
        assert await job.status() is JobStatus.RUNNING

        await job.stop()
        await eventually(lambda: not raylets(first), 60)
        events = cluster.events()
        rollout = asyncio.create_task(cluster.up(new))
        async for event in events:
            if isinstance(event, StepFinished) and event.step is Step.SETUP:
                head.run("touch ~/sick")
                break
        with pytest.raises(ApplyError, match="health"):
            await rollout
        assert (await node_ids(cluster))[second.ip] == before[second.ip]
        head.run("rm ~/sick")
        assert kinds((await cluster.up()).plan) == {first.ip: "hook", second.ip: "reinit"}


@pytest.mark.slow
async def test_a_watch_brings_back_a_rebooted_head_in_containers(docker_rack):
    images, finished = docker_rack.images, []
    docker = {"image": images.v1, "run_options": images.run_options}
    config = docker_rack.config(0, (1,), docker=docker)
    async with Cluster(config, on_event=finished.append) as cluster:
        await cluster.up()
        (found,) = await find_clusters([docker_rack[1].ip], config.auth)
        assert found.running == (docker_rack[1].ip,)
        finished.clear()
        async with cluster.watch(1):
            await asyncio.to_thread(docker_rack[0].reboot)
            await eventually(
                lambda: any(isinstance(x, ApplyFinished) and x.ok for x in finished), 240
            )
        assert (await (await cluster.submit("true")).wait(120)).ok
        assert not await cluster.plan()
        await cluster.down()


@pytest.mark.slow
async def test_a_heads_new_container_is_tried_out_first(images, tmp_path):
    (tmp_path / "needs").write_text("tocrh")
    config = on_engine(images, "trial", 0)
    new = changed(
        config,
        docker={"image": images.nonroot},
        file_mounts={"~/app": str(tmp_path)},
        setup_commands=['touch ~/app/built && "$(cat ~/app/needs)"'],
    )
    async with taken_down(config) as cluster:
        await cluster.up()
        before = await node_ids(cluster)
        with pytest.raises(ApplyError, match=r"trial failed(.|\n)*tocrh: command not found"):
            await cluster.up(new)
        assert await node_ids(cluster) == before and not await cluster.plan(config)
        (tmp_path / "needs").write_text("true")
        await cluster.up(new)
        assert (await cluster.run("ls ~/app")).stdout.split() == ["built", "needs"]
