"""Handovers on the fake. tests/workloads has them on real Ray, under load."""

import asyncio
import contextlib
import math
from unittest import mock

import attrs
import pytest

from raycluster_sdk import (
    ApplyError,
    Cluster,
    ClusterConfig,
    ConflictError,
    DisruptionError,
    FakeProvider,
    NotRunningError,
    Plan,
    StalePlanError,
    UnreachableError,
    Updater,
)
from raycluster_sdk.fake.ray import FakeApi
from raycluster_sdk.updater.execute import node_run
from tests.support.clusters import changed, counted, hosts, kinds, node_ids
from tests.support.drivers import intercept

pytestmark = pytest.mark.usefixtures("virtual_time")

HANDOVER = {"update": {"strategy": "handover"}}
NEW = {"env": {"VERSION": "2"}}


def pooled(size=3, **keys):
    provider = {"type": "pool", "hosts": [f"p{n}" for n in range(size)]}
    return ClusterConfig.from_dict(
        {"cluster_name": "demo", "provider": provider, "min_workers": 2, **keys}
    )


def on_slurm(**keys):
    provider = {"type": "slurm", "login": "login"}
    return ClusterConfig.from_dict(
        {"cluster_name": "demo", "provider": provider, "min_workers": 2, **keys}
    )


def in_containers(**keys):
    return hosts(docker={"image": "app:1"}, **keys)


def serving(replicas=2):
    """Each worker has room for one replica, and the head for none."""
    model = {"name": "Model", "num_replicas": replicas, "ray_actor_options": {"num_cpus": 4}}
    application = {"name": "api", "import_path": "app:main", "deployments": [model]}
    return {
        "serve": {"config": {"applications": [application]}},
        "ray": {"head_start_params": {"num-cpus": 0}},
        **HANDOVER,
    }


everywhere = pytest.mark.parametrize("make", [hosts, in_containers, counted, pooled, on_slurm])


@contextlib.contextmanager
def under_load(fake):
    """A request before each call to a node, and each must be answered."""
    answers, begin = [], fake._faults.begin

    async def ask_first(*arguments):
        answers.append(fake.request())
        await begin(*arguments)

    fake._faults.begin = ask_first
    try:
        yield answers
    finally:
        fake._faults.begin = begin
    assert answers
    assert [each for each in answers if set(each.values()) != {200}] == []


def heads(fake):
    return [each for each in fake._world.nodes() if each.head]


def sides(fake):
    """The sides that have a record anywhere."""
    return {"ab"[each.record.roster.turn % 2] for each in fake._world.nodes() if each.record}


async def phase(cluster):
    handover = (await cluster.status()).handover
    return handover and str(handover.phase)


async def in_the_background(cluster, config, **options):
    task = asyncio.create_task(cluster.up(config, **options))
    await asyncio.sleep(30)
    assert not task.done(), task.result()
    return task


@everywhere
async def test_a_job_ends_on_the_old_head_while_new_ones_go_to_the_new(
    make, running, connect, fake
):
    fake.on_job("long", seconds=300, logs="old\n")
    fake.on_job("short", logs="new\n")
    old = make(**HANDOVER)
    cluster, other = await running(old), connect(old)
    job, before = await other.submit("long"), await node_ids(cluster)
    plan = await cluster.plan(changed(old, **NEW))
    assert (plan.killed_jobs, plan.at_risk, plan.loses_state) == ((), (), False)
    assert f"Workers move once this has ended: job {job.id}" in str(plan)
    assert Plan.from_json(plan.to_json()) == plan

    task = await in_the_background(cluster, changed(old, **NEW))
    status = await connect(old).status()
    assert status.handover.old.workers == tuple(before)[1:]
    assert (status.handover.new.running, status.handover.new.workers) == (True, ())
    assert f"waiting for: job {job.id}" in str(status)
    assert "Handover: moving" in str(await cluster.plan())
    fake.on_command("true")
    assert list(await other.run_all("true")) == list(before)
    short = await other.submit("short")
    first, second = (each.ray.submitted for each in heads(fake))
    assert ([*first], [*second]) == ([job.id], [short.id])
    assert [each.id for each in await cluster.jobs()] == [job.id, short.id]

    assert (await job.wait()).ok
    result = await task
    assert (result.interrupted, set(result.succeeded)) == ((), set(before))
    assert (await job.logs(), await (await cluster.job(job.id)).logs()) == ("old\n", "old\n")
    assert (len(heads(fake)), sides(fake)) == (1, {"b"})
    assert (await cluster.status()).ready
    assert not await connect(cluster.config).plan()
    await connect(old).down()
    assert sides(fake) == set()


