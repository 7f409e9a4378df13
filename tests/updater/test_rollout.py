"""Changes that spare running work."""

import asyncio

import pytest

from raycluster_sdk import (
    ApplyError,
    ConfigError,
    ConflictError,
    DisruptionError,
    EngineError,
    StalePlanError,
    UnreachableError,
    VersionMismatchError,
)
from raycluster_sdk.fake.ray import FakeApi
from tests.support.clusters import (
    changed,
    counted,
    eventually,
    hosts,
    kinds,
    node_ids,
    reasons,
    steps,
)
from tests.support.drivers import intercept, model_of

NEW_SETUP = {"worker_setup_commands": ["make"]}


def stages(plan):
    return [(stage.name, "".join(stage.nodes)) for stage in plan.stages if stage.nodes]


def with_worker_image(config, image):
    return changed(config, docker={"worker_image": image})


async def images(cluster):
    return [node.image for node in (await cluster.status()).nodes]


async def test_an_idle_cluster_goes_in_parallel_after_a_canary(running, fake):
    cluster = await running(hosts("abcd"))
    result = await cluster.up(hosts("abcd", **NEW_SETUP))
    assert stages(result.plan) == [("canary", "a"), ("batch", "bcd")]
    assert steps(fake)[:6] == ["a stop", "a setup", "a start", "b stop", "c stop", "d stop"]


async def test_a_busy_cluster_is_drained_in_batches_and_grows_before_it_shrinks(running, fake):
    cluster = await running(hosts("abcd"))
    fake.on_job("train", seconds=1000)
    await cluster.submit("train")
    fake.place_work("a", seconds=0.3)
    result = await cluster.up(hosts("abce", update={"batch_size": 2}, **NEW_SETUP))
    assert stages(result.plan) == [("start", "e"), ("batch", "ab"), ("batch", "c"), ("batch", "d")]
    assert steps(fake, "a") == ["drain", "stop", "setup", "start"]
    assert steps(fake).index("a start") < steps(fake).index("c drain")
    assert result.interrupted == ()


async def test_work_that_outlasts_the_drain_is_reported(running, fake):
    cluster = await running(hosts())
    fake.place_work("a", "actor")
    plan = await cluster.plan(hosts(update={"drain_timeout_s": 0.05}, **NEW_SETUP))
    assert [(work.kind, work.node) for work in plan.at_risk] == [("actor", "a")]
    assert (await cluster.apply(plan, force=True)).interrupted == plan.at_risk


async def test_a_refused_drain_still_waits_for_the_work(running, fake):
    cluster = await running(hosts())
    fake.place_work("a", seconds=0.3)
    fake.fail("a", "drain")
    assert (await cluster.up(hosts(**NEW_SETUP))).interrupted == ()
    assert not await cluster.plan()


async def test_the_first_failed_batch_halts_and_the_old_config_restores(running, fake):
    cluster = await running(hosts("abc"))
    before = await node_ids(cluster)
    fake.on_command("make", exit_code=1)
    with pytest.raises(ApplyError) as raised:
        await cluster.up(hosts("abc", **NEW_SETUP))
    assert (list(raised.value.failed), raised.value.skipped) == (["a"], ("b", "c"))
    assert kinds((await cluster.up(hosts("abc"))).plan) == {"a": "reinit"}
    after = await node_ids(cluster)
    assert [name for name in before if before[name] != after[name]] == ["a"]


async def test_a_worker_that_is_lost_in_its_batch_halts_the_rollout(running, fake):
    cluster = await running(hosts("abc"))
    fake.fail("a", "setup", error=UnreachableError("a", "cut"))
    with pytest.raises(ApplyError) as raised:
        await cluster.up(hosts("abc", **NEW_SETUP, update={"min_ready": 1}))
    assert (list(raised.value.failed), raised.value.skipped) == (["a"], ("b", "c"))


