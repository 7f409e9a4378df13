import asyncio
import math

import pytest

from raycluster_sdk import ConfigError, NotRunningError
from raycluster_sdk.autoscale import Decision, default_policy
from raycluster_sdk.events import StepStarted, UnmetDemand
from raycluster_sdk.model.ray_api import Work
from tests.autoscale.tools import (
    NO_CPU_ON_HEAD,
    NODE,
    TICK,
    moves,
    notices,
    of_type,
    until,
    workers,
)
from tests.support.clusters import changed, counted, hosts, node_ids, steps

ELASTIC = {"max_workers": 3, "idle_timeout_minutes": 0, "ray": NO_CPU_ON_HEAD}
GPUS = {"gpu": {"resources": {"A100": 1}, "start_params": {"num-gpus": 1}, "max_workers": 3}}


@pytest.mark.parametrize("config", [counted(0, **ELASTIC), hosts("abc", min_workers=0, **ELASTIC)])
async def test_grows_shrinks_and_remembers_the_size(config, running, fake, heard):
    cluster = await running(config)
    async with cluster.autoscale(interval=TICK):
        for demand, count in (([NODE] * 3, 2), ([], 3), ([NODE] * 3, 4)):
            fake.set_demand(demand)
            await until(lambda count=count: len(moves(heard)) >= count)
            await fake.polls()
    assert [move[1:] for move in moves(heard)] == [(0, 1), (1, 3), (3, 0), (0, 3)]
    assert not notices(heard)
    assert not await cluster.plan()


async def test_a_declared_size_needs_no_trial(running, fake, heard):
    cluster = await running(counted(0, worker_groups=GPUS, **ELASTIC))
    fake.set_demand([{"CPU": 1, "GPU": 1}] * 2)
    async with cluster.autoscale(interval=TICK):
        await until(lambda: moves(heard))
        await fake.polls()
    assert moves(heard) == [("gpu", 0, 2)]


async def test_placement_groups_and_requests(running, fake, heard):
    cluster = await running(counted(1, **ELASTIC))
    fake.set_demand(placement_groups=[("STRICT_SPREAD", [{"CPU": 1}] * 3)])
    async with cluster.autoscale(interval=TICK):
        await until(lambda: moves(heard))
        fake.set_demand(requested=[{"CPU": 1}] * 5)
        await fake.polls()
        fake.set_demand()
        await fake.polls()
    assert moves(heard) == [("worker", 1, 3), ("worker", 3, 2), ("worker", 2, 1)]


async def test_upscaling_speed_comes_from_the_config(running, fake, heard):
    cluster = await running(counted(10, **{**ELASTIC, "max_workers": 30}, upscaling_speed=0.7))
    fake.set_demand([NODE] * 1000)
    async with cluster.autoscale(interval=TICK):
        await until(lambda: len(moves(heard)) == 3)
    assert [after for *_, after in moves(heard)] == [17, 29, 30]


@pytest.mark.parametrize(
    ("kind", "resources"),
    [("task", {"CPU": 1}), ("actor", {"CPU": 0}), ("task", {"object_store_memory": 1})],
)
async def test_a_worker_in_use_stays(kind, resources, running, fake):
    cluster = await running(counted(0, **ELASTIC))
    await cluster.scale(3)
    fake.place_work("worker-2", kind, resources=resources)
    async with cluster.autoscale(interval=TICK):
        await fake.polls()
    assert await workers(cluster) == ["worker-2"]


async def test_objects_keep_a_worker_unless_they_are_rays_own(running, fake):
    cluster = await running(counted(0, **ELASTIC))
    await cluster.scale(2)
    for name, internal in (("worker-0", True), ("worker-1", False)):
        node = fake._running(name, None)
        work = Work("objects", node.node_id, "1 object", node.node_id, internal=internal)
        node.ray.placed[work] = math.inf, {"object_store_memory": 1}
    async with cluster.autoscale(interval=TICK):
        await until(lambda: "worker-0 remove" in steps(fake))
        await fake.polls()
    assert await workers(cluster) == ["worker-1"]