@everywhere
async def test_serve_answers_throughout_with_no_spare_capacity(make, running, fake):
    cluster = await running(make(**serving()))
    for version, side in enumerate("bab"):
        with under_load(fake) as answers:
            result = await cluster.up(changed(cluster.config, env={"VERSION": str(version)}))
        assert result.interrupted == ()
        assert {"a": 200, "b": 200} in answers
        assert fake.request() == {side: 200}
        (application,) = (await cluster.status()).applications
        assert (application.running, sides(fake)) == (2, {side})
        assert not await cluster.plan()


async def test_a_new_ray_reaches_every_node(running, fake):
    fake.publish_image("app:1", ray="2.57.0")
    cluster = await running(in_containers(**serving()))
    with under_load(fake):
        await cluster.up(changed(cluster.config, docker={"image": "app:2"}))
    assert {(x.image, x.ray_version) for x in (await cluster.status()).nodes} == {
        ("app:2", "2.61.0")
    }


@pytest.mark.parametrize(
    "config",
    [hosts("abc", min_workers=2, **HANDOVER), pooled(4, **HANDOVER)],
    ids=["listed", "pool"],
)
async def test_a_spare_machine_joins_the_new_head_at_once(config, running, fake):
    fake.on_job("long", seconds=300)
    cluster = await running(config)
    await cluster.submit("long")
    task = await in_the_background(cluster, changed(config, **NEW))
    handover = (await cluster.status()).handover
    assert (len(handover.old.workers), len(handover.new.workers)) == (2, 1)
    await task
    assert (
        len(await node_ids(cluster))
        == len(list(filter(lambda x: x.record, fake._world.nodes())))
        == 3
    )
    assert not await cluster.plan()


@everywhere
async def test_replicas_that_never_start_leave_the_old_side_at_full_strength(make, running, fake):
    old = make(**serving())
    cluster = await running(old)

    async def break_only_the_new(method, node, step, *arguments, **options):
        if step.name == "start" and not node.spec.is_head:
            fake.on_application("api", error="no such model" * (node.spec.side == "b"))
        return await method(step, *arguments, **options)

    intercept(fake, perform=break_only_the_new)
    with under_load(fake), pytest.raises(ApplyError, match="no such model") as caught:
        await cluster.up(changed(old, **NEW))
    assert len(caught.value.rolled_back) == 2
    (application,) = (await cluster.status()).applications
    assert (application.running, fake.request(), sides(fake)) == (2, {"a": 200}, {"a"})
    assert cluster.config == old
    assert not await cluster.plan()


@pytest.mark.parametrize("step", ["pull", "container", "start"])
async def test_a_new_head_that_fails_changes_nothing_that_runs(step, running, fake):
    old = in_containers(**serving())
    cluster = await running(old)
    before = await node_ids(cluster)
    fake.fail("h", step)
    with under_load(fake), pytest.raises(ApplyError, match="failed on h"):
        await cluster.up(changed(old, docker={"image": "app:2"}))
    assert (await node_ids(cluster), sides(fake)) == (before, {"a"})
    assert not await cluster.plan(old)


async def test_the_old_side_gets_its_files_back_without_their_source(running, fake, tmp_path):
    (tmp_path / "app.py").write_text("good")
    old = hosts(file_mounts={"/app": str(tmp_path)}, **serving())
    cluster = await running(old)
    (tmp_path / "app.py").write_text("bad")
    fake.on_command("ready?", exit_code=1)
    new = changed(old, **NEW, hooks={"health_check": ["ready?"]})
    assert "old work on h sees the new ones" in str(await cluster.plan(new))
    with under_load(fake), pytest.raises(ApplyError, match=r"ready\?"):
        await cluster.up(new)
    (tmp_path / "app.py").write_text("good")
    assert not await cluster.plan(old)


async def interrupted(fake, cluster, config, calls):
    """Cancel `up` at a call to a node. False if it has finished before that."""
    begin, count = fake._faults.begin, 0

    async def counting(spec, host, call):
        nonlocal count
        count += call not in ("observe", "hold", "versions")
        if count == calls:
            task.cancel()
            await asyncio.sleep(0)
        await begin(spec, host, call)

    fake._faults.begin = counting
    task = asyncio.create_task(cluster.up(config))
    await asyncio.wait([task])
    fake._faults.begin = begin
    return task.cancelled() or not task.result()


