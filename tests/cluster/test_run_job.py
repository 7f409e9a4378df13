"""Calls of `run_job` that share a cluster."""

import asyncio
import json
import subprocess
import sys

import pytest

from raycluster_sdk import Cluster, DisruptionError, run_job
from raycluster_sdk.cluster.stay import Stay
from raycluster_sdk.model.ray_api import Work
from tests.support.clusters import counted, eventually, hosts, node_ids
from tests.support.real import leftovers

IN_A_PROCESS = """
import json, sys
from raycluster_sdk import ClusterConfig, blocking

result = blocking.run_job(ClusterConfig.from_dict(json.loads(sys.argv[1])), sys.argv[2])
print(result.status, result.logs.split()[-1], result.cleanup_error)
"""
LEAVES_AN_ACTOR = (
    'python -c \'import ray; a = ray.remote(type("A", (), {})).options(name="a",'
    ' lifetime="detached").remote(); ray.get(a.__ray_ready__.remote())\''
)


@pytest.fixture
def start(fake, virtual_time):
    """Starts a call whose job takes so many seconds."""

    def start(seconds, config=None, **options):
        fake.on_job(f"train {seconds}", seconds=seconds, logs="done")
        call = run_job(config or counted(), f"train {seconds}", provider=fake, **options)
        return asyncio.create_task(call)

    return start


async def is_up(connect, config=None):
    return bool(await node_ids(connect(config or counted())))


def went_well(*results):
    return {(each.ok, each.logs, each.cleanup_error) for each in results} == {(True, "done", None)}


@pytest.mark.parametrize("config", [counted(), hosts()])
@pytest.mark.parametrize("seconds", [(1, 500), (500, 1), (0, 0), (5, 5, 5, 5), (0, 2, 4)])
async def test_each_gets_its_result_and_the_last_takes_the_cluster_down(
    start, connect, config, seconds
):
    assert went_well(*await asyncio.gather(*(start(each, config) for each in seconds)))
    assert not await is_up(connect, config)


@pytest.mark.parametrize("slow", ["submit", "with_logs"])
async def test_a_call_whose_job_is_not_running_keeps_the_cluster_too(
    start, connect, monkeypatch, slow
):
    usual = getattr(Stay, slow)

    async def slowly(stay, *arguments, **keys):
        await asyncio.sleep(1000 if stay._run.job == "slow" else 0)
        return await usual(stay, *arguments, **keys)

    monkeypatch.setattr(Stay, slow, slowly)
    first, second = start(30), start(1, job_id="slow")
    assert went_well(await first) and not second.done() and await is_up(connect)
    assert went_well(await second) and not await is_up(connect)


async def test_a_call_that_was_killed_keeps_nothing_once_its_job_has_ended(start, connect, fake):
    fake.on_job("orphan", seconds=5)
    killed = Stay(connect(counted()), "orphan", keep=False)
    await killed.up()
    await killed.submit("orphan")
    assert went_well(await start(1)) and await is_up(connect)
    assert went_well(await start(10)) and not await is_up(connect)


@pytest.mark.parametrize("same_job", [False, True])
async def test_a_cancelled_call_stops_no_job_that_another_waits_for(start, connect, same_job):
    first, second = start(100, job_id="one"), start(100, job_id="one" if same_job else "two")
    await asyncio.sleep(50)
    first.cancel()
    await asyncio.wait([first])
    status = await (await connect(counted()).job("one")).status()
    assert status == ("RUNNING" if same_job else "STOPPED")
    assert went_well(await second) and not await is_up(connect)


@pytest.mark.parametrize("wish", ["keep", "up"])
async def test_a_cluster_that_somebody_has_asked_for_stays(start, connect, wish):
    first = start(100)
    await asyncio.sleep(50)
    await (start(1, keep=True) if wish == "keep" else connect(counted()).up())
    assert went_well(await first, await start(1)) and await is_up(connect)


async def test_someone_elses_job_keeps_the_cluster_for_a_later_call(start, connect, fake):
    call = start(100)
    await asyncio.sleep(50)
    fake.on_job("other", seconds=1000)
    other = await connect(counted()).submit("other", job_id="theirs")
    result = await call
    assert result.ok and isinstance(result.cleanup_error, DisruptionError)
    assert "job theirs" in str(result.cleanup_error) and (await other.wait()).ok
    assert went_well(await start(1)) and not await is_up(connect)


async def test_what_the_calls_own_jobs_leave_behind_goes_with_the_cluster(start, connect, fake):
    calls = [start(100, job_id="early"), start(200)]
    await asyncio.sleep(50)
    ray = fake._running("head", None).ray
    ray.placed[Work("actor", "1", "", ray.head_id, job="early", detached=True)] = float("inf"), {}
    assert went_well(*await asyncio.gather(*calls)) and not await is_up(connect)


async def test_so_does_what_the_configs_hooks_start(start, connect, fake):
    def on_event(event):
        if type(event).__name__ == "StepFinished" and event.step == "on_ready":
            fake.deploy("model", 1)

    config = counted(hooks={"on_ready": ["serve deploy model.yaml"]})
    assert went_well(await start(1, config, on_event=on_event))
    assert not await is_up(connect, config)


@pytest.mark.ray
@pytest.mark.slow
async def test_two_processes_share_a_real_cluster(rack):
    head, config = rack[0], rack.config(0, (), update={"lock_timeout_s": 300})

    def start(entrypoint):
        argv = [sys.executable, "-c", IN_A_PROCESS, json.dumps(config.to_dict()), entrypoint]
        return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)

    def waits(name):
        return f"touch ~/{name}; while [ -e ~/{name} ]; do sleep 0.1; done; echo ended-$((1 + 1))"

    with start(f"{LEAVES_AN_ACTOR} && {waits('first')}") as first, start(waits("second")) as second:
        try:
            for name in ("first", "second"):
                await eventually(head.path(f"~/{name}").exists, 300)
            for name, process in (("first", first), ("second", second)):
                async with Cluster(config) as cluster:
                    assert (await cluster.status()).ready
                head.path(f"~/{name}").unlink()
                assert await asyncio.to_thread(process.stdout.read) == "SUCCEEDED ended-2 None\n"
        finally:
            first.kill()
            second.kill()
    assert leftovers(head) == []
