"""Nodes that acquire and release machines, on the fake."""

import asyncio

import pytest

from raycluster_sdk import (
    ApplyError,
    Cluster,
    ClusterConfig,
    ConflictError,
    DeadlineError,
    DisruptionError,
    NodeCondition,
    Plan,
    StalePlanError,
    Step,
)
from raycluster_sdk.events import Output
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

pytestmark = pytest.mark.usefixtures("virtual_time")


def leased(workers=2, **keys):
    basics = {"cluster_name": "demo", "provider": {"type": "custom"}, "min_workers": workers}
    return ClusterConfig.from_dict({**basics, **keys})


async def held(cluster):
    return {node.name: node.machine for node in (await cluster.status()).nodes if node.machine}


async def condition(cluster, name):
    return next((x.state, x.detail) for x in (await cluster.status()).nodes if x.name == name)


@pytest.mark.parametrize("docker", [None, {"image": "app:1"}])
async def test_machines_are_acquired_first_and_released_last(connect, fake, docker):
    cluster = connect(leased(1, docker=docker, setup_commands=["make"], max_workers=3))
    plan = await cluster.plan()
    assert kinds(plan) == {"head": "create", "worker-0": "create"}
    assert not steps(fake)
    await cluster.apply(Plan.from_json(plan.to_json()))
    assert sorted(steps(fake)[:2]) == ["head acquire", "worker-0 acquire"]
    assert steps(fake, "head")[1:] == ["pull", "container"] * bool(docker) + ["setup", "start"]
    assert not await cluster.plan()
    await cluster.scale(3)
    assert len(set((await held(cluster)).values())) == 4
    await cluster.scale(1)
    assert steps(fake, "worker-2")[-3:] == ["stop", "remove", "release"]
    await cluster.down()
    assert steps(fake)[-1] == "head release"
    assert await fake.machines(cluster.config) == {}


@pytest.mark.parametrize("config", [hosts(), counted()])
async def test_other_providers_never_see_the_new_steps(connect, fake, config):
    cluster = connect(config)
    await cluster.up()
    await cluster.down()
    assert not {Step.ACQUIRE, Step.RELEASE} & {call.step for call in fake.calls}


async def test_a_slow_machine_is_pending_with_its_reason(connect, fake):
    events = []
    cluster, other = connect(leased(1), on_event=events.append), connect(leased(1))
    fake.queue("worker-0", reason="Priority")
    starting = asyncio.create_task(cluster.up())
    await eventually(lambda: any(isinstance(e, Output) and "Priority" in e.line for e in events), 5)
    assert await condition(other, "worker-0") == (NodeCondition.PENDING, "Priority")
    fake.queue("worker-0", seconds=0)
    await starting
    assert (await other.status()).ready


async def test_a_machine_that_never_comes_keeps_its_place_until_down(connect, fake):
    cluster = connect(leased(update={"acquire_timeout_s": 0.05}))
    fake.queue("worker-1")
    with pytest.raises(ApplyError, match=r"no machine came.*pending \(Resources\)") as caught:
        await cluster.up()
    assert isinstance(caught.value.failed["worker-1"], DeadlineError)
    assert set(caught.value.succeeded) == {"head", "worker-0"}
    before = await held(cluster)
    assert "pending (Resources)" in str(await cluster.plan())
    with pytest.raises(ApplyError):
        await cluster.up()
    assert await held(cluster) == before
    await cluster.down()
    assert await fake.machines(cluster.config) == {}


async def test_min_ready_does_not_wait_for_the_rest(connect, fake):
    cluster = connect(leased(update={"min_ready": 1}))
    fake.queue("worker-1")
    assert list((await cluster.up()).failed) == ["worker-1"]
    before = await held(cluster)
    fake.queue(seconds=0)
    await cluster.up()
    assert (await cluster.status()).ready
    assert await held(cluster) == before


