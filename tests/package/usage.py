"""Typical use, on the fake. It is run, and checked by strict mypy, against an installed package."""

import asyncio
from pathlib import Path
from typing import assert_type

import attrs

from raycluster_sdk import (
    ActionKind,
    ApplyError,
    ApplyResult,
    Cluster,
    ClusterConfig,
    CommandResult,
    Event,
    FakeProvider,
    JobResult,
    JobStatus,
    Plan,
    ProviderConfig,
    Updater,
    WorkerGroup,
    blocking,
    run_job,
)

CONFIG = ClusterConfig(
    cluster_name="typed",
    provider=ProviderConfig(type="fake"),
    min_workers=1,
    max_workers=3,
    setup_commands=["pip install torch"],
    env={"HF_HOME": "/data/hf"},
    worker_groups={"gpu": WorkerGroup(resources={"A100": 1}, min_workers=1, max_workers=1)},
)


def fake() -> FakeProvider:
    provider = FakeProvider()
    provider.on_command("hostname", stdout="somewhere\n")
    provider.on_job("python train.py", logs="trained\n")
    return provider


def configs(path: Path) -> None:
    assert_type(ClusterConfig.local("demo", workers=2), ClusterConfig)
    path.write_text(CONFIG.to_yaml())
    assert ClusterConfig.from_yaml(path) == ClusterConfig.from_dict(CONFIG.to_dict())


async def life_cycle() -> None:
    events: list[Event] = []
    async with Cluster(CONFIG, provider=fake(), on_event=events.append) as cluster:
        plan = Plan.from_json((await cluster.plan()).to_json())
        assert {action.kind for action in plan.actions} == {ActionKind.CREATE}
        assert_type(await cluster.apply(plan), ApplyResult)
        await cluster.scale(2, group="worker")
        changed = attrs.evolve(CONFIG, env={"HF_HOME": "/scratch"})
        for action in (await cluster.plan(changed)).actions:
            assert_type([reason.field for reason in action.reasons], list[str])
        await cluster.up(changed, force=True)
        status = await cluster.status()
        assert assert_type(status.ready, bool)
        assert "gpu-0" in assert_type([node.name for node in status.nodes], list[str])
        await commands_and_jobs(cluster)
        await cluster.down()
    assert events


async def commands_and_jobs(cluster: Cluster) -> None:
    assert assert_type((await cluster.run("hostname", node="head")).stdout, str) == "somewhere\n"
    assert_type(await cluster.run_all("hostname", check=False), dict[str, CommandResult])
    await cluster.upload(Path(__file__), "~/usage.py")
    await cluster.download("~/usage.py", "copy.txt")
    assert_type(await cluster.dashboard_url(), str)
    job = await cluster.submit("python train.py", job_id="run-1", env={"SEED": "1"})
    assert assert_type([line async for line in job.follow()], list[str]) == ["trained\n"]
    done = await job.wait(timeout=60)
    assert (done.status, assert_type(done.exit_code, int | None)) == (JobStatus.SUCCEEDED, 0)


async def failures() -> list[str]:
    provider = fake()
    provider.fail("gpu-0", "setup")
    async with Updater(provider) as updater:
        try:
            await updater.apply(await updater.plan(CONFIG))
        except ApplyError as error:
            return list(error.failed)
    return []


def without_await() -> None:
    with blocking.Cluster(CONFIG, provider=fake()) as cluster:
        assert_type(cluster.apply(cluster.plan()), ApplyResult)
        assert assert_type(cluster.run("hostname"), CommandResult).ok
        job = cluster.submit("python train.py")
        assert assert_type(list(job.follow()), list[str]) == ["trained\n"]
        assert assert_type(job.wait(), JobResult).ok
        cluster.down()
    assert assert_type(blocking.run_job(CONFIG, "python train.py", provider=fake()), JobResult).ok


async def main() -> None:
    await life_cycle()
    assert await failures() == ["gpu-0"]
    assert assert_type(await run_job(CONFIG, "python train.py", provider=fake()), JobResult).ok


if __name__ == "__main__":
    configs(Path("written.yaml"))
    asyncio.run(main())
    without_await()