@pytest.mark.parametrize("then", ["finish", "reverse", "third", "down"])
@pytest.mark.parametrize(
    ("make", "stride"),
    [(hosts, 7), *(pytest.param(x, 1, marks=pytest.mark.slow) for x in (hosts, counted, pooled))],
)
async def test_a_caller_may_die_anywhere(make, stride, then):
    old, phases = make(**serving()), set()
    new = changed(old, **NEW)
    wanted = {"finish": new, "reverse": old, "third": changed(old, env={"VERSION": "3"})}.get(then)
    for calls in range(1, 1000, stride):
        fake = FakeProvider()
        async with Cluster(old, provider=fake) as first, Cluster(old, provider=fake) as second:
            await first.up()
            with under_load(fake):
                if not await interrupted(fake, first, new, calls):
                    break
                phases.add(await phase(second))
                if wanted:
                    await second.up(wanted)
            if wanted:
                (application,) = (await second.status()).applications
                assert (application.running, len(heads(fake)), len(sides(fake))) == (2, 1, 1), calls
                assert not await second.plan(), calls
            await second.down()
            assert (sides(fake), heads(fake)) == (set(), []), calls
            assert not any(host.doors for host in fake._world.hosts.values()), calls
    assert phases == {None, "starting", "moving"}


async def test_the_old_config_reverses_a_waiting_handover_and_spares_both_jobs(
    running, connect, fake
):
    fake.on_job("long", seconds=300)
    fake.on_job("shorter", seconds=120)
    old = hosts(**HANDOVER)
    cluster = await running(old)
    before, first = await node_ids(cluster), await cluster.submit("long")
    task = await in_the_background(cluster, changed(old, **NEW))
    second = await cluster.submit("shorter")
    back = await in_the_background(connect(old), changed(old, update={"strategy": "in_place"}))
    with pytest.raises(ConflictError, match="reversed"):
        await task
    assert await phase(cluster) == "returning"
    await back
    assert ((await second.wait()).ok, str(await first.status())) == (True, "RUNNING")
    assert (await node_ids(cluster), sides(fake), cluster.config) == (before, {"a"}, old)


async def test_down_during_the_wait_ends_both_sides_for_good(running, connect, fake):
    fake.on_job("long", seconds=math.inf)
    old = pooled(**HANDOVER)
    cluster = await running(old)
    job = await cluster.submit("long")
    task = await in_the_background(cluster, changed(old, **NEW))
    with pytest.raises(DisruptionError, match=job.id):
        await connect(old).down(if_idle=True)
    assert [each.id for each in (await connect(old).down()).interrupted] == [job.id]
    with pytest.raises(NotRunningError, match="taken down"):
        await task
    assert (sides(fake), [x.claim for x in fake._world.hosts.values() if x.claim]) == (set(), [])


async def test_a_watch_and_scale_work_while_the_handover_waits(running, fake):
    fake.on_job("long", seconds=300)
    cluster = await running(counted(1, max_workers=3, **HANDOVER))
    await cluster.submit("long")
    async with cluster.watch():
        task = await in_the_background(cluster, changed(cluster.config, **NEW))
        await cluster.scale(2)
        fake.crash("worker-1")
        await asyncio.sleep(60)
        handover = (await cluster.status()).handover
        assert (handover.old.workers, handover.new.workers) == (("worker-0",), ("worker-1",))
        with pytest.raises(ConflictError, match="yet to be handed over"):
            await cluster.drain("worker-0")
        await task
    assert list(await node_ids(cluster)) == ["head", "worker-0", "worker-1"]


async def test_an_open_request_keeps_the_old_side(running, fake):
    cluster = await running(hosts(**serving()))
    fake.request(seconds=300)
    task = await in_the_background(cluster, changed(cluster.config, **NEW))
    handover = (await cluster.status()).handover
    assert (handover.waiting_for, handover.new.traffic) == (("1 open request",), 100)
    await task
    assert len(heads(fake)) == 1


async def test_wait_for_idle_bounds_the_wait(running, fake):
    fake.on_job("long", seconds=math.inf)
    cluster = await running(hosts(**HANDOVER))
    job, new = await cluster.submit("long"), changed(cluster.config, **NEW)
    with pytest.raises(DisruptionError, match="wait_for_idle has run out"):
        await cluster.up(new, wait_for_idle=60)
    assert (await phase(cluster), str(await job.status())) == ("moving", "RUNNING")
    result = await cluster.up(wait_for_idle=60, force=True)
    assert ([each.id for each in result.interrupted], await phase(cluster)) == ([job.id], None)


