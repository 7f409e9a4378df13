"""Hosts that join, leave, change roles or cannot be reached."""

import asyncio

import pytest

from raycluster_sdk import (
    ApplyError,
    ConfigError,
    ConflictError,
    NotRunningError,
    UnreachableError,
)
from tests.support.clusters import hosts, kinds, node_ids, reasons, steps


async def is_clean(connect, name):
    """A host with no record can only be created."""
    return kinds(await connect(hosts("", head=name)).plan()) == {name: "create"}


async def test_another_client_swaps_a_worker(running, connect, fake):
    before = await node_ids(await running(hosts("ab")))
    cluster = connect(hosts("bc"))
    plan = (await cluster.up()).plan
    assert [(action.kind, action.node) for action in plan.actions] == [
        ("remove", "a"),
        ("create", "c"),
    ]
    assert steps(fake, "b") == steps(fake, "h") == []
    after = await node_ids(cluster)
    assert after == {"h": before["h"], "b": before["b"], "c": after["c"]}
    assert await is_clean(connect, "a")


@pytest.mark.parametrize(
    ("head", "workers", "expected"),
    [
        ("x", "ab", {"h": "remove", "x": "create", "a": "restart", "b": "restart"}),
        ("a", "hb", {"a": "restart", "h": "restart", "b": "restart"}),
        ("b", "", {"a": "remove", "h": "remove", "b": "restart"}),
    ],
)
async def test_the_head_moves(running, connect, head, workers, expected):
    await running(hosts("ab"))
    cluster = connect(hosts(workers, head))
    plan = (await cluster.up()).plan
    assert kinds(plan) == expected
    assert "b" not in workers or reasons(plan, "b") == [f"head: h -> {head}"]
    assert not await cluster.plan()
    assert [node.name for node in (await cluster.status()).nodes] == [head, *workers]


async def test_any_one_member_leads_to_all(running, connect):
    await running(hosts("abcdef"))
    plan = await connect(hosts("f", head="x")).plan()
    assert {name for name, kind in kinds(plan).items() if kind == "remove"} == set("habcde")


async def test_a_handle_finds_its_cluster_when_all_hosts_change(running):
    cluster = await running(hosts("a"))
    await cluster.plan()
    plan = (await cluster.up(hosts("y", head="x"))).plan
    assert kinds(plan) == {"a": "remove", "h": "remove", "x": "create", "y": "create"}


async def test_down_cleans_dropped_hosts_and_frees_the_name(running, connect):
    await running(hosts("abc"))
    cluster = connect(hosts("c"))
    assert set((await cluster.down()).succeeded) == set("habc")
    assert not (await cluster.down()).plan
    assert {node.state for node in (await cluster.status()).nodes} == {"absent"}
    assert kinds(await connect(hosts("h", head="a")).plan()) == {"a": "create", "h": "create"}


async def test_fewer_workers_than_hosts(running):
    cluster = await running(hosts("abc", min_workers=2))
    assert list(await node_ids(cluster)) == ["h", "a", "b"]
    plan = await cluster.plan(hosts("cba", min_workers=2))
    assert not plan
    assert plan.idle == ("c",)
    assert "Left idle: c" in str(plan)


async def test_an_idle_host_stands_in_for_one_that_cannot_be_created(connect, fake):
    fake.outage("a")
    cluster = connect(hosts("ab", min_workers=1))
    assert kinds((await cluster.up()).plan) == {"h": "create", "b": "create"}


async def test_an_unreachable_head_is_an_error(running, fake):
    cluster = await running(hosts())
    fake.outage("h")
    for call in (cluster.plan, cluster.up):
        with pytest.raises(UnreachableError, match="cannot reach h"):
            await call()
    assert (await cluster.status()).nodes[0].state == "unreachable"
    assert not (await cluster.check()).ok
    with pytest.raises(ApplyError) as raised:
        await cluster.down()
    assert (list(raised.value.failed), sorted(raised.value.succeeded)) == (["h"], ["a", "b"])


async def test_an_unreachable_worker_holds_up_nobody(running, fake):
    cluster = await running(hosts("abc"))
    fake.outage("a")
    with pytest.raises(ApplyError) as raised:
        await cluster.up(hosts("abc", worker_setup_commands=["make"]))
    assert (list(raised.value.failed), raised.value.succeeded) == (["a"], ("b", "c"))
    plan = await cluster.plan()
    assert not plan
    assert "cannot reach a" in str(plan)
    fake.heal()
    assert kinds((await cluster.up()).plan) == {"a": "reinit"}


