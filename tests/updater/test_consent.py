"""What guards running work, what `force` means, and waiting for work to end."""

import asyncio
import math

import pytest

from raycluster_sdk import (
    ApplyError,
    ConfigError,
    ConflictError,
    DisruptionError,
    Plan,
    VersionMismatchError,
    blocking,
)
from raycluster_sdk.autoscale import Decision
from raycluster_sdk.events import ActionFailed, Notice, StepFinished
from raycluster_sdk.model.ray_api import Work
from tests.support.clusters import changed, counted, eventually, hosts, node_ids, steps

QUICK = {"drain_timeout_s": 0.05}
NEW_HEAD = {"env": {"A": "1"}}
NEW_WORKERS = {"worker_setup_commands": ["make"]}


def put(fake, node, kind, name, seconds=math.inf, **fields):
    model = fake._running(node, None)
    work = Work(kind, name, "", model.node_id, **fields)
    model.ray.placed[work] = asyncio.get_running_loop().time() + seconds, {}


GUARDS = {
    "Serve application model: 2": lambda fake: fake.deploy("model", 2),
    "Serve application asleep": lambda fake: fake.deploy("asleep", 0),
    "1 detached actor on a": lambda fake: put(fake, "a", "actor", "x", job="old", detached=True),
    "job 01000000 on a": lambda fake: put(fake, "a", "job", "01000000", driver=True),
}


def notices(events):
    return [each.message for each in events if isinstance(each, Notice)]


@pytest.mark.parametrize("named", GUARDS)
async def test_lasting_work_guards_the_head_and_holds_back_down_if_idle(running, fake, named):
    cluster = await running(hosts())
    GUARDS[named](fake)
    plan = await cluster.plan(hosts(**NEW_HEAD))
    assert plan.killed_jobs and "needs force=True" in str(plan)
    with pytest.raises(DisruptionError, match=f"(?s)wait_for_idle.*force=True.*{named}"):
        await cluster.up(hosts(**NEW_HEAD))
    with pytest.raises(DisruptionError, match=rf"(?s)down\(\).*{named}"):
        await cluster.down(if_idle=True)
    assert steps(fake) == []
    assert Plan.from_json(plan.to_json()) == plan
    assert (await cluster.apply(plan, force=True)).interrupted == plan.at_risk


async def test_what_an_ended_job_has_not_yet_let_go_of_guards_nothing(running, fake):
    cluster = await running(hosts())
    put(fake, "a", "actor", "x", job="ended")
    put(fake, "h", "actor", "stats", detached=True, internal=True)
    assert (await cluster.down(if_idle=True)).succeeded


async def test_a_head_that_keeps_its_state_is_guarded_by_what_runs_on_it(running, fake):
    cluster = await running(hosts(ray={"persist_head": True}))
    fake.deploy("model", 2)
    fake.place_work("a", "actor")
    put(fake, "b", "job", "train", driver=True)
    assert (await cluster.up(restart=["h"])).interrupted == ()
    put(fake, "h", "actor", "learner", job="train")
    with pytest.raises(DisruptionError, match="job train"):
        await cluster.up(restart=["h"])


@pytest.mark.parametrize("image", ["head_image", "worker_image"])
async def test_force_waives_no_version_check(running, fake, image):
    cluster = await running(counted())
    fake.on_job("train", seconds=1000)
    await cluster.submit("train")
    fake.publish_image("app:2", ray="2.62.0")
    before = await node_ids(cluster)
    with pytest.raises(VersionMismatchError):
        await cluster.up(changed(counted(), docker={image: "app:2"}), force=True)
    assert await node_ids(cluster) == before


@pytest.mark.parametrize("node", ["head", "worker-0"])
async def test_force_with_a_plan_covers_no_work_that_comes_during_the_pull(running, fake, node):
    def on_event(event):
        if isinstance(event, StepFinished) and event.step == "pull":
            put(fake, node, "actor", "late", job="old", detached=True)

    cluster = await running(counted(1, update=QUICK), on_event=on_event)
    fake.place_work(node, "actor")
    key = "image" if node == "head" else "worker_image"
    plan = await cluster.plan(changed(cluster.config, docker={key: "app:2"}))
    with pytest.raises((DisruptionError, ApplyError), match="1 detached actor"):
        await cluster.apply(plan, force=True)
    assert f"{node} stop" not in steps(fake)