async def test_idle_time_must_pass_and_starts_again_after_work(running, fake, heard):
    cluster = await running(counted(0, max_workers=1))
    await cluster.scale(1)
    seen = []

    def policy(view):
        seen.append(next(node.idle_s for node in view.nodes if node.name == "worker-0"))
        return default_policy(view)

    async with cluster.autoscale(policy=policy, interval=TICK):
        await fake.polls()
        fake.edit_report = lambda load: type(load)(
            used=dict.fromkeys(load.used, NODE), time=load.time
        )
        await until(lambda: seen[-1] is None)
        fake.edit_report = lambda load: load
        await until(lambda: seen[-1] is not None)
    first_rest = seen[: seen.index(None)]
    assert first_rest == sorted(set(first_rest))
    assert next(each for each in seen[len(first_rest) :] if each is not None) == 0
    assert not moves(heard)


async def test_a_report_from_before_a_change_is_not_acted_on(running, connect, fake, heard):
    config = (await running(counted(1, **ELASTIC))).config
    next_report, views = fake.freeze_report(), []

    def listener(event):
        heard.append(event)
        # This report is made while the worker starts, and read after it has.
        if isinstance(event, StepStarted):
            next_report()

    def one_more(view):
        views.append(view)
        return Decision({"worker": view.groups["worker"].running + 1})

    async with connect(config, on_event=listener).autoscale(policy=one_more, interval=TICK):
        await fake.polls()
        next_report()
        await until(lambda: moves(heard))
        await fake.polls()
        assert (len(views), moves(heard)) == (1, [("worker", 1, 2)])
        next_report()
        await until(lambda: len(moves(heard)) == 2)


async def test_unmet_demand_is_reported_once_each_time(running, fake, heard):
    cluster = await running(counted(0, **ELASTIC))
    rare, rarer = {"unicorn": 1}, {"unicorn": 2}
    async with cluster.autoscale(interval=TICK):
        for demand in ([rare], [rare] * 5, [], [rarer], [rare]):
            fake.set_demand(demand)
            await fake.polls(10)
    assert [each.shapes for each in of_type(UnmetDemand, heard)] == [(rare,), (rarer,), (rare,)]
    assert not steps(fake)


async def test_a_group_that_proved_too_small_is_not_tried_again(running, fake, heard):
    cluster = await running(counted(0, **ELASTIC))
    fake.set_demand([{"CPU": 64}])
    async with cluster.autoscale(interval=TICK):
        await until(lambda: len(moves(heard)) == 2)
        await fake.polls()
        assert moves(heard) == [("worker", 0, 1), ("worker", 1, 0)]
        assert len(of_type(UnmetDemand, heard)) == 1
        await cluster.up(changed(cluster.config, ray={"worker_start_params": {"num-cpus": 64}}))
        await until(lambda: len(moves(heard)) == 3)
    assert (await cluster.status()).resources == {"CPU": 64}


async def test_a_users_start_command_may_bring_any_resource(running, fake, heard):
    cluster = await running(counted(0, worker_start_ray_commands=["./start"], **ELASTIC))
    fake.set_demand([{"unicorn": 1}])
    async with cluster.autoscale(interval=TICK):
        await until(lambda: of_type(UnmetDemand, heard))
    assert moves(heard)[0] == ("worker", 0, 1)


async def test_a_quiet_poll_visits_no_worker(running, fake):
    cluster = await running(hosts("abc"))
    async with cluster.autoscale(interval=TICK):
        await fake.polls(3)
        fake.calls.clear()
        await fake.polls()
    assert {call.node for call in fake.calls} <= {"h"}


async def test_it_changes_nothing_else(running, connect, fake, heard):
    old = await running(counted(1, **ELASTIC))
    before = await node_ids(old)
    cluster = connect(changed(old.config, env={"NEW": "1"}), on_event=heard.append)
    fake.set_demand([NODE] * 2)
    async with cluster.autoscale(interval=TICK):
        await until(lambda: moves(heard))
    assert before.items() < (await node_ids(cluster)).items()


