"""The results and logs of jobs, once Ray has forgotten them."""

import asyncio

import pytest

from raycluster_sdk import ClusterConfig, JobError, JobStatus
from raycluster_sdk.model.kept_jobs import LOG_BYTES, LogFile, Traces
from tests.support.clusters import changed, counted, hosts
from tests.support.drivers import intercept, model_of


def machines(**provider):
    return ClusterConfig.from_dict({"provider": provider, "min_workers": 1})


ENDS = {
    "restart": (hosts(), lambda it: it.up(restart=["head"])),
    "move": (hosts(), lambda it: it.up(hosts("b", "x"))),
    "image": (hosts(docker={"image": "a"}), lambda it: it.up(hosts(docker={"image": "b"}))),
    "docker": (counted(), lambda it: it.up(changed(it.config, docker={"image": "b"}))),
    "handover": (hosts(), lambda it: it.up(hosts(env={"A": "1"}, update={"strategy": "handover"}))),
    "pool": (machines(type="pool", hosts=list("pqr")), lambda it: it.up(replace=["head"])),
    "slurm": (machines(type="slurm"), lambda it: it.up(replace=["head"])),
}


@pytest.mark.parametrize("how", ENDS)
async def test_jobs_outlast_their_head(how, fake, running, connect):
    config, end = ENDS[how]
    cluster = await running(config)
    fake.on_job("good", logs="one\ntwo\n")
    fake.on_job("bad", exit_code=3, logs="oh\n")
    good = await cluster.submit("good", job_id="good", metadata={"k": "v"})
    await (await cluster.submit("bad", job_id="bad")).wait()
    await end(cluster)
    await cluster.up(restart=["head"])

    assert (await good.wait()).ok and await good.logs(tail=1) == "two\n"
    other = connect(cluster.config)
    assert [job.id for job in await other.jobs()] == ["good", "bad"]
    bad = await other.job("bad")
    assert ((await bad.stop()).exit_code, [x async for x in bad.follow()]) == (3, ["oh\n"])
    fake.on_job("good", logs="a second time\n")
    again = await other.submit("good", job_id="good", metadata={"k": "v"})
    assert (await again.logs(), again.metadata) == ("one\ntwo\n", {"k": "v"})
    with pytest.raises(JobError, match="a different job"):
        await other.submit("bad", job_id="good")
    await other.down()
    await other.up()
    assert await other.jobs() == []


@pytest.mark.parametrize("by", ["force", "crash", "supervisor"])
async def test_a_job_that_ended_with_the_head_can_run_again(by, fake, running, virtual_time):
    cluster = await running(hosts(supervise={"restart": by == "supervisor"}))
    fake.on_job("quick", logs="done\n")
    fake.on_job("long", seconds=10_000, logs="so far\n")
    await (await cluster.submit("quick", job_id="quick")).wait()
    long = await cluster.submit("long", job_id="long")
    if by != "force":
        fake.crash("h")
    await (asyncio.sleep(300) if by == "supervisor" else cluster.up(restart=["h"], force=True))

    result = await long.wait()
    assert result.status is JobStatus.FAILED and "when the head stopped" in result.message
    assert await long.logs() == "so far\n"
    fake.on_job("quick", exit_code=1)
    assert (await (await cluster.submit("quick", job_id="quick")).wait()).ok
    fake.on_job("long", logs="all of it\n")
    assert (await (await cluster.submit("long", job_id="long")).wait()).ok
    await cluster.up(restart=["h"])
    assert await (await cluster.job("long")).logs() == "all of it\n"


async def test_the_bounds(fake, running):
    cluster = await running(hosts(""))
    fake.on_job("small")
    fake.on_job("large", logs=("x" * 1023 + "\n") * 5000 + "the end\n")
    for number in range(1002):
        await cluster.submit("large" if number >= 985 else "small", job_id=f"j{number}")
    await cluster.up(restart=["head"])
    await cluster.up(restart=["head"])

    assert [job.id for job in await cluster.jobs()] == [f"j{n}" for n in range(2, 1002)]
    log = await (await cluster.job("j1001")).logs()
    assert log.startswith("[the first 926,720 bytes of this log were not kept]\nxxx")
    assert log.endswith("the end\n") and len(log) <= LOG_BYTES
    assert sum(name.endswith(".gz") for name in model_of(fake, "h").lasting) == 16
    model_of(fake, "h").sessions.clear()
    with pytest.raises(JobError, match="was not kept"):
        await (await cluster.job("j985")).logs()


async def test_a_jobs_secret_variables_are_not_kept(fake, running):
    cluster = await running(hosts())
    fake.on_job("login *")
    await cluster.submit("login hunter2-secret", env={"API_KEY": "hunter2-secret"}, job_id="a")
    await cluster.up(restart=["head"])
    assert b"hunter2" not in b"".join(model_of(fake, "h").lasting.values())
    assert "hunter2" not in str(await cluster.job("a"))


@pytest.mark.parametrize("last", ["head", "worker"])
@pytest.mark.parametrize("how", ENDS)
async def test_the_heads_stub_never_replaces_a_workers_log(how, last, fake, running):
    """As on real Ray, where both have a file of the same name."""
    config, end = ENDS[how]
    cluster = await running(config)
    fake.on_job("work")
    await (await cluster.submit("work", job_id="far")).wait()
    stub = b"2026-03-06 17:02:11,334\tINFO job_manager.py:588 -- Runtime env is setting up.\n"
    files = {True: stub, False: b"said\n"}

    async def job_traces(method, node, *args, **options):
        traces, is_head = await method(*args, **options), node.name in ("h", "head")
        await asyncio.sleep(0.02 * (is_head == (last == "head")))
        log = LogFile(job="far", path="", size=len(files[is_head]), written=2**42 + is_head)
        return Traces(traces.jobs, [log])

    async def job_logs(method, node, logs):
        return [files[node.name in ("h", "head")]]

    intercept(fake, job_traces=job_traces, job_logs=job_logs)
    await end(cluster)
    assert await (await cluster.job("far")).logs() == "said\n"
