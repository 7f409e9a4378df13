"""Restarting, setting up again and replacing nodes that the caller names."""

import pytest

from raycluster_sdk import ConfigError, DisruptionError, Plan, StalePlanError, Updater
from tests.support.clusters import counted, hosts, kinds, node_ids, reasons, steps

COMMANDS = {"initialization_commands": ["prepare"], "setup_commands": ["make"]}


@pytest.mark.parametrize(
    ("kind", "taken"),
    [
        ("restart", ["drain", "stop", "start"]),
        ("reinit", ["drain", "stop", "setup", "start"]),
        ("replace", ["pull", "drain", "stop", "container", "initialize", "setup", "start"]),
    ],
)
async def test_a_request_is_an_ordinary_drained_action(running, fake, kind, taken):
    cluster = await running(counted(**COMMANDS))
    fake.place_work("worker-1", seconds=0.2)
    plan = await cluster.plan(**{kind: ["worker-1"]})
    assert (kinds(plan), reasons(plan, "worker-1")) == ({"worker-1": kind}, ["asked for"])
    assert "      asked for\n" in str(plan) and "asked for" in plan._repr_html_()
    assert (await cluster.apply(plan)).interrupted == ()
    assert steps(fake) == [f"worker-1 {step}" for step in taken]
    assert not await cluster.plan()


async def test_a_bare_host_is_replaced_by_running_all_of_its_commands(running, fake):
    cluster = await running(hosts(**COMMANDS))
    result = await cluster.up(replace=["a"], restart=["a", "b"])
    assert kinds(result.plan) == {"a": "reinit", "b": "restart"}
    assert reasons(result.plan, "a") == ["asked for"]
    assert steps(fake, "a") == ["stop", "initialize", "setup", "start"]


async def test_a_saved_request_is_applied_once_by_any_client(running, fake):
    cluster = await running(hosts())
    before = await node_ids(cluster)
    plan = Plan.from_json((await cluster.plan(restart=["b"])).to_json())
    await Updater(fake).apply(plan, config=hosts())
    after = await node_ids(cluster)
    assert [name for name in before if before[name] != after[name]] == ["b"]
    with pytest.raises(StalePlanError):
        await cluster.apply(plan)


async def test_a_restart_of_the_head_still_needs_force_under_a_job(running, fake):
    cluster = await running(hosts())
    fake.on_job("train", seconds=1000)
    await cluster.submit("train")
    with pytest.raises(DisruptionError):
        await cluster.up(restart=["head"])
    assert set(kinds((await cluster.up(restart=["head"], force=True)).plan)) == {"h", "a", "b"}


@pytest.mark.parametrize(
    ("names", "message"),
    [(["z"], "no such node; it has h, a"), (["b"], "no such node"), ([3], "list of node names")],
)
async def test_a_name_that_is_no_running_node_is_refused(running, fake, names, message):
    cluster = await running(hosts(min_workers=1))
    with pytest.raises(ConfigError, match=message):
        await cluster.up(restart=names)
    assert steps(fake) == []


async def test_scaling_listed_hosts_says_what_to_write(running):
    cluster = await running(hosts())
    with pytest.raises(ConfigError, match=r"`min_workers: 1` or less.*`initial_count: 2`"):
        await cluster.scale(1)
    assert not await cluster.plan(hosts(min_workers=1, initial_count=2))
