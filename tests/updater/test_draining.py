"""Drains that are cut short or run out of time, and workers that are out of service."""

import asyncio
import math
from unittest.mock import AsyncMock

import pytest

from raycluster_sdk import ApplyError, ConfigError, DisruptionError, NotRunningError
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.updater.execute import draining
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

HALT = {"drain_timeout_s": 0.05}
STOP = HALT | {"on_drain_timeout": "stop"}


async def states(cluster):
    return {node.name: str(node.state) for node in (await cluster.status()).nodes}


async def test_a_cancelled_drain_shows_as_draining_with_its_true_reason(running, fake):
    cluster = await running(hosts())
    fake.place_work("a", "actor")
    change = asyncio.create_task(cluster.up(hosts(worker_setup_commands=["make"])))
    await eventually(lambda: "a drain" in steps(fake), 5)
    change.cancel()
    await asyncio.wait([change])
    node = (await cluster.status()).nodes[1]
    why = "to reinit, for setup_commands: (none) -> make"
    assert (node.state, node.detail) == ("draining", why)
    plan = await cluster.plan(hosts())
    assert kinds(plan) == {"a": "restart"}
    assert reasons(plan, "a") == [f"ray: draining ({why}) -> running"]


@pytest.mark.parametrize("keys", [{}, {"min_ready": 1}])
async def test_halt_kills_nothing_and_names_the_work(running, fake, keys):
    cluster = await running(hosts())
    fake.place_work("a", "actor", seconds=1)
    new = hosts(worker_setup_commands=["make"], update=HALT | keys)
    with pytest.raises(ApplyError, match=r"a still has actor \w+ on a") as raised:
        await cluster.up(new)
    assert isinstance(raised.value.failed["a"], DisruptionError)
    assert (steps(fake), raised.value.interrupted) == (["a drain"], ())

    async def has_left():
        return (await states(cluster))["a"] == "stopped"

    await eventually(has_left, 5)
    assert "it was drained" in (await cluster.status()).nodes[1].detail
    await cluster.up()
    assert not await cluster.plan()


async def test_halt_spares_a_node_that_can_be_neither_drained_nor_asked(running, fake, monkeypatch):
    cluster = await running(hosts(update=HALT))
    monkeypatch.setattr(draining.ApplyContext, "api", AsyncMock(return_value=None))
    fake.fail("a", "drain")
    with pytest.raises(ApplyError, match="a cannot be drained"):
        await cluster.up(restart=["a"])
    assert "a stop" not in steps(fake)


async def test_rays_own_helpers_hold_no_drain(running, fake, virtual_time):
    cluster = await running(hosts())
    node = fake._running("a", None)
    node.ray.placed[Work("actor", "1", "proxy", node.node_id, internal=True)] = math.inf, {}
    fake.place_work("b")
    result = await cluster.up(restart=["a"])
    assert steps(fake) == ["a drain", "a stop", "a start"]
    assert (result.plan.at_risk, result.interrupted, result.drain_timeouts) == ((), (), ())


@pytest.mark.parametrize(
    ("config", "name"), [(hosts("abc", min_workers=2), "b"), (counted(), "worker-1")]
)
async def test_a_drained_worker_stays_out_until_it_is_uncordoned(
    running, connect, fake, config, name
):
    config = changed(config, setup_commands=["make"], hooks={"pre_stop": ["bye"]})
    cluster, other = await running(config), connect(config)
    fake.place_work(name, seconds=0.2)
    result = await cluster.drain(name)
    assert (kinds(result.plan), result.interrupted) == ({name: "stop"}, ())
    assert steps(fake) == [f"{name} drain", f"{name} pre_stop", f"{name} stop"]
    status = await other.status()
    assert status.ready and (await states(other))[name] == "cordoned"
    assert not await other.plan() and not (await cluster.drain(name)).plan
    with pytest.raises(ConfigError, match="uncordon"):
        await other.up(restart=[name])

    await other.uncordon(name)
    fake.calls.clear()
    plan = (await cluster.up()).plan
    assert reasons(plan, name) == ["ray: not running (it was drained: for maintenance) -> running"]
    assert steps(fake) == [f"{name} stop", f"{name} start"]
    assert set((await states(other)).values()) == {"ready"}