@pytest.mark.parametrize("what", ["serve.run", "actor", "one replica"])
async def test_what_cannot_move_needs_force(what, running, fake):
    cluster = await running(
        hosts("a", **serving(1)) if what == "one replica" else hosts(**HANDOVER)
    )
    if what == "serve.run":
        fake.deploy("by-hand", 1)
    elif what == "actor":
        fake.place_work("a", "actor")
    before, new = await node_ids(cluster), changed(cluster.config, **NEW)
    plan = await cluster.plan(new)
    assert len(plan.killed_jobs) == 1
    with pytest.raises(DisruptionError, match="cannot move"):
        await cluster.up(new)
    assert (await node_ids(cluster), sides(fake)) == (before, {"a"})
    await cluster.apply(plan, force=True)
    assert sides(fake) == {"b"}
    assert not await cluster.plan()


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"head_start_ray_commands": ["ray stop", "ray start --head"]}, "`ray stop`"),
        ({"ray": {"port_range": "30000-30039"}}, "too few ports"),
        ({"env": {"RAY_REDIS_ADDRESS": "redis:6379"}}, "share Ray's state in Redis"),
    ],
)
async def test_what_cannot_work_is_refused_whatever_the_force(keys, why, running, fake):
    fake.on_job("long", seconds=math.inf)
    cluster = await running(hosts(**keys, **HANDOVER))
    await cluster.submit("long")
    with pytest.raises(ConflictError, match=why):
        await cluster.up(changed(cluster.config, **NEW), force=True)
    assert sides(fake) == {"a"}


@pytest.mark.parametrize(
    "ray",
    [
        {},
        {"port_range": "30000-30199"},
        {"port": 7000, "head_start_params": {"node-manager-port": 7001}},
    ],
)
async def test_two_heads_share_no_port_and_no_gpu(ray, running, fake):
    fake.on_job("long", seconds=120)
    cluster = await running(changed(hosts(ray=ray, **HANDOVER), head={"resources": {"GPU": 1}}))
    for version in "23":
        await cluster.submit("long")
        task = await in_the_background(cluster, changed(cluster.config, env={"V": version}))
        one, other = (
            {*ports.values(), *range(ports["min_worker"], ports["max_worker"])}
            for ports in (each.record.ports for each in heads(fake))
        )
        assert not one & other
        assert "port_range" not in ray or one | other <= {6379, 8265, *range(30000, 30200)}
        assert "GPU" not in (await cluster.status()).resources
        await task
        assert (await cluster.status()).resources["GPU"] == 1


async def test_hooks_and_commands_run_once_and_at_their_time(running, fake):
    keys = {"setup_commands": ["setup"], "hooks": {"on_ready": ["ready"]}}
    cluster = await running(hosts(**keys, **HANDOVER))
    await cluster.up(changed(cluster.config, head={"labels": {"a": "b"}}))
    done = [(x.node, str(x.step)) for x in fake.calls if x.step in ("setup", "start", "on_ready")]
    assert done == [("h", "start"), ("a", "start"), ("b", "start"), ("h", "on_ready")]


async def test_a_cordoned_or_silent_worker_holds_up_nothing(running, fake):
    cluster = await running(hosts("abc", **HANDOVER))
    await cluster.drain("a")
    fake.outage("b")
    with pytest.raises(ApplyError, match="failed on b"):
        await cluster.up(changed(cluster.config, **NEW))
    assert (list(await node_ids(cluster)), len(heads(fake))) == (["h", "c"], 1)
    fake.heal()
    await cluster.uncordon("a")
    await cluster.up()
    assert (len(await node_ids(cluster)), sides(fake)) == (4, {"b"})


async def test_the_memory_and_the_token_move_too(running, fake):
    cluster = await running(hosts(**HANDOVER))
    token = await cluster.auth_token()
    await cluster.up(changed(cluster.config, **NEW))
    async with await Cluster.attach("a", provider=fake) as attached:
        assert (attached.config.env, await attached.auth_token()) == (NEW["env"], token)
        assert not await attached.plan()
        said = [each.summary for each in await attached.history()]
    assert len(said) == len(set(said))
    assert "handover: finished" in said


async def test_the_updater_hands_over_and_in_place_points_to_it(fake):
    fake.on_job("long", seconds=120)
    old = hosts()
    async with Updater(fake) as updater, Cluster(old, provider=fake) as cluster:
        await updater.up(old)
        job = await cluster.submit("long")
        with pytest.raises(DisruptionError, match="strategy: handover"):
            await updater.up(changed(old, **NEW))
        plan = await updater.plan(changed(old, **NEW, **HANDOVER))
        assert kinds(plan) == dict.fromkeys("hab", "restart")
        assert (await updater.apply(plan)).plan == plan
        assert (await job.wait()).ok