async def test_workers_stop_waiting_once_the_head_has_failed(connect, fake):
    fake.queue("worker-0")
    fake.fail("head", "acquire")
    with pytest.raises(ApplyError) as caught:
        await connect(leased(1)).up()
    assert list(caught.value.failed) == ["head"]


async def test_losing_a_race_is_a_conflict_or_a_wait(connect, fake):
    fake.fail(step="acquire", times=3, error=ConflictError("all are taken"))
    with pytest.raises(ConflictError, match="all are taken"):
        await connect(leased(0, update={"acquire_timeout_s": 0})).up()
    assert (await connect(leased(0)).up()).succeeded == ("head",)


@pytest.mark.parametrize("then", ["up", "down"])
async def test_a_caller_that_dies_before_the_first_record_leaks_nothing(connect, fake, then):
    fake.queue()
    starting = asyncio.create_task(connect(leased()).up())
    await eventually(lambda: len(steps(fake)) == 3, 5)
    starting.cancel()
    await asyncio.wait([starting])
    fake.queue(seconds=0)
    cluster = connect(leased(1))
    before = await held(cluster)
    assert len(before) == 3
    await getattr(cluster, then)()
    kept = ("head", "worker-0") if then == "up" else ()
    assert await held(cluster) == {name: before[name] for name in kept}


async def test_a_lost_worker_is_replaced_with_its_cause(running, fake):
    cluster = await running(leased())
    before = await node_ids(cluster)
    fake.preempt("worker-0", "cancelled by 1000")
    state, detail = await condition(cluster, "worker-0")
    assert state is NodeCondition.STOPPED
    assert "cancelled by 1000" in detail
    plan = await cluster.plan()
    assert kinds(plan) == {"worker-0": "replace"}
    assert "cancelled by 1000" in reasons(plan, "worker-0")[0]
    await cluster.up()
    assert steps(fake, "worker-0") == ["release", "acquire", "start"]
    after = await node_ids(cluster)
    assert {name for name in after if after[name] != before[name]} == {"worker-0"}


async def test_a_lost_head_keeps_the_workers_machines_and_their_count(running, fake):
    cluster = await running(leased(1, max_workers=2))
    await cluster.scale(2)
    before = await held(cluster)
    fake.preempt("head")
    assert kinds(await cluster.plan()) == {
        "head": "replace",
        "worker-0": "restart",
        "worker-1": "restart",
    }
    await cluster.up()
    after = await held(cluster)
    assert {name for name in before if after[name] != before[name]} == {"head"}
    assert not await cluster.plan()


async def test_an_expiring_worker_is_drained_before_it_moves(running, fake):
    cluster = await running(leased())
    fake.place_work("worker-1", seconds=0.3)
    fake.preempt("worker-1", "its time limit is near", warn=True)
    result = await cluster.up()
    assert steps(fake, "worker-1") == ["drain", "stop", "remove", "release", "acquire", "start"]
    assert not result.interrupted


async def test_machine_settings_replace_and_others_keep_the_machine(running, fake):
    cluster = await running(leased(docker={"image": "app:1"}, machine={"size": "small"}))
    before = await held(cluster)
    await cluster.up(changed(cluster.config, env={"A": "b"}, docker={"image": "app:2"}))
    assert await held(cluster) == before
    bigger = changed(cluster.config, machine={"size": "large"})
    plan = await cluster.plan(bigger)
    assert set(kinds(plan).values()) == {"replace"}
    assert "machine: size=small -> size=large" in reasons(plan, "head")
    fake.on_job("train", seconds=60)
    await cluster.submit("train")
    with pytest.raises(DisruptionError):
        await cluster.up(bigger)
    assert await held(cluster) == before
    await cluster.up(bigger, force=True)
    assert not set((await held(cluster)).values()) & set(before.values())
    assert not await cluster.plan()


