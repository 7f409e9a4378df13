"""Many waits for jobs share one poll."""

import asyncio

import pytest

from raycluster_sdk import DeadlineError, JobError
from raycluster_sdk.fake.ray import FakeApi
from tests.support.clusters import counted


@pytest.fixture
async def cluster(running, fake):
    fake.on_job("short", seconds=0.5)
    fake.on_job("endless", seconds=600)
    return await running(counted(0))


async def test_a_hundred_waits_ask_no_more_than_one(cluster, monkeypatch):
    jobs, asked = [await cluster.submit("short") for _ in range(100)], []
    for name in ("job", "jobs"):
        call = getattr(FakeApi, name)
        monkeypatch.setattr(
            FakeApi, name, lambda *given, call=call: asked.append(1) or call(*given)
        )
    before = asyncio.all_tasks()
    results = await asyncio.gather(*(job.wait() for job in jobs))
    assert [(each.id, each.ok) for each in results] == [(job.id, True) for job in jobs]
    assert 0 < len(asked) < 15
    assert asyncio.all_tasks() == before


async def test_each_wait_has_its_own_end(cluster):
    short, endless = await cluster.submit("short"), await cluster.submit("endless")
    given_up, staying = asyncio.create_task(short.wait()), asyncio.create_task(endless.wait())
    with pytest.raises(DeadlineError, match=endless.id):
        await endless.wait(0.05)
    given_up.cancel()
    assert (await short.wait()).ok
    assert not staying.done()
    await endless.stop()
    assert (await staying).status == "STOPPED"


async def test_a_job_that_ray_forgot_fails_only_its_own_wait(cluster):
    lost = await cluster.submit("endless")
    await cluster.down()
    await cluster.up()
    jobs = [lost, *[await cluster.submit("short") for _ in range(5)]]
    error, *results = await asyncio.gather(*(job.wait() for job in jobs), return_exceptions=True)
    assert isinstance(error, JobError)
    assert [each.ok for each in results] == [True] * 5