def head_of(fake, side):
    (head,) = (each for each in heads(fake) if "ab"[each.record.roster.turn % 2] == side)
    return head


async def left_waiting(running, fake, config, seconds=300):
    """A handover whose caller has gone, while a job runs on the old head."""
    fake.on_job("long", seconds=seconds)
    fake.on_job("short")
    cluster = await running(config)
    job = await cluster.submit("long")
    with pytest.raises(DisruptionError, match=job.id):
        await cluster.up(changed(config, **NEW), wait_for_idle=1)
    return cluster, job


@pytest.mark.parametrize("by", ["up", "watch"])
async def test_the_old_side_is_mended_while_it_is_waited_for(by, running, fake):
    cluster, _ = await left_waiting(running, fake, hosts(**serving()))
    async with contextlib.AsyncExitStack() as stack:
        if by == "watch":
            await stack.enter_async_context(cluster.watch())
        else:
            stack.push_async_callback(asyncio.wait, [await in_the_background(cluster, None)])
        fake.crash("a")
        fake.crash("b")
        await asyncio.sleep(60)
        status = await cluster.status()
        assert (fake.request(), status.applications[0].running) == ({"a": 200}, 2)
        await asyncio.sleep(300)
        assert (fake.request(), await phase(cluster)) == ({"b": 200}, None)
        assert not await cluster.plan()


async def test_a_watch_moves_on_when_the_old_head_dies_but_only_with_the_live_config(
    running, connect, fake
):
    old = hosts(**serving())
    cluster, _ = await left_waiting(running, fake, old, math.inf)
    head_of(fake, "a").stop()
    async with connect(old).watch():
        await asyncio.sleep(60)
    assert await phase(cluster) == "moving"
    async with cluster.watch():
        await asyncio.sleep(60)
    assert (fake.request(), await phase(cluster)) == ({"b": 200}, None)


async def test_undoing_does_not_wait_for_work_that_lacks_workers(running, fake):
    old = hosts(**HANDOVER)
    cluster, _ = await left_waiting(running, fake, old, math.inf)
    job = await cluster.submit("long")
    fake.set_demand([{"GPU": 1}])
    plan = await cluster.plan(old)
    assert (kinds(plan), plan.notes) == ({}, ("The handover is reversed.",))
    with pytest.raises(DisruptionError, match=f"{job.id}.*workers that it will not get"):
        await cluster.apply(plan)
    assert str(await job.status()) == "RUNNING"


async def test_a_failure_gives_serve_its_workers_back_though_the_new_head_has_a_job(running, fake):
    cluster, _ = await left_waiting(running, fake, hosts("abc", **serving(3)), 30)
    fake.on_job("endless", seconds=math.inf)
    await cluster.submit("endless")

    async def break_the_second_batch(method, node, step, *arguments, **options):
        if step.name == "start":
            is_broken = node.spec.side == "b" and len(head_of(fake, "b").ray.alive) > 1
            fake.on_application("api", error="no such model" * is_broken)
        return await method(step, *arguments, **options)

    intercept(fake, perform=break_the_second_batch)
    with under_load(fake), pytest.raises(ApplyError, match="still has work") as caught:
        await cluster.up()
    (application,) = (await cluster.status()).applications
    assert (caught.value.rolled_back, application.running, fake.request()) == ((), 3, {"a": 200})


async def test_a_silent_old_dashboard_ends_no_job_and_holds_up_no_submit(
    running, fake, monkeypatch
):
    cluster, job = await left_waiting(running, fake, hosts(**HANDOVER))
    old, real = head_of(fake, "a").ray, FakeApi._ray

    def silent(api):
        if real(api) is old:
            raise UnreachableError("h", "Ray's dashboard gave no answer")
        return real(api)

    with monkeypatch.context() as patch:
        patch.setattr(FakeApi, "_ray", silent)
        task = await in_the_background(cluster, None, force=True)
        assert (await (await cluster.submit("short")).wait()).ok
    assert ((await task).interrupted, (await job.wait()).ok) == ((), True)


