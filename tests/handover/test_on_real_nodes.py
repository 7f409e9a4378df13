"""A handover under a job, with real Ray on each kind of machine."""

import asyncio

import pytest

from raycluster_sdk import Cluster
from raycluster_sdk.model.requests import Command
from tests.support.clusters import changed, eventually, node_ids
from tests.support.pool import claimed, pool_config, pool_files
from tests.support.rack import Rack
from tests.support.real import engine_leftovers, leftovers, local_docker, on_engine, taken_down
from tests.support.slurm import Slurm

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]

KEYS = {"update": {"strategy": "handover"}, "env": {"VERSION": "1"}}
NEW = {"env": {"VERSION": "2"}}
WAITS = "echo began $VERSION; until [ -e /tmp/end ]; do sleep 0.2; done; echo ended"


async def hand_over_under_a_job(cluster, new, meanwhile=None):
    before, old = await node_ids(cluster), await cluster.submit(WAITS)
    old_head = await cluster._handle.node("head")
    handover = asyncio.create_task(cluster.up(new))
    async with Cluster(cluster.config) as other:

        async def waits():
            assert not handover.done(), handover.result()
            shown = (await other.status()).handover
            return shown and shown.phase == "moving" and shown

        shown = await eventually(waits, 300)
        assert shown.old.workers == tuple(before)[1:]
        job = await other.submit("echo began $VERSION")
        assert ((await job.wait(120)).ok, "began 2" in await job.logs()) == (True, True)
        if meanwhile:
            await meanwhile(other, shown)
        await other.provider.driver(old_head).run(Command(text="touch /tmp/end"))
    assert (await old.wait(60)).ok
    assert (await handover).interrupted == ()
    assert {"began 1", "ended"} <= set((await old.logs()).splitlines())
    async with Cluster(new) as fresh:
        assert {x.stdout for x in (await fresh.run_all("echo $VERSION")).values()} == {"2\n"}
        after = await node_ids(fresh)
        assert (len(after), set(after.values()) & set(before.values())) == (len(before), set())
        assert not await fresh.plan()


async def test_on_an_engine(images, tmp_path):
    (tmp_path / "code").write_text("old")
    config = on_engine(images, "handover", file_mounts={"/app": str(tmp_path)}, **KEYS)

    async def only_the_head_has_the_new_files(other, _):
        found = await other.run_all("cat /app/code")
        assert [each.stdout for each in found.values()] == ["new", "old"]

    async with taken_down(config) as cluster:
        await cluster.up()
        await cluster.run("echo mine >/app/model")
        (tmp_path / "code").write_text("new")
        await hand_over_under_a_job(
            cluster, changed(config, **NEW), only_the_head_has_the_new_files
        )
        assert (await cluster.run("cat /app/model")).stdout == "mine\n"
        await cluster.down(volumes=True)
    assert engine_leftovers(local_docker, config.cluster_name) == []


@pytest.mark.slow
async def test_on_a_pool_with_a_spare_host_and_a_gpu_on_the_head(rack):
    config = changed(pool_config(rack, **KEYS), head={"resources": {"GPU": 1}})
    use_gpu = (
        "import ray; ray.init(); task = ray.remote(num_gpus=1, num_cpus=0)(lambda: 1).remote();"
        " print('ran', len(ray.wait([task], timeout={})[0]))"
    )

    async def the_spare_has_joined_and_the_gpu_waits(other, shown):
        assert (len(shown.new.workers), len(claimed(rack))) == (1, 3)
        assert "ran 0" in (await other.run(["python", "-c", use_gpu.format(10)])).stdout

    async with Cluster(config) as cluster:
        await cluster.up()
        new = changed(config, **NEW)
        await hand_over_under_a_job(cluster, new, the_spare_has_joined_and_the_gpu_waits)
        assert "ran 1" in (await cluster.run(["python", "-c", use_gpu.format(60)])).stdout
        assert len(claimed(rack)) == 2
        async with await Cluster.attach(claimed(rack)[-1], auth=config.auth) as attached:
            assert attached.config.env == new.env
        await cluster.down()
    assert ([leftovers(host) for host in rack], pool_files(rack)) == ([[]] * len(rack), [])


@pytest.mark.sshd
@pytest.mark.slow
async def test_on_slurm():
    with Rack(3, shared_home=True) as rack, Slurm(rack) as slurm:
        config = slurm.config(**KEYS)
        async with Cluster(config) as cluster:
            await cluster.up()
            jobs = slurm.jobs()
            await hand_over_under_a_job(cluster, changed(config, **NEW))
            assert slurm.jobs() == jobs
            await cluster.down()
        assert (slurm.jobs(), rack[0].run("ls -A ~/.local/state", check=False)) == ({}, "")
