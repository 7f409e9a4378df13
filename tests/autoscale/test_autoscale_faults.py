import asyncio
import math
import types

import attrs
import pytest

from raycluster_sdk.autoscale import Decision, backoff, default_policy
from raycluster_sdk.events import ApplyStarted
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
from tests.support.drivers import altering

RAY = {**NO_CPU_ON_HEAD, "worker_start_params": {"num-cpus": 4}}
ELASTIC = {"idle_timeout_minutes": 0, "ray": RAY}


def pool(names="abc", least=0, **keys):
    return hosts(names, min_workers=least, **ELASTIC, **keys)


@pytest.fixture
def pauses(monkeypatch):
    """Holds the back-off still, until a test adds to `now`."""
    pauses = types.SimpleNamespace(now=0)
    monkeypatch.setattr(backoff, "now", lambda: pauses.now)
    return pauses


@pytest.mark.parametrize("trouble", ["outage", "start", "setup", "conflict"])
async def test_it_goes_round_a_failing_host(trouble, running, fake, heard, pauses, monkeypatch):
    cluster = await running(pool(setup_commands=["make"]))
    if trouble == "outage":
        fake.outage("a")
    elif trouble == "conflict":

        def in_use(node, state):
            return attrs.evolve(state, foreign_container="theirs" if node.name == "a" else None)

        altering(fake, in_use)
    else:
        fake.fail("a", trouble, times=math.inf)
    fake.set_demand([NODE] * 2)
    async with cluster.autoscale(interval=TICK):
        await until(lambda: moves(heard) and moves(heard)[-1][2] == 2)
        pauses.now += 1000
        await fake.polls()
    assert await workers(cluster) == ["b", "c"]
    assert not await cluster.plan()
    assert len(notices(heard)) == (trouble != "outage")


@pytest.mark.parametrize("least", [0, 1])
@pytest.mark.parametrize("kind", ["pool", "counted"])
async def test_retries_come_ever_later_and_succeed(kind, least, running, fake, heard, pauses):
    config = pool("a", least) if kind == "pool" else counted(least, max_workers=1, **ELASTIC)
    name = "a" if kind == "pool" else "worker-0"
    cluster = await running(config)
    fake.fail(name, "start", times=3)
    fake.set_demand([NODE])
    if least:
        fake.crash(name)
    first_pause, tries = 5 * TICK, []
    async with cluster.autoscale(interval=TICK):
        for _ in range(8):
            await fake.polls(15)
            tries.append(steps(fake, name).count("start"))
            pauses.now += first_pause * 1.01
    assert tries == [1, 2, 2, 3, 3, 3, 3, 4]
    assert await workers(cluster) == [name]
    assert len(notices(heard, "could not bring")) == 1


async def test_a_worker_whose_ray_died_is_replaced_by_another_host(running, fake, heard, pauses):
    cluster = await running(pool(least=2))
    async with cluster.autoscale(interval=TICK):
        await fake.polls(3)
        fake.crash("a")
        await until(lambda: moves(heard))
    assert moves(heard) == [("worker", 1, 2)]
    assert [each.node for each in notices(heard, "lost")] == ["a"]
    assert await workers(cluster) == ["b", "c"]
    assert not await cluster.plan()


async def test_a_host_that_went_down_is_cleaned_when_it_is_back(running, fake, heard, pauses):
    cluster = await running(pool(least=1))
    async with cluster.autoscale(interval=TICK):
        await fake.polls(3)
        fake.crash("a")
        fake.outage("a")
        await until(lambda: moves(heard))
        await fake.polls()
        assert len(of_type(ApplyStarted, heard)) == 1
        fake.set_demand([NODE] * 2)
        await until(lambda: len(moves(heard)) == 2)
        fake.heal()
        pauses.now += 1000
        await until(lambda: "remove" in steps(fake, "a"))
    assert moves(heard) == [("worker", 0, 1), ("worker", 1, 2)]
    assert not await cluster.plan()


async def test_a_busy_worker_that_we_cannot_reach_is_kept(running, fake, heard, pauses):
    cluster = await running(pool())
    await cluster.scale(1)
    fake.place_work("a", "actor", resources=NODE)
    before = await node_ids(cluster)
    async with cluster.autoscale(interval=TICK):
        await fake.polls(3)
        fake.outage("a")
        fake.set_demand([NODE])
        await until(lambda: moves(heard))
        await fake.polls()
        fake.heal()
        pauses.now += 1000
        await fake.polls()
    assert moves(heard) == [("worker", 1, 2)]
    assert (await node_ids(cluster))["a"] == before["a"]