async def test_a_cordoned_host_may_be_off_while_the_cluster_changes(running, fake):
    cluster = await running(hosts())
    fake.outage("a")
    await cluster.drain("a")
    assert (await states(cluster))["a"] == "cordoned"
    assert set((await cluster.up(hosts(env={"A": "1"}))).succeeded) == {"h", "b"}
    await cluster.uncordon("a")
    fake.heal()
    assert kinds((await cluster.up()).plan) == {"a": "restart"}


async def test_a_drain_changes_no_other_node_and_up_finishes_it(running, connect, fake):
    await running(hosts())
    fake.place_work("a", "actor")
    with pytest.raises(ApplyError):
        await connect(hosts(env={"A": "1"}, update=HALT)).drain("a")
    cluster = connect(hosts(update=STOP))
    assert await states(cluster) == {"h": "ready", "a": "draining", "b": "ready"}
    result = await cluster.up()
    assert (kinds(result.plan), len(result.interrupted)) == ({"a": "stop"}, 1)


async def test_scaling_neither_starts_nor_removes_a_cordoned_worker(running, fake):
    cluster = await running(hosts("abc", min_workers=0))
    await cluster.scale(1)
    await cluster.drain("a")
    await cluster.drain("b")
    await cluster.scale(3)
    assert set(await node_ids(cluster)) == {"h", "c"}
    await cluster.scale(0)
    assert "a remove" not in steps(fake)
    await cluster.down()
    assert "a remove" in steps(fake)


async def test_a_host_that_leaves_the_config_is_no_longer_cordoned(running):
    cluster = await running(hosts())
    await cluster.drain("a")
    assert kinds((await cluster.up(hosts("b"))).plan) == {"a": "remove"}
    assert kinds((await cluster.up(hosts())).plan) == {"a": "create"}


@pytest.mark.parametrize("config", [hosts("abc", min_workers=0), counted(0, max_workers=3)])
async def test_the_autoscaler_works_around_a_cordoned_worker(running, fake, config):
    cluster = await running(config)
    (name,) = (await cluster.scale(1)).succeeded
    await cluster.drain(name)
    fake.calls.clear()
    fake.set_demand(requested=[{"CPU": 4}] * 9)
    async with cluster.autoscale(interval=0.002):
        await cluster.wait_for(resources={"CPU": 12}, timeout=20)
        await asyncio.sleep(0.1)
        locks = sum(call.step == "hold" and call.node in ("h", "head") for call in fake.calls)
    assert steps(fake, name) == [] and locks <= 2


async def test_only_a_worker_of_a_running_cluster_can_be_drained(connect, fake):
    cluster = connect(hosts())
    with pytest.raises(NotRunningError):
        await cluster.drain("a")
    await cluster.up()
    for name, message in (("head", "head_ip"), ("h", "head_ip"), ("z", "it has a, b")):
        for call in (cluster.drain, cluster.uncordon):
            with pytest.raises(ConfigError, match=message):
                await call(name)
    # A real provider has no login for these, and would fail before the name is judged.
    assert not {"head", "z"} & {call.node for call in fake.calls}


async def test_a_list_is_no_name_of_a_node(running):
    cluster = await running(hosts())
    for call in (cluster.drain, cluster.uncordon, cluster.forget):
        with pytest.raises(ConfigError, match=r"one node's name from status\(\), not \['a'\]"):
            await call(["a"])


async def test_a_driver_is_spared_by_scale_and_named_when_it_is_stopped(running, fake):
    cluster = await running(hosts(min_workers=0, initial_count=2, update=STOP))
    ray, node_id = fake._running("b", None).ray, (await node_ids(cluster))["b"]
    ray.placed[Work("job", "01000000", "python x.py", node_id, driver=True)] = math.inf, {}
    assert kinds((await cluster.scale(1)).plan) == {"a": "remove"}
    result = await cluster.scale(0)
    assert [str(each) for each in result.interrupted] == ["job 01000000 (python x.py) on b"]
    assert result.drain_timeouts == ("b",)


async def test_draining_a_host_that_does_not_answer_says_so(running, fake):
    events = []
    cluster = await running(hosts(), on_event=events.append)
    fake.outage("a")
    result = await cluster.drain("a")
    assert (list(dict(result.plan.unreachable)), result.failed) == (["a"], {})
    for shown in (str(result), result._repr_html_()):
        assert "Not reached: " in shown
        assert "No changes" not in shown
    assert "it is cordoned, but any Ray there was not stopped" in str(events)
    assert not (await cluster.plan()).unreachable
