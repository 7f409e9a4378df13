import asyncio

import pytest

from raycluster_sdk import ApplyError, ConfigError, NotRunningError, Updater
from tests.autoscale.tools import workers
from tests.support.clusters import changed, counted, hosts, kinds, node_ids, steps

BOTH = pytest.mark.parametrize(
    "config", [counted(0, max_workers=3), hosts("abc", min_workers=0)], ids=["counted", "pool"]
)


@BOTH
async def test_there_and_back_twice(config, running):
    cluster = await running(config)
    head = await node_ids(cluster)
    for count, kind in ((2, "create"), (0, "remove"), (2, "create")):
        result = await cluster.scale(count)
        assert list(kinds(result.plan).values()) == [kind] * 2
        assert len(await workers(cluster)) == count
        assert not await cluster.plan()
    assert not (await cluster.scale(2)).plan
    assert head.items() < (await node_ids(cluster)).items()


@pytest.mark.parametrize("config", [counted(1, max_workers=3), hosts("abc", min_workers=1)])
@pytest.mark.parametrize("count", [0, 4, -1, 2.0, "2", True, None])
async def test_a_count_out_of_bounds_changes_nothing(config, count, running, fake):
    cluster = await running(config)
    with pytest.raises(ConfigError, match=r"at least 1 .* at most 3"):
        await cluster.scale(count)
    assert not fake.calls


@BOTH
async def test_the_target_outlives_up_and_the_client_but_not_down(config, running, connect):
    await (await running(config)).scale(2)
    other = connect(config)
    assert not (await other.up()).plan
    await other.up(changed(config, env={"NEW": "1"}))
    assert len(await workers(other)) == 2
    await other.down()
    await other.up()
    assert await workers(other) == []


@BOTH
@pytest.mark.filterwarnings("ignore:.*hosts idle")
@pytest.mark.parametrize(("bounds", "count"), [({"max_workers": 1}, 1), ({"min_workers": 3}, 3)])
async def test_new_bounds_win_over_the_target(config, bounds, count, running):
    cluster = await running(config)
    await cluster.scale(2)
    await cluster.up(changed(config, **bounds))
    assert len(await workers(cluster)) == count


@BOTH
async def test_idle_workers_go_first(config, running, fake):
    cluster = await running(config)
    await cluster.scale(3)
    *idle, busy = await workers(cluster)
    fake.place_work(busy, "actor")
    fake.calls.clear()
    result = await cluster.scale(1)
    assert (await workers(cluster), result.interrupted) == ([busy], ())
    assert [steps(fake, name) for name in idle] == [["drain", "stop", "remove"]] * 2


@pytest.mark.parametrize(("seconds", "patience", "lost"), [(0.3, 60, 0), (600, 0.05, 1)])
async def test_a_busy_worker_is_drained(seconds, patience, lost, running, fake):
    update = {"drain_timeout_s": patience, "on_drain_timeout": "stop"}
    cluster = await running(hosts("a", min_workers=0, update=update))
    await cluster.scale(1)
    fake.place_work("a", seconds=seconds)
    assert len((await cluster.scale(0)).interrupted) == lost
    assert steps(fake, "a")[-3:] == ["drain", "stop", "remove"]


@BOTH
async def test_concurrent_calls_take_effect_in_order(config, running):
    cluster, counts = await running(config), [3, 0, 2, 3, 1]
    results = await asyncio.gather(*map(cluster.scale, counts))
    assert [len(result.plan.actions) for result in results] == [3, 3, 2, 1, 2]
    assert len(await workers(cluster)) == 1


async def test_groups_are_scaled_apart(running):
    gpu = [{"host": name, "group": "gpu"} for name in "xy"]
    groups = {"gpu": {"min_workers": 0, "resources": {"A100": 1}}}
    cluster = await running(hosts(["a", "b", *gpu], min_workers=0, worker_groups=groups))
    await cluster.scale(2, group="gpu")
    await cluster.scale(1)
    assert await workers(cluster) == ["a", "x", "y"]
    await cluster.scale(1, group="gpu")
    assert (await cluster.status()).resources == {"CPU": 12, "A100": 1}
    with pytest.raises(ConfigError, match="no worker group 'tpu'; there is worker, gpu"):
        await cluster.scale(1, group="tpu")


async def test_the_only_group_need_not_be_named(running):
    cluster = await running(counted(0, max_workers=0, worker_groups={"gpu": {"max_workers": 2}}))
    await cluster.scale(2)
    assert await workers(cluster) == ["gpu-0", "gpu-1"]


async def test_a_host_that_is_down_is_passed_over(running, fake):
    cluster = await running(hosts("abc", min_workers=0))
    fake.outage("a")
    await cluster.scale(2)
    assert await workers(cluster) == ["b", "c"]


@BOTH
async def test_up_completes_a_scale_that_failed(config, running, fake):
    cluster = await running(config)
    fake.fail(step="start")
    with pytest.raises(ApplyError) as caught:
        await cluster.scale(2)
    assert len(caught.value.failed) == 1
    await cluster.up()
    assert len(await workers(cluster)) == 2


async def test_released_workers_go_first(running, fake):
    cluster = await running(hosts("abc", min_workers=0))
    await cluster.scale(2)
    async with Updater(fake) as updater:
        await updater.scale(cluster.config, 2, release=["a"])
    assert await workers(cluster) == ["b", "c"]
    assert not await cluster.plan()


@BOTH
async def test_it_starts_no_cluster(config, connect, fake):
    with pytest.raises(NotRunningError, match="up"):
        await connect(config).scale(1)
    assert not steps(fake)


async def test_release_takes_one_name_as_restart_does(running, fake):
    cluster = await running(counted(0, initial_count=2))
    async with Updater(fake) as updater:
        with pytest.raises(ConfigError, match="release must be a list of node names"):
            await updater.scale(cluster.config, 1, release=[0])
        await updater.scale(cluster.config, 1, release="worker-0")
    assert await workers(cluster) == ["worker-1"]