async def test_an_idle_worker_that_we_cannot_reach_goes_later(running, fake, heard, pauses):
    cluster = await running(pool())
    await cluster.scale(2)
    fake.set_demand(requested=[NODE] * 2)
    async with cluster.autoscale(interval=TICK):
        await fake.polls(3)
        fake.outage("a")
        fake.set_demand()
        await fake.polls()
        applies = len(of_type(ApplyStarted, heard))
        await fake.polls()
        assert len(of_type(ApplyStarted, heard)) == applies
        fake.heal()
        pauses.now += 1000
        await until(lambda: len(moves(heard)) == 2)
    assert moves(heard) == [("worker", 2, 1), ("worker", 1, 0)]


async def test_another_group_stands_in_for_one_that_fails(running, fake, heard, pauses):
    groups = {"big": {"start_params": {"num-cpus": 8}, "max_workers": 1}}
    cluster = await running(counted(0, max_workers=2, worker_groups=groups, **ELASTIC))
    fake.fail("worker-0", "pull", times=math.inf)
    fake.set_demand([NODE])
    async with cluster.autoscale(interval=TICK):
        await until(lambda: moves(heard))
    assert moves(heard) == [("big", 0, 1)]


async def test_it_decides_again_after_a_busy_lock(running, connect, fake, heard):
    cluster = await running(pool())
    fake.delay("a", "start", seconds=math.inf, times=1)
    other = asyncio.create_task(connect(cluster.config).scale(1))
    await until(lambda: "start" in steps(fake, "a"))
    fake.set_demand([NODE] * 3)
    async with cluster.autoscale(interval=TICK):
        await fake.polls()
        assert (len(notices(heard)), len(notices(heard, "being changed by"))) == (1, 1)
        fake.set_demand([NODE] * 2)
        await fake.polls(5)
        other.cancel()
        await until(lambda: moves(heard))
    assert moves(heard) == [("worker", 0, 2)]


async def test_it_rides_out_a_dropped_link_and_a_new_head(running, connect, fake, heard, pauses):
    cluster = await running(pool())
    async with cluster.autoscale(interval=TICK):
        fake.outage("h")
        await until(lambda: notices(heard, "cannot reach h"))
        fake.heal()
        fake.crash("h")
        await until(lambda: notices(heard, "not running"))
        await connect(cluster.config).up()
        fake.set_demand([NODE])
        await until(lambda: moves(heard))
    assert len(notices(heard, "injected outage")) == 1


async def test_a_link_that_drops_in_the_middle_of_a_move(running, fake, heard):
    cluster = await running(pool())
    fake.delay("a", "start", seconds=math.inf, times=1)
    fake.set_demand([NODE])
    async with cluster.autoscale(interval=TICK):
        await until(lambda: "start" in steps(fake, "a"))
        fake.outage("h")
        await until(lambda: notices(heard, "lock"))
        fake.heal()
        await until(lambda: moves(heard))
    assert len(await workers(cluster)) == 1
    assert not await cluster.plan()


async def test_it_starts_nothing_after_down(running, fake, heard):
    cluster = await running(pool(least=1))
    async with cluster.autoscale(interval=TICK):
        await fake.polls(3)
        await cluster.down()
        await until(lambda: notices(heard, "not running"))
    assert "start" not in " ".join(steps(fake))


async def test_a_new_config_without_a_maximum_only_pauses_it(running, fake, heard):
    cluster = await running(counted(0, max_workers=1, **ELASTIC))
    async with cluster.autoscale(interval=TICK):
        await cluster.up(changed(cluster.config, max_workers=None))
        fake.set_demand([NODE])
        await until(lambda: notices(heard, "max_workers: must be set"))
        await cluster.up(changed(cluster.config, max_workers=1))
        await until(lambda: moves(heard))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: None, "must return a Decision"),
        (lambda: Decision({"wroker": 1}), "no group 'wroker'"),
        (lambda: Decision({"worker": 1.5}), "whole number"),
        (lambda: Decision({"worker": 1}, release="a"), "list of names"),
        (lambda: Decision({"worker": 1}, unmet=[3]), "AttributeError"),
    ],
)
async def test_a_failing_policy_is_reported_once_and_asked_again(
    bad, message, running, fake, heard
):
    cluster, broken = await running(pool()), True
    fake.set_demand([NODE])
    async with cluster.autoscale(
        policy=lambda view: bad() if broken else default_policy(view), interval=TICK
    ):
        await fake.polls(10)
        assert (len(notices(heard, message)), steps(fake)) == (1, [])
        broken = False
        await until(lambda: moves(heard))


async def test_a_ray_without_reports_is_noticed(running, fake, heard, clock):
    cluster = await running(pool())
    await cluster.scale(1)
    fake.edit_report = lambda load: None
    async with cluster.autoscale(interval=TICK):
        await fake.polls(3)
        assert not notices(heard, "monitor")
        clock.skip(31)
        await fake.polls(10)
    assert len(notices(heard, "monitor")) == 1
    assert await workers(cluster) == ["a"]