async def test_a_dead_old_dashboard_needs_force(running, fake):
    cluster, _ = await left_waiting(running, fake, hosts(**HANDOVER))
    head = head_of(fake, "a")
    head.head = attrs.evolve(head.head, dashboard=None)
    with pytest.raises(DisruptionError, match="cannot be listed"):
        await cluster.up()
    await cluster.apply(await cluster.plan(), force=True)
    assert sides(fake) == {"b"}


async def test_force_ends_a_request_that_outlasts_the_wait(running, fake):
    cluster = await running(hosts(**serving()))
    fake.request(seconds=math.inf)
    with pytest.raises(DisruptionError, match="1 open request"):
        await cluster.up(changed(cluster.config, **NEW), wait_for_idle=10)
    await cluster.up(wait_for_idle=10, force=True)
    assert sides(fake) == {"b"}


async def test_the_plan_for_another_config_names_what_each_side_loses(running, fake):
    old = hosts(**HANDOVER)
    cluster, job = await left_waiting(running, fake, old)
    fake.place_work("h", "actor")
    with pytest.raises(DisruptionError, match="cannot move"):
        await cluster.up(old)
    assert await phase(cluster) == "moving"
    plan = await cluster.plan(changed(old, env={"V": "3"}, update={"strategy": "in_place"}))
    assert [each.kind for each in plan.killed_jobs] == ["job", "actor"]
    assert plan.killed_jobs[0].id == job.id


async def test_a_reviewed_plan_sends_no_edit_that_came_while_it_waited(running, fake, tmp_path):
    fake.on_job("long", seconds=300)
    (tmp_path / "app.py").write_text("reviewed")
    cluster = await running(hosts(file_mounts={"/app": str(tmp_path)}, **HANDOVER))
    await cluster.submit("long")
    task = asyncio.create_task(cluster.apply(await cluster.plan(changed(cluster.config, **NEW))))
    await asyncio.sleep(30)
    (tmp_path / "app.py").write_text("half-edited")
    with pytest.raises(StalePlanError, match="the local files"):
        await task


async def test_a_handover_does_not_read_as_an_outage(running, fake):
    cluster, _ = await left_waiting(running, fake, hosts(**serving()))
    status = await cluster.status()
    assert str(status).splitlines()[0].endswith("nodes ready on the new side)")
    assert "handing over" in str(status)
    assert "handing over" in status._repr_html_()
    head_of(fake, "a").stop()
    assert "not ready" in str(await cluster.status())


async def test_a_reversal_shows_the_work_that_it_waits_for_and_that_it_is_over(running, fake):
    old = hosts(**HANDOVER)
    cluster, _ = await left_waiting(running, fake, old)
    assert (await cluster.plan(old)).handover.waiting_for == ()
    job = await cluster.submit("long")
    (awaited,) = (await cluster.plan(old)).handover.waiting_for
    assert job.id in awaited
    assert "The handover is over." in str(await cluster.up(old))


async def test_the_history_says_why_a_handover_was_undone(running, fake):
    old = hosts(**serving())
    cluster = await running(old)
    fake.on_application("api", error="no such model")
    with pytest.raises(ApplyError):
        await cluster.up(changed(old, **NEW))
    (failure,) = (each.summary for each in await cluster.history() if not each.ok)
    assert failure.startswith("handover: failed; the Serve application api failed")


async def test_a_failed_health_check_does_not_ask_to_undo_what_is_undone(running, fake):
    old = hosts(**serving())
    cluster = await running(old)
    fake.on_command("probe", exit_code=1)
    with pytest.raises(ApplyError, match=r"the earlier config\.\nrolled back"):
        await cluster.up(changed(old, **NEW, hooks={"health_check": ["probe"]}))


@pytest.mark.parametrize(("head_cpus", "replicas"), [(4, 3), (0, 6)])
async def test_no_replica_is_left_to_a_drain_which_an_older_serve_ignores(
    head_cpus, replicas, running, fake
):
    keys = serving(replicas)
    keys["serve"]["config"]["applications"][0]["deployments"][0]["ray_actor_options"] = {}
    keys["ray"] = {"head_start_params": {"num-cpus": head_cpus}}
    old = hosts("abc", python_env={"packages": ["ray==2.57.0"]}, **keys)
    cluster = await running(old)
    said, drain = [], node_run.drain

    async def look_first(context, name):
        work = await (await context.api()).work(context.states[name].raylet.node_id)
        said.append([each for each in work if each.application])
        await drain(context, name)

    with under_load(fake), mock.patch.object(node_run, "drain", look_first):
        await cluster.up(changed(old, python_env={"packages": ["ray==2.61.0"]}))
    assert said == [[], [], []]
