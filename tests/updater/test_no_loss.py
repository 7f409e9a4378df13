"""Nothing is ended or deleted that the plan did not name."""

import asyncio
import json

import attrs
import pytest

from raycluster_sdk import (
    ApplyError,
    ConflictError,
    DisruptionError,
    FormatError,
    Plan,
    ProviderError,
    StalePlanError,
    Updater,
)
from raycluster_sdk.events import ActionFailed
from tests.support.clusters import changed, counted, eventually, hosts, kinds, node_ids, steps
from tests.support.drivers import intercept


@pytest.fixture
async def busy(running, fake):
    """A cluster of hosts on which a job runs."""
    cluster = await running(hosts())
    fake.on_job("train*", seconds=1000)
    await cluster.submit("train", job_id="train")
    return cluster


async def test_an_updater_keeps_two_clusters_of_one_name_apart(fake, connect):
    first, second = hosts("b", head="a"), hosts("y", head="x")
    async with Updater(fake) as updater:
        await updater.up(first)
        before = await node_ids(connect(first))
        await updater.down(second)
        await updater.up(second)
        await updater.down(second)
    assert await node_ids(connect(first)) == before
    assert not await node_ids(connect(second))


async def test_a_config_that_was_only_planned_leads_down_to_no_other_cluster(running, connect):
    other = hosts("y", head="x")
    cluster, before = await running(hosts()), await node_ids(await running(other))
    await cluster.plan(other)
    await cluster.down()
    assert await node_ids(connect(other)) == before


async def test_a_refused_config_is_not_used_by_a_scale_that_waited(running, fake):
    cluster = await running(counted(1, max_workers=2))
    fake.on_job("train", seconds=1000)
    await cluster.submit("train")
    new = counted(1, image="app:2", max_workers=2)
    refusal, _ = await asyncio.gather(cluster.up(new), cluster.scale(2), return_exceptions=True)
    assert isinstance(refusal, DisruptionError)
    assert [node.image for node in (await cluster.status()).nodes] == ["app:1"] * 3


async def test_an_image_is_rolled_back_by_its_true_name(running, fake):
    image, keys = "train:0123456789ab", {"env": {"REV": "0123456789ab"}}
    config = counted(1, image=image, update={"rollback": True}, **keys)
    cluster = await running(config)
    fake.fail("worker-0", "start")
    with pytest.raises(ApplyError) as raised:
        await cluster.up(changed(config, docker={"worker_image": "train:new"}))
    assert raised.value.rolled_back == ("worker-0",)
    assert [node.image for node in (await cluster.status()).nodes] == [image, image]
    assert not await cluster.plan(config)


@pytest.mark.parametrize("step", ["observe", "save", "start"])
async def test_any_exception_of_a_provider_fails_only_its_node(connect, fake, step):
    fake.fail("a", step, error=KeyError("oops"), times=100)
    result = await connect(hosts(update={"min_ready": 1})).up()
    error = result.failed["a"]
    assert isinstance(error, ProviderError) and isinstance(error.__cause__, KeyError)
    assert set(result.succeeded) == {"h", "b"}


async def test_the_work_on_a_node_ends_with_its_raylet(running, fake):
    cluster = await running(hosts())
    fake.place_work("a", "actor")
    fake.kill("a", "raylet")
    assert not (await cluster.status()).ready
    await cluster.up()
    assert (await cluster.status()).ready


@pytest.mark.parametrize("process", ["dashboard", "raylet"])
async def test_a_head_whose_gcs_lives_is_restarted_only_by_force(busy, fake, process):
    fake.kill("h", process)
    with pytest.raises(DisruptionError):
        await busy.up()
    assert steps(fake) == []
    await busy.up(force=True)
    assert (await busy.status()).ready


async def test_unlisted_jobs_are_the_conflict_that_they_were_in_the_release(busy, fake):
    fake.kill("h", "dashboard")
    plan = await busy.plan()
    assert "Running work could not be listed" in str(plan)
    with pytest.raises(ConflictError) as raised:
        await busy.apply(plan)
    assert raised.value.nodes == ("h",)


async def test_a_head_that_has_died_is_mended_without_force(busy, fake):
    fake.crash("h")
    await busy.up()
    assert (await busy.status()).ready


async def test_shrinking_spares_objects_and_names_those_that_it_loses(running, fake):
    update = {"drain_timeout_s": 0.05, "on_drain_timeout": "stop"}
    cluster = await running(hosts("abc", min_workers=0, update=update))
    await cluster.scale(3)
    fake.place_work("c", "objects")
    fake.place_work("a", "actor")
    await cluster.scale(1)
    assert set(await node_ids(cluster)) == {"h", "c"}
    result = await cluster.scale(0)
    assert [(work.kind, work.node) for work in result.plan.at_risk] == [("objects", "c")]
    assert (result.interrupted, result.drain_timeouts) == (result.plan.at_risk, ("c",))


async def test_down_lists_what_it_ended(busy, fake):
    fake.place_work("a", "actor")
    result = await busy.down()
    assert [(work.kind, work.node) for work in result.interrupted] == [("job", "h"), ("actor", "a")]