async def test_min_ready(connect, fake):
    fake.outage("a")
    with pytest.raises(ApplyError):
        await connect(hosts("abc", update={"min_ready": 3}, hooks={"on_ready": ["go"]})).up()
    assert "h on_ready" not in steps(fake)
    result = await connect(hosts("abc", update={"min_ready": 2}, hooks={"on_ready": ["go"]})).up()
    assert list(result.failed) == ["a"]
    assert "h on_ready" in steps(fake)


async def test_a_removed_host_that_is_down_stays_in_the_plan(running, connect, fake):
    await running(hosts("abc"))
    fake.outage("a")
    fake.outage("b")
    with pytest.raises(ApplyError, match="failed on a, b"):
        await connect(hosts("c")).up()
    cluster = connect(hosts("c"))
    assert kinds(await cluster.plan()) == {"a": "remove", "b": "remove"}
    await cluster.forget("a")
    assert kinds(await connect(hosts("c")).plan()) == {"b": "remove"}
    fake.heal("b")
    await cluster.up()
    assert not await cluster.plan()
    with pytest.raises(NotRunningError, match="not a member"):
        await cluster.forget("a")


async def test_a_host_that_was_never_reached_leaves_no_trace(connect, fake):
    fake.outage("t")
    with pytest.raises(ApplyError):
        await connect(hosts("at")).up()
    assert not await connect(hosts("a")).plan()


@pytest.mark.parametrize(("lost", "listed"), [("a", "ab"), ("a", "b"), ("h", "ab")])
async def test_down_reports_what_it_could_not_reach_and_finishes_later(
    running, connect, fake, lost, listed
):
    await running(hosts("ab"))
    fake.outage(lost)
    with pytest.raises(ApplyError) as raised:
        await connect(hosts(listed)).down()
    assert list(raised.value.failed) == [lost]
    assert set(raised.value.succeeded) == set("hab") - {lost}
    fake.heal()
    await connect(hosts(listed)).down()
    assert [await is_clean(connect, name) for name in "hab"] == [True] * 3


async def test_a_dead_head_can_be_replaced_and_forgotten(running, connect, fake):
    await running(hosts("abcd"))
    fake.outage("h")
    cluster = connect(hosts("abcd", head="x"))
    with pytest.raises(UnreachableError, match=r"head may still run there.*forget\('h'\)"):
        await cluster.up(force=True)
    assert steps(fake) == []
    await cluster.forget("h")
    await cluster.up()
    assert not await cluster.plan()
    assert (await cluster.status()).ready


async def test_a_host_of_a_namesake_is_not_taken(running, connect, fake):
    first = await running(hosts("a"))
    await running(hosts("y", head="x"))
    with pytest.raises(ConflictError, match="a: it runs for another cluster of this name"):
        await connect(hosts("ya", head="x")).up()
    assert steps(fake) == []
    await connect(hosts("ya", head="x")).down()
    assert (await first.status()).ready


async def test_on_ready_does_not_wait_for_a_removed_host_that_is_down(running, connect, fake):
    await running(hosts("ab"))
    fake.outage("b")
    cluster = connect(hosts("a", head="x", hooks={"on_ready": ["go"]}))
    with pytest.raises(ApplyError, match="failed on b"):
        await cluster.up()
    assert steps(fake)[-1] == "x on_ready"


async def test_a_host_that_down_missed_is_remembered_after_it_leaves_the_list(
    running, connect, fake
):
    cluster = await running(hosts("ab"))
    fake.outage("b")
    with pytest.raises(ApplyError):
        await cluster.down()
    fake.heal()
    assert set((await connect(hosts("a")).down()).succeeded) == {"h", "b"}


async def test_a_listed_host_cannot_be_forgotten(running):
    cluster = await running(hosts("ab"))
    for host in "ha":
        with pytest.raises(ConfigError, match="still in the config"):
            await cluster.forget(host)


async def test_a_provider_that_never_lists_its_nodes_is_unreachable(
    connect, fake, monkeypatch, virtual_time
):
    monkeypatch.setattr(fake, "machines", lambda config: asyncio.sleep(1000))
    with pytest.raises(UnreachableError, match="listing the cluster's machines took over"):
        await connect(hosts()).plan()