async def test_a_missing_image_stops_nothing(running, fake):
    cluster = await running(counted())
    fake.fail("worker-1", "pull", error=EngineError("no such image"))
    with pytest.raises(ApplyError, match="no such image"):
        await cluster.up(counted(2, "app:2"))
    assert {step.split()[1] for step in steps(fake)} == {"pull"}
    assert not await cluster.plan(counted())


@pytest.mark.parametrize("whole_cluster", [False, True])
async def test_a_failed_image_is_rolled_back(running, fake, whole_cluster):
    config = counted(3, update={"rollback": True})
    cluster = await running(config)
    fake.fail("worker-1", "start")
    key = "image" if whole_cluster else "worker_image"
    events = cluster.events()
    with pytest.raises(ApplyError) as raised:
        await cluster.up(changed(config, docker={key: "app:2"}))
    events.close()
    assert any(["rolling back" in str(event) async for event in events])
    assert list(raised.value.failed) == ["worker-1"]
    assert {"worker-0", "worker-1"} <= set(raised.value.rolled_back)
    assert not set(raised.value.succeeded) & set(raised.value.rolled_back)
    assert await images(cluster) == ["app:1"] * 4
    assert not await cluster.plan(config)


async def test_a_rollback_returns_to_the_old_build_of_a_moved_tag(running, fake):
    cluster = await running(counted(update={"rollback": True}))
    fake.publish_image("app:1")
    plan = await cluster.plan()
    fake.fail("head", "start")
    with pytest.raises(ApplyError, match="rolled back"):
        await cluster.up()
    assert (await cluster.status()).ready
    assert reasons(await cluster.plan(), "head") == reasons(plan, "head")


@pytest.mark.parametrize("persist", [False, True])
async def test_killing_a_job_needs_force(running, fake, persist):
    config = hosts(ray={"persist_head": persist})
    cluster = await running(config)
    fake.on_job("train", seconds=1000)
    await cluster.submit("train", job_id="run-1")
    edit = changed(config, head_setup_commands=["make"])
    assert "job run-1" in str(await cluster.plan(edit))
    with pytest.raises(DisruptionError, match="run-1"):
        await cluster.up(edit)
    assert steps(fake) == []
    assert [work.id for work in (await cluster.up(edit, force=True)).interrupted] == ["run-1"]


async def test_a_persistent_head_comes_back_to_its_workers(running, fake):
    config = counted(ray={"persist_head": True}, hooks={"on_ready": ["go"]})
    cluster = await running(config)
    await cluster.up(changed(config, docker={"head_image": "app:2"}))
    fake.crash("head")
    assert kinds((await cluster.up()).plan) == {"head": "restart"}
    assert {step.split()[0] for step in steps(fake)} == {"head"}
    assert "head on_ready" not in steps(fake)
    assert (await cluster.plan(changed(cluster.config, ray={"port": 7000}))).loses_state


@pytest.mark.parametrize("env", [{"RAY_AUTH_TOKEN": "a-new-token"}, {"RAY_AUTH_MODE": "disabled"}])
async def test_authentication_changed_through_env_ends_a_kept_state(running, env):
    cluster = await running(counted(ray={"persist_head": True}))
    assert not (await cluster.plan(changed(cluster.config, env={"OTHER": "1"}))).loses_state
    assert (await cluster.up(changed(cluster.config, env=env))).plan.loses_state
    assert await cluster.auth_token() == env.get("RAY_AUTH_TOKEN")


async def test_scaling_with_a_token_that_the_head_does_not_have(running, connect, fake):
    await running(counted(1))
    with pytest.raises(ConfigError, match=r"RAY_AUTH_TOKEN.*call up\(\) first"):
        await connect(counted(1, env={"RAY_AUTH_TOKEN": "a-new-token"})).scale(2)
    assert steps(fake) == []


