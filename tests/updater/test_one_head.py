"""One head, one lock, and down stays down, whichever hosts a caller sees or lists."""

import asyncio

import attrs
import pytest

from raycluster_sdk import (
    ApplyError,
    ClusterBusyError,
    ClusterConfig,
    ConfigError,
    ConflictError,
    NotRunningError,
    UnreachableError,
)
from raycluster_sdk.events import Notice
from tests.support.clusters import changed, hosts, node_ids, steps

pytestmark = pytest.mark.usefixtures("virtual_time")


def pool(listed="abcde", workers=3, name="demo", **keys):
    provider = {"type": "pool", "hosts": list(listed)}
    return ClusterConfig.from_dict(
        {"cluster_name": name, "provider": provider, "min_workers": workers, **keys}
    )


async def places(cluster):
    return {node.name: node.machine for node in (await cluster.status()).nodes if node.machine}


async def anew(connect, fake, config, **options):
    """A caller that remembers nothing of the pool."""
    fake._pool = fake._new_pool()
    return connect(config, **options)


async def watched(cluster):
    """What a watch says in ten minutes."""
    events = cluster.events()
    async with cluster.watch(interval=30):
        await asyncio.sleep(600)
    await cluster.close()
    return " ".join([each.message async for each in events if isinstance(each, Notice)])


@pytest.mark.parametrize("hidden", ["a", "abc", "abcd"])
async def test_a_head_that_cannot_be_seen_counts_as_there(running, connect, fake, hidden):
    before = await node_ids(await running(pool()))
    for host in hidden:
        fake.outage(host)
    cluster = await anew(connect, fake, pool())
    assert "forget('head')" in await watched(cluster)
    with pytest.raises(UnreachableError, match="may still run on a"):
        await cluster.up(force=True)
    assert steps(fake) == []
    fake.heal()
    assert await node_ids(cluster) == before


async def test_a_first_head_needs_most_of_the_hosts_or_the_users_word(connect, fake):
    for host in "abc":
        fake.outage(host)
    cluster = connect(pool(workers=1))
    with pytest.raises(UnreachableError, match=r"may be on a silent host.*forget\('head'\)"):
        await cluster.up()
    await cluster.forget("head")
    await cluster.up()
    assert await places(cluster) == {"head": "d", "worker-0": "e"}


@pytest.mark.parametrize("name", ["head", "a"])
async def test_a_forgotten_head_that_has_work_is_stopped_only_by_force(running, fake, name):
    cluster = await running(pool(workers=1))
    fake.on_job("train", seconds=10**6)
    await cluster.submit("train")
    with pytest.raises(ConfigError, match="head still has a"):
        await cluster.forget(name)
    fake.outage("a")
    await cluster.forget(name)
    await cluster.up()
    fake.heal()
    fake.calls.clear()
    assert "runs a head too" in await watched(cluster)
    with pytest.raises(ConflictError, match="head@a: it runs a second head, which has work"):
        await cluster.up()
    assert steps(fake) == []
    result = await cluster.up(force=True)
    assert [work.kind for work in result.plan.killed_jobs] == ["job"]
    assert await places(cluster) == {"head": "c", "worker-0": "b"}


async def test_a_forgotten_worker_gets_another_host_and_its_old_one_is_cleaned_later(running, fake):
    cluster = await running(pool(workers=1))
    fake.outage("b")
    await cluster.forget("worker-0")
    await cluster.up()
    fake.heal()
    await cluster.up()
    assert await places(cluster) == {"head": "a", "worker-0": "c"}
    assert [name for name, host in fake._world.hosts.items() if host.claim] == ["a", "c"]


async def test_callers_with_different_lists_share_the_lock(running, connect, fake):
    keys = {"workers": 1, "setup_commands": ["make"], "update": {"lock_timeout_s": 1}}
    await running(pool("xyz", **keys))
    fake.delay("worker-0", "setup", seconds=60)
    first = asyncio.create_task(connect(pool("abcxyz", **keys)).up(reinit=["worker-0"]))
    await asyncio.sleep(10)
    with pytest.raises(ClusterBusyError):
        await connect(pool("zdef", **keys)).up()
    await first