@pytest.mark.parametrize("step", ["stop", "remove", "acquire", "start"])
async def test_a_move_that_was_cut_short_is_finished(running, fake, step):
    cluster = await running(leased(1))
    before = await held(cluster)
    bigger = changed(cluster.config, worker_groups={"worker": {"machine": {"size": "large"}}})
    fake.fail("worker-0", step)
    with pytest.raises(ApplyError):
        await cluster.up(bigger)
    await cluster.up(bigger)
    assert (await held(cluster))["worker-0"] != before["worker-0"]
    assert not await cluster.plan()


async def test_a_plan_goes_stale_when_a_machine_is_lost(running, fake):
    cluster = await running(leased(1))
    plan = await cluster.plan(changed(cluster.config, env={"A": "b"}))
    fake.preempt("worker-0")
    with pytest.raises(StalePlanError, match="worker-0"):
        await cluster.apply(plan)


async def test_autoscaling_leaves_a_worker_queued_for_as_long_as_it_is_wanted(running, fake):
    cluster = await running(leased(0, max_workers=1, head={"resources": {"CPU": 0}}))
    fake.queue()
    fake.set_demand([{"CPU": 1}])
    async with cluster.autoscale(interval=1):
        await eventually(lambda: [call.step for call in fake.calls].count("hold") >= 3, 300)
        assert steps(fake, "worker-0") == ["acquire"]
        fake.set_demand()
        await eventually(lambda: "release" in steps(fake, "worker-0"), 300)


async def test_check_before_and_after_up(fake):
    async with Cluster(leased(1), provider=fake) as cluster:
        assert {each.subject for each in (await cluster.check()).findings} == {"machine"}
        await cluster.up()
        assert (await cluster.check()).ok
        fake.preempt("worker-0")
        assert not (await cluster.check()).ok


async def test_watch_replaces_lost_and_expiring_workers_and_never_an_expiring_head(running, fake):
    cluster = await running(leased())
    before = await held(cluster)
    fake.queue("worker-0", seconds=30)
    fake.preempt("worker-0")
    for name in ("head", "worker-1"):
        fake.preempt(name, "its time limit is near", warn=True)
    async with cluster.watch(interval=1):
        await eventually(lambda: {"worker-0 start", "worker-1 start"} <= set(steps(fake)), 300)
    after = await held(cluster)
    assert {name for name in before if after[name] != before[name]} == {"worker-0", "worker-1"}
    assert steps(fake, "worker-0").count("release") == 1


async def test_asking_for_a_replacement_gets_a_new_machine(running):
    cluster = await running(leased(1))
    before = await held(cluster)
    await cluster.up(replace=["worker-0"])
    assert (await held(cluster))["worker-0"] != before["worker-0"]


@pytest.mark.parametrize("lost", [None, "head"])
async def test_new_setup_commands_together_with_new_machines(running, fake, lost):
    cluster = await running(leased(setup_commands=["old"]))
    keys = {} if lost else {"machine": {"size": "large"}}
    if lost:
        fake.preempt(lost)
    async with asyncio.timeout(20):
        await cluster.up(changed(cluster.config, setup_commands=["new"], **keys))
    assert not await cluster.plan()


@pytest.mark.parametrize("moving", ["head", "worker"])
async def test_python_environments_are_built_on_new_machines(running, fake, moving):
    keys = {"python_env": {"packages": ["ray[default]"]}, "initialization_commands": ["old"]}
    cluster = await running(leased(1, **keys))
    section = {"machine": {"size": "large"}}
    keys = {"head": section} if moving == "head" else {"worker_groups": {"worker": section}}
    async with asyncio.timeout(20):
        await cluster.up(
            changed(cluster.config, min_workers=2, initialization_commands=["new"], **keys)
        )
    done = steps(fake, "head" if moving == "head" else "worker-0")
    assert done.index("stop") < done.index("acquire") < done.index("build") < done.index("start")
    assert not await cluster.plan()
