"""Handovers on real Ray: under Serve's traffic, under Ray Train, and on each provider."""

import asyncio
import sys
import time
from pathlib import Path

import pytest

from raycluster_sdk import ApplyError, Cluster
from tests.support.clusters import changed, eventually, node_ids
from tests.support.host_disk import SHARED
from tests.support.needs import require
from tests.support.rack import Rack
from tests.support.real import caller, leftovers, raylets
from tests.workloads.load import serving, under_load, write_app
from tests.workloads.test_training import Run

pytestmark = [pytest.mark.ray, pytest.mark.sshd, pytest.mark.slow, pytest.mark.timeout(1800)]

NO_CPU_ON_HEAD = {"head_start_params": {"num-cpus": 0}}
HANDOVER = {"strategy": "handover"}
# `nox -s workloads` installs Ray 2.57 there.
OLDER_RAY = Path(sys.prefix, "older-ray")


def tell(event):
    if type(event).__name__ in ("Notice", "ActionFailed", "ActionFinished"):
        print(time.strftime("%X"), event, file=sys.stderr, flush=True)


def two_replicas_on_two_workers(rack, folder, **keys):
    keys |= serving(folder, f"{SHARED}/ledger")
    return rack.config(ray=NO_CPU_ON_HEAD, update=HANDOVER, **keys), f"http://{rack[0].ip}:8000"


async def replicas(cluster):
    (application,) = (await cluster.status()).applications
    return application.running


async def test_new_code_and_then_a_new_ray_fail_no_request(tmp_path):
    require(OLDER_RAY.exists(), "this needs the older Ray that `nox -s workloads` installs")
    write_app(tmp_path, "v1")
    with Rack(3) as rack:
        config, url = two_replicas_on_two_workers(
            rack, tmp_path, activate=f". {OLDER_RAY}/bin/activate"
        )
        async with Cluster(config, on_event=tell) as cluster:
            await cluster.up()
            async with under_load(url, stream_s=25) as load:
                write_app(tmp_path, "v2")
                await cluster.up()
                print(await cluster.plan(changed(config, activate=None)))
                print(await cluster.up(changed(config, activate=None)))
                await asyncio.sleep(2)
            print(load)
            load.check(rack.shared / "ledger")
            seen = sorted((code, ray[:4]) for code, ray in load.versions)
            assert seen[:2] == [("v1", "2.57"), ("v2", "2.57")]
            status = await cluster.status()
            assert {each.ray_version for each in status.nodes} == {load.answers[-1][2]}
            assert (load.answers[-1][2] > "2.58", await replicas(cluster)) == (True, 2)
            assert [len(raylets(host)) for host in rack] == [1, 1, 1]
            assert not await cluster.plan()
            await cluster.down()
        assert [leftovers(host) for host in rack] == [[]] * 3


async def test_a_killed_caller_and_a_bad_version_fail_no_request(tmp_path):
    write_app(tmp_path, "v1")
    with Rack(3) as rack:
        config, url = two_replicas_on_two_workers(rack, tmp_path)
        async with Cluster(config, on_event=tell) as cluster:
            await cluster.up()

            async def kill_a_caller_when(reached):
                async def is_there():
                    handover = (await cluster.status()).handover
                    assert process.poll() is None, "the handover ended first"
                    return handover and reached(handover) and handover

                with caller(new) as process:
                    reading = asyncio.create_task(asyncio.to_thread(process.stdout.read))
                    print(time.strftime("%X"), "killed at", await eventually(is_there, 600))
                await reading

            async with under_load(url, stream_s=10) as load:
                write_app(tmp_path, "bad", "raise ValueError('no such model')")
                with pytest.raises(ApplyError, match="ValueError: no such model") as failure:
                    await cluster.up(changed(config, env={"VERSION": "bad"}))
                assert len(failure.value.rolled_back) == 2
                assert (await replicas(cluster), (await cluster.status()).handover) == (2, None)

                write_app(tmp_path, "v2")
                new = changed(config, env={"VERSION": "2"})
                await kill_a_caller_when(lambda x: x.phase == "starting")
                await kill_a_caller_when(lambda x: x.phase == "moving")
                await kill_a_caller_when(lambda x: len(x.old.workers) == 1)
                await kill_a_caller_when(lambda x: x.new.traffic)
                await kill_a_caller_when(lambda x: not x.old.workers)
                await cluster.up(new)
            print(load)
            load.check(rack.shared / "ledger")
            assert {code for code, _ in load.versions} == {"v1", "v2"}
            assert (await replicas(cluster), [len(raylets(x)) for x in rack]) == (2, [1, 1, 1])
            assert not await cluster.plan()
            await cluster.down()
        assert [leftovers(host) for host in rack] == [[]] * 3


async def test_train_ends_on_the_old_image_while_a_new_job_runs_on_the_new(docker_rack):
    rack, images = docker_rack, docker_rack.images
    config = rack.config(
        workers=(1,),
        docker={"image": images.v1, "run_options": images.run_options},
        ray=NO_CPU_ON_HEAD,
        shared_storage=f"{SHARED}/ray",
        update=HANDOVER,
    )
    async with Cluster(config, on_event=tell) as cluster, Cluster(config) as colleague:
        await cluster.up()
        run, before = await Run.submit(cluster, steps=120, workers=1), await node_ids(cluster)
        await run.reaches(life=1)
        handover = asyncio.create_task(cluster.up(changed(config, docker={"image": images.v2})))

        async def waits():
            assert not handover.done(), handover.result()
            shown = (await colleague.status()).handover
            return shown and shown.phase == "moving" and shown.waiting_for

        assert run.job.id in (await eventually(waits, 300))[0]
        print(await colleague.status())
        job = await colleague.submit("echo image $IMAGE_TAG")
        assert ((await job.wait(120)).ok, "image v2" in await job.logs()) == (True, True)
        assert (await colleague.run("echo $IMAGE_TAG", rack[1].ip)).stdout == "v1\n"
        assert not (await run.job.status()).is_terminal

        assert (await run.job.wait(600)).ok
        assert (await handover).interrupted == ()
        assert [(first, len(saved)) for first, saved in await run.lives()] == [(0, 120)]
        assert (await (await colleague.job(run.job.id)).wait()).ok
        status = await cluster.status()
        assert {each.image for each in status.nodes} == {images.v2}
        assert not set(before.values()) & {each.node_id for each in status.nodes}
        assert not await cluster.plan()
        await cluster.down()
    assert [host.run("docker ps -aq") for host in rack] == [""] * 3