@pytest.mark.parametrize(
    ("config", "missed"), [(pool(), "a"), (pool(), "c"), (hosts(), "h"), (hosts(), "b")]
)
async def test_a_host_that_down_missed_brings_nothing_back(running, connect, fake, config, missed):
    cluster = await running(config)
    fake.outage(missed)
    with pytest.raises(ApplyError):
        await cluster.down()
    fake.heal()
    fake.calls.clear()
    other = await anew(connect, fake, config)
    assert "the cluster is down, as it was taken down" in await watched(other)
    with pytest.raises(NotRunningError):
        await other.scale(len(config.provider.worker_ips) or 3)
    assert steps(fake) == []
    await other.up()
    fake.crash("a" if config.provider.head_ip else "worker-0")
    await watched(other)
    assert (await other.status()).ready


@pytest.mark.parametrize("taken_down", [False, True])
async def test_jobs_that_all_ended_are_told_from_a_down_that_was_cut_short(
    running, fake, taken_down
):
    config = ClusterConfig.from_dict({"provider": {"type": "slurm"}, "min_workers": 1})
    cluster = await running(config)
    for node in ("head", "worker-0"):
        fake.preempt(node)
    if taken_down:
        fake.fail(None, "release")
        with pytest.raises(ApplyError):
            await cluster.down()
        fake.heal()
    await watched(cluster)
    assert (await cluster.status()).ready is not taken_down


async def test_force_leaves_a_cordoned_host_to_its_living_cluster(running, connect, fake):
    cluster = await running(pool("abc", workers=2))
    await cluster.drain("worker-1")
    with pytest.raises(ConflictError, match="c: held by the cluster demo"):
        await connect(pool("c", workers=0, name="rival")).up(force=True)
    assert (await places(cluster))["worker-1"] == "c"


@pytest.mark.parametrize("cordoned", "abc")
async def test_a_cordoned_worker_counts_when_scaling_down(running, cordoned):
    cluster = await running(changed(hosts("abc"), min_workers=1, initial_count=3))
    await cluster.drain(cordoned)
    await cluster.scale(2)
    assert len(await node_ids(cluster)) == 2
    await cluster.uncordon(cordoned)
    await cluster.up()
    assert len(await node_ids(cluster)) == 3


async def test_uncordon_with_another_head_in_its_config_changes_nothing(running, connect):
    cluster = await running(hosts("ab"))
    with pytest.raises(NotRunningError, match="the head of cluster demo is h"):
        await connect(hosts("hb", head="a")).uncordon("h")
    await cluster.drain("a")


async def test_a_caller_that_lists_one_free_host_takes_the_whole_cluster_down(
    running, connect, fake
):
    await running(pool("abcd", workers=2))
    await (await anew(connect, fake, pool("d", workers=0))).down()
    assert not any(x.claim or x.pool_notes for x in fake._world.hosts.values())


async def test_a_pools_roster_is_not_changed_without_its_head(running, fake):
    cluster = await running(pool())
    await cluster.drain("worker-0")
    fake.outage("a")
    with pytest.raises(UnreachableError, match="may still run on a"):
        await cluster.uncordon("worker-0")


async def test_an_old_note_with_a_later_clock_does_not_undo_a_down(running, connect, fake):
    cluster = await running(pool("abcd", workers=1))
    notes = fake._world.host("d").pool_notes
    fake._world.host("z").pool_notes["demo"] = attrs.evolve(notes["demo"], switched=2**50)
    fake.outage("a")
    with pytest.raises(ApplyError):
        await cluster.down()
    fake.heal()
    assert "it was taken down" in await watched(await anew(connect, fake, pool("abcdz", workers=1)))