async def test_it_follows_a_new_config_and_keeps_out_of_its_rollout(running, fake, heard):
    cluster = await running(counted(1, **{**ELASTIC, "max_workers": 2}))
    fake.set_demand([NODE] * 9)
    async with cluster.autoscale(interval=TICK):
        await until(lambda: moves(heard))
        fake.delay(step="start", seconds=0.02)
        await cluster.up(changed(cluster.config, max_workers=4, docker={"image": "app:2"}))
        fake.set_demand([NODE] * 9)
        await until(lambda: len(moves(heard)) == 2)
    assert moves(heard) == [("worker", 1, 2), ("worker", 2, 4)]
    assert {node.image for node in (await cluster.status()).nodes} == {"app:2"}
    assert not notices(heard)


async def test_a_policy_is_held_to_the_bounds_and_chooses_who_goes(running, fake, heard):
    cluster = await running(hosts("abc", min_workers=1))
    answers = {1: Decision({"worker": 99})}
    policy = lambda view: answers.get(view.groups["worker"].running, Decision())  # noqa: E731
    async with cluster.autoscale(policy=policy, interval=TICK):
        await until(lambda: moves(heard))
        answers = {3: Decision({"worker": -1}, release=["a", "c", "h"])}
        await until(lambda: len(moves(heard)) == 2)
    assert moves(heard) == [("worker", 1, 3), ("worker", 3, 1)]
    assert await workers(cluster) == ["b"]


@pytest.mark.parametrize("cancelled", [False, True])
async def test_leaving_in_the_middle_of_a_move_is_recoverable(cancelled, running, fake):
    cluster = await running(counted(0, **ELASTIC))
    fake.set_demand([NODE])
    fake.delay("worker-0", "start", seconds=math.inf, times=1)
    tasks = asyncio.all_tasks()

    async def block():
        async with cluster.autoscale(interval=TICK):
            await until(lambda: "start" in steps(fake, "worker-0"))
            if cancelled:
                asyncio.current_task().cancel()
                await asyncio.sleep(0)

    await asyncio.wait([task := asyncio.create_task(block())])
    assert task.cancelled() if cancelled else task.result() is None
    assert asyncio.all_tasks() == tasks
    await cluster.up()
    assert await workers(cluster) == ["worker-0"]


async def test_a_move_that_is_nearly_done_is_finished_on_leaving(running, fake):
    cluster = await running(counted(0, hooks={"post_start": ["true"]}, **ELASTIC))
    fake.set_demand([NODE])
    fake.delay("worker-0", "post_start", seconds=0.05)
    async with cluster.autoscale(interval=TICK):
        await until(lambda: "post_start" in steps(fake, "worker-0"))
    assert not await cluster.plan()


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({}, {}, "^max_workers: must be set"),
        ({"max_workers": 1, "worker_groups": {"gpu": {"min_workers": 0}}}, {}, "gpu.max_workers"),
        *(({"max_workers": 1}, {"interval": bad}, "interval") for bad in (0, "2", math.nan, None)),
        ({"max_workers": 1}, {"policy": "eager"}, "policy must be"),
    ],
)
async def test_bad_input(keys, options, message, running):
    cluster = await running(counted(0, **keys))
    with pytest.raises(ConfigError, match=message):
        async with cluster.autoscale(**options):
            pytest.fail("it began")


async def test_a_default_group_that_the_config_passes_over_needs_no_maximum(running, fake, heard):
    cluster = await running(counted(None, worker_groups=GPUS, ray=NO_CPU_ON_HEAD))
    fake.set_demand([{"CPU": 1}])
    async with cluster.autoscale(interval=TICK):
        await until(lambda: moves(heard))
    assert moves(heard) == [("gpu", 0, 1)]


async def test_it_needs_a_running_cluster(connect):
    with pytest.raises(NotRunningError, match="up"):
        async with connect(hosts()).autoscale():
            pytest.fail("it began")