async def test_down_if_idle_waits_for_jobs_and_for_a_way_to_see_them(busy, fake):
    with pytest.raises(DisruptionError, match="job train"):
        await busy.down(if_idle=True)
    await (await busy.job("train")).stop()
    fake.outage("h")
    with pytest.raises(DisruptionError, match="cannot be listed"):
        await busy.down(if_idle=True)
    assert steps(fake) == []
    fake.heal()
    await busy.down(if_idle=True)
    assert not await node_ids(busy)


async def test_force_does_not_cover_a_job_that_is_newer_than_the_plan(busy):
    plan = await busy.plan(hosts(env={"A": "1"}))
    await busy.submit("train more", job_id="newer")
    with pytest.raises(StalePlanError, match="the new job newer"):
        await busy.apply(plan, force=True)


async def test_a_plan_does_not_end_an_application_that_is_newer_than_it(running, fake):
    cluster = await running(hosts())
    plan = await cluster.plan(restart=["head"])
    fake.deploy("model", 1)
    with pytest.raises(StalePlanError, match="the new Serve application model"):
        await cluster.apply(plan)


async def test_a_cancelled_apply_tells_what_it_has_ended(busy, fake):
    events = busy.events()
    fake.delay("h", "start", seconds=1000)
    change = asyncio.create_task(busy.up(restart=["head"], force=True))
    await eventually(lambda: "h start" in steps(fake), 5)
    change.cancel()
    await asyncio.wait([change])
    await busy.close()
    assert any(["had ended or deleted job train" in str(event) async for event in events])


async def test_workers_are_given_up_when_the_heads_start_fails(connect, fake):
    fake.fail("h", "start")
    with pytest.raises(ApplyError) as raised:
        await connect(hosts()).up()
    assert (list(raised.value.failed), raised.value.skipped) == (["h"], ("a", "b"))


async def test_a_start_that_hangs_is_bounded_by_ready_timeout(connect, fake):
    fake.delay("a", "start", seconds=1000)
    with pytest.raises(ApplyError, match="ready_timeout_s"):
        await connect(hosts(update={"ready_timeout_s": 0.5})).up()


async def test_workers_of_an_unreachable_head_are_not_called_stopped(running, fake):
    cluster = await running(hosts())
    fake.outage("h")
    assert [x.state for x in (await cluster.status()).nodes] == ["unreachable", "ready", "ready"]


async def test_a_removed_host_that_is_down_points_to_forget(running, fake):
    cluster = await running(hosts())
    fake.outage("b")
    with pytest.raises(ApplyError, match=r"forget\('b'\)"):
        await cluster.up(hosts("a"))


def edits(value):
    """Copies of a JSON value, each with one part replaced by one of another type."""
    others = [None, True, 7, "text", [7], {"key": 7}]
    yield from (other for other in others if type(other) is not type(value))
    if isinstance(value, dict):
        yield from ({**value, key: edit} for key in value for edit in edits(value[key]))
    elif isinstance(value, list) and value:
        yield from ([edit, *value[1:]] for edit in edits(value[0]))


async def test_a_saved_plan_with_a_wrong_type_is_refused_or_means_something(busy):
    plan = await busy.plan(hosts("a", env={"A": "1"}), restart=["a"])
    assert kinds(plan) == {"b": "remove", "h": "restart", "a": "restart"}
    refused = 0
    for edit in edits(json.loads(plan.to_json())):
        try:
            loaded = Plan.from_json(json.dumps(edit))
        except FormatError:
            refused += 1
        else:
            # Only a value that may be null can change its type.
            assert json.loads(loaded.to_json()) == edit
            assert str(loaded) and loaded._repr_html_() and attrs.evolve(loaded) == loaded
    assert refused > 200


async def test_what_ended_before_the_state_proved_lost_is_in_the_result(running, fake, monkeypatch):
    cluster = await running(hosts(ray={"persist_head": True}))
    fake.on_job("train", seconds=1000)
    await cluster.submit("train", job_id="run-1")
    fake.place_work("a", "actor")

    async def newer_after_setup(versions, node, source):
        found = await versions(source)
        return attrs.evolve(found, ray="2.62.0") if "h setup" in steps(fake) else found

    intercept(fake, versions=newer_after_setup)
    result = await cluster.up(changed(cluster.config, head_setup_commands=["upgrade"]), force=True)
    assert result.plan.loses_state
    assert {(each.kind, each.node) for each in result.interrupted} == {("job", "h"), ("actor", "a")}


async def test_what_a_failed_rollback_ended_is_in_the_error(running, fake):
    config = counted(update={"rollback": True, "drain_timeout_s": 0.05, "on_drain_timeout": "stop"})

    def on_event(event):
        if isinstance(event, ActionFailed) and event.node == "worker-1":
            fake.place_work("worker-0", "actor")
            fake.fail("worker-0", "start")

    cluster = await running(config, on_event=on_event)
    fake.place_work("head")
    fake.fail("worker-1", "start")
    with pytest.raises(ApplyError) as raised:
        await cluster.up(changed(config, docker={"worker_image": "app:2"}))
    assert [(each.kind, each.node) for each in raised.value.interrupted] == [("actor", "worker-0")]
    assert raised.value.rolled_back == ("worker-1",)