@pytest.mark.parametrize("setup", [[], ["make"]])
async def test_a_version_mismatch_is_found_before_anything_stops(running, fake, setup):
    config = counted(setup_commands=setup)
    cluster = await running(config)
    fake.publish_image("app:2", python="3.12.1")
    with pytest.raises(VersionMismatchError) as raised:
        await cluster.up(with_worker_image(config, "app:2"))
    assert [line.split() for line in str(raised.value).splitlines()[1:]] == [
        ["node", "Ray", "Python"],
        ["head", "2.61.0", "3.11.0"],
        ["worker-0", "2.61.0", "3.12.1"],
        ["worker-1", "2.61.0", "3.12.1"],
    ]
    assert {step.split()[1] for step in steps(fake)} == ({"pull", "trial"} if setup else {"pull"})


async def test_a_mismatch_at_the_start_gets_the_table_too(running, fake):
    cluster = await running(counted())
    fake.publish_image("app:2", ray="2.62.0")
    config = changed(with_worker_image(counted(), "app:2"), worker_setup_commands=["make"])
    await cluster.down()
    with pytest.raises(ApplyError, match=r"worker-\d +2\.62\.0"):
        await cluster.up(config)


async def test_a_new_version_everywhere_is_one_stop_and_start(running, fake):
    cluster = await running(counted(ray={"persist_head": True}))
    fake.publish_image("app:2", ray="2.62.0")
    plan = await cluster.plan(counted(2, "app:2", ray={"persist_head": True}))
    assert [name for name, _ in stages(plan)] == ["prepare", "stop", "stop", "start"]
    assert "versions: Ray 2.61.0, Python 3.11.0 -> Ray 2.62.0, Python 3.11.0" in str(plan)
    await cluster.apply(plan)
    assert not await cluster.plan()


async def test_a_job_that_arrives_during_the_pull_is_spared(running, connect, fake):
    cluster = await running(counted())
    fake.on_job("train", seconds=1000)
    fake.delay("head", "pull", seconds=0.3)
    change = asyncio.create_task(cluster.up(counted(2, "app:2")))
    await eventually(lambda: "head pull" in steps(fake), 5)
    await connect(counted()).submit("train")
    with pytest.raises(DisruptionError):
        await change
    assert not await cluster.plan()


@pytest.mark.parametrize("reviewed", [True, False])
async def test_versions_that_only_the_pull_reveals(running, fake, monkeypatch, reviewed):
    cluster = await running(counted(ray={"persist_head": True}))
    fake.publish_image("app:2", ray="2.62.0")

    async def once_pulled(versions, node, source):
        return await versions(source) if "head pull" in steps(fake) else None

    intercept(fake, versions=once_pulled)
    config = counted(2, "app:2", ray={"persist_head": True})
    if reviewed:
        with pytest.raises(StalePlanError, match="state cannot be kept"):
            await cluster.apply(await cluster.plan(config))
        assert "head stop" not in steps(fake)
    assert (await cluster.up(config)).plan.loses_state


async def test_a_store_that_has_gone_means_a_new_start_for_all(running, fake):
    cluster = await running(counted(ray={"persist_head": True}, hooks={"on_ready": ["go"]}))
    fake.crash("head")
    model_of(fake, "head").stores.clear()
    await cluster.up()
    assert {"worker-0 start", "head on_ready"} <= set(steps(fake))
    assert not await cluster.plan()


async def test_a_dashboard_that_gives_no_answer_is_restarted_only_with_force(running, monkeypatch):
    cluster = await running(hosts())
    nodes, (stuck, *_) = FakeApi.nodes, (await node_ids(cluster)).values()

    async def silent(api, node_id=None):
        if api.reach().head_id == stuck:
            raise UnreachableError("h", "timed out")
        return await nodes(api, node_id)

    monkeypatch.setattr(FakeApi, "nodes", silent)
    assert reasons(await cluster.plan(), "h") == ["dashboard: not answering -> running"]
    with pytest.raises(ConflictError, match="jobs that we cannot see: timed out"):
        await cluster.up()
    await cluster.up(force=True)
    assert not await cluster.plan()


async def test_a_stopped_container_can_give_way_to_a_bare_node(running, fake):
    cluster = await running(hosts(docker={"image": "app:1"}))
    fake.crash("a")
    await cluster.up(hosts())
    assert steps(fake, "a") == ["stop", "container", "start"]