@pytest.mark.parametrize(
    "call",
    [
        lambda cluster: cluster.up(changed(cluster.config, **NEW_WORKERS)),
        lambda cluster: cluster.scale(0),
        lambda cluster: cluster.drain("a"),
    ],
)
async def test_a_workers_work_outlasts_its_drain_until_force_ends_it(running, fake, call):
    cluster = await running(hosts("a", min_workers=0, initial_count=1, update=QUICK))
    fake.place_work("a", "actor")
    with pytest.raises(ApplyError, match=r"still has actor.*wait_for_idle.*force=True"):
        await call(cluster)
    assert steps(fake) == ["a drain"]
    assert [each.kind for each in (await cluster.up(force=True)).interrupted] == ["actor"]
    assert not await cluster.plan()


async def test_a_replica_that_is_slow_to_stop_halts_no_rollout(running, fake):
    cluster = await running(hosts("a", update=QUICK))
    put(fake, "a", "actor", "replica", 0.3, application="model", detached=True)
    result = await cluster.up(restart=["a"])
    assert (result.interrupted, result.drain_timeouts) == ((), ())


async def test_a_wait_comes_after_the_pull_and_leaves_the_lock_free(running, connect, fake):
    events, config = [], counted(1, max_workers=2, update={"lock_timeout_s": 0})
    cluster = await running(config, on_event=events.append)
    fake.on_job("train", seconds=1000)
    job = await cluster.submit("train", job_id="run-1")
    new = changed(config, docker={"image": "app:2"})
    change = asyncio.create_task(cluster.up(new, wait_for_idle=30))
    await eventually(lambda: notices(events), 5)
    assert "more for job run-1 (train) on head to end" in notices(events)[0]
    assert sorted(steps(fake)) == ["head pull", "worker-0 pull"] and cluster.config == config
    await connect(config).scale(2)
    await job.stop()
    assert (await change).interrupted == ()
    assert [node.image for node in (await cluster.status()).nodes] == ["app:2"] * 3


@pytest.mark.parametrize("keys", [NEW_HEAD, NEW_WORKERS])
async def test_a_wait_that_runs_out_changes_nothing_unless_forced(running, fake, keys):
    cluster = await running(hosts(update=QUICK))
    fake.place_work("a", "actor")
    new = changed(cluster.config, **keys)
    with pytest.raises(DisruptionError, match=r"(?s)run out.*force=True.*actor \w+ on a"):
        await cluster.up(new, wait_for_idle=0.05)
    assert steps(fake) == [] and cluster.config != new
    assert len((await cluster.up(new, wait_for_idle=0.05, force=True)).interrupted) == 1


async def test_work_that_reaches_a_worker_during_the_wait_is_drained_for_as_long(running, fake):
    def on_event(event):
        if len(notices([event])) == 1:
            put(fake, "a", "task", "late", 0.5)

    cluster = await running(hosts("a", update=QUICK), on_event=on_event)
    fake.place_work("a", "actor", seconds=0.2)
    result = await cluster.up(restart=["a"], wait_for_idle=30)
    assert (steps(fake), result.interrupted) == (["a drain", "a stop", "a start"], ())


async def test_a_wait_outlasts_a_dropped_link_and_ends_with_the_head(running, fake):
    events = []
    cluster = await running(hosts(), on_event=events.append)
    fake.place_work("a", "actor")
    change = asyncio.create_task(cluster.up(hosts(**NEW_HEAD), wait_for_idle=math.inf))
    await eventually(lambda: notices(events), 5)
    fake.outage("h")
    await asyncio.sleep(0.3)
    assert not change.done()
    fake.heal()
    fake.crash("h")
    assert set((await change).succeeded) == {"h", "a", "b"}


async def test_a_mismatch_is_refused_without_a_wait(running, fake):
    cluster = await running(counted())
    fake.deploy("model", 2)
    fake.publish_image("app:2", ray="2.62.0")
    with pytest.raises(VersionMismatchError):
        await cluster.up(changed(counted(), docker={"head_image": "app:2"}), wait_for_idle=1000)


@pytest.mark.parametrize("seconds", [-1, math.nan, True, "60"])
async def test_wait_for_idle_takes_seconds(connect, seconds):
    with pytest.raises(ConfigError, match="wait_for_idle must be a number of seconds"):
        await connect(hosts()).up(wait_for_idle=seconds)


def test_the_blocking_twin_waits(fake):
    fake.on_job("train", seconds=0.2)
    with blocking.Cluster(hosts(), provider=fake) as cluster:
        cluster.up()
        cluster.submit("train")
        assert cluster.up(hosts(**NEW_HEAD), wait_for_idle=30).interrupted == ()


async def test_the_kept_state_of_a_dead_head_is_given_up_only_by_force(running, fake):
    cluster = await running(hosts(ray={"persist_head": True}))
    fake.place_work("a", "actor")
    fake.crash("h")
    new = changed(cluster.config, ray={"port": 7000})
    with pytest.raises(DisruptionError, match=r"(?s)force=True.*gives up Ray's kept state"):
        await cluster.up(new)
    assert steps(fake) == []
    assert (await cluster.up(new, force=True)).plan.loses_state


async def test_own_start_commands_end_no_cluster_that_came_later(running, connect, fake):
    cluster = await running(hosts("a", worker_start_ray_commands=["ray stop", "ray start"]))
    await connect(hosts("a", cluster_name="later", ray={"port": 7000, "dashboard_port": 7001})).up()
    with pytest.raises(ConflictError, match="a: the host is in use by the cluster later"):
        await cluster.up(restart=["a"])


async def test_a_rollback_ends_no_work_unasked(running, fake):
    def on_event(event):
        if isinstance(event, ActionFailed) and event.node == "worker-1":
            fake.place_work("worker-0", "actor")

    cluster = await running(counted(update={"rollback": True, **QUICK}), on_event=on_event)
    fake.place_work("head")
    fake.fail("worker-1", "start")
    with pytest.raises(ApplyError) as raised:
        await cluster.up(changed(cluster.config, docker={"worker_image": "app:2"}))
    assert (raised.value.interrupted, raised.value.rolled_back) == ((), ("worker-1",))


@pytest.mark.parametrize("make", [lambda **keys: hosts("abc", **keys), counted])
async def test_the_autoscaler_goes_round_a_busy_worker_until_it_is_free(
    running, fake, virtual_time, make
):
    keys = {"min_workers": 0, "initial_count": 1, "max_workers": 3, "idle_timeout_minutes": 1}
    cluster = await running(make(**keys))
    _, busy = await node_ids(cluster)
    fake.place_work(busy, "actor", seconds=3000)
    async with cluster.autoscale(policy=lambda view: Decision({"worker": wanted}), interval=10):
        wanted = 0
        await asyncio.sleep(1000)
        wanted = 2
        await asyncio.sleep(100)
        assert len(await node_ids(cluster)) == 4 and steps(fake, busy) == ["drain"]
        wanted = 0
        await asyncio.sleep(2500)
        assert len(await node_ids(cluster)) == 1 and not await cluster.plan()


async def test_a_watch_restarts_a_drained_worker_that_only_rays_helpers_keep(
    running, fake, virtual_time
):
    cluster = await running(hosts())
    fake.place_work("a", "actor", seconds=1000)
    put(fake, "a", "actor", "stats", internal=True)
    with pytest.raises(ApplyError):
        await cluster.up(restart=["a"])
    async with cluster.watch():
        await asyncio.sleep(600)
        assert steps(fake) == ["a drain"]
        await asyncio.sleep(300)
    assert (await cluster.status()).ready
