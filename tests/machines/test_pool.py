"""Claims and races on real hosts, without Ray."""

import asyncio
import runpy
from pathlib import Path

import pytest

from raycluster_sdk import (
    ApplyError,
    ClusterBusyError,
    ConflictError,
    NodeCondition,
    UnreachableError,
)
from raycluster_sdk.events import Output
from raycluster_sdk.testing import check_source
from raycluster_sdk.updater.decide.resolve import Layout
from tests.support.clusters import changed, eventually, reasons
from tests.support.pool import CLAIM, claimed, pool_config, pool_files

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


async def held(cluster):
    return {node.name: node.machine for node in (await cluster.status()).nodes if node.machine}


def as_another_user(rack, config):
    for host in rack:
        host.run(
            "useradd -m -p '*' -s /bin/bash ann; cp -r ~ops/.ssh ~ann; chown -R ann ~ann", "root"
        )
    return changed(config, auth={"ssh_user": "ann"})


@pytest.mark.slow
async def test_the_pool_and_the_example_pass_the_kit(rack, client, tmp_path):
    config = pool_config(rack)
    async with client(config) as cluster:
        (await check_source(cluster.provider._source, config)).raise_for_failures()
    assert claimed(rack) == []
    bookings = runpy.run_path(str(EXAMPLES / "custom_source.py"))["Bookings"]
    custom = changed(config, provider={"type": "custom", "hosts": []})
    source = bookings(tmp_path, [host.ip for host in rack])
    (await check_source(source, custom)).raise_for_failures()


@pytest.mark.parametrize("rounds", [1, pytest.param(5, marks=pytest.mark.slow)])
async def test_of_racing_clusters_one_gets_all_that_it_needs_and_the_rest_nothing(
    rack, hold, rounds
):
    for round_ in range(rounds):
        configs = [
            pool_config(rack, 2, order=order, cluster_name=f"c{round_}-{index}")
            for index, order in enumerate(((0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)))
        ]
        outcomes = await asyncio.gather(
            *(hold(each, "head", "worker-0", "worker-1") for each in configs),
            return_exceptions=True,
        )
        (winner,) = [each for each in outcomes if not isinstance(each, ConflictError)]
        assert sorted((await held(winner)).values()) == claimed(rack)
        assert len(claimed(rack)) == 3
        await winner.down()
        assert claimed(rack) == []


async def test_a_shortage_names_the_holders_and_force_takes_only_what_is_abandoned(
    rack, client, hold
):
    ours = pool_config(rack, 1, setup_commands=["false"])
    theirs = as_another_user(rack, pool_config(rack, 2))
    other = await hold(theirs, "head", "worker-0", "worker-1")
    cluster, locked = client(ours), asyncio.Event()
    changing = asyncio.create_task(other.provider.hold(Layout(theirs).spec("head"), "", locked.set))
    await locked.wait()
    holder = rf"{rack[0].ip}: held by the cluster {rack.cluster_name} of ann \(.+@.+\) since 20"
    with pytest.raises(ConflictError, match=rf"too few hosts are free \(1 of the 2.*{holder}"):
        await cluster.up(force=True)
    # It has our cluster's name, but is another user's.
    await cluster.down()
    assert len(claimed(rack)) == 3
    changing.cancel()
    await asyncio.wait([changing])

    plan = await cluster.plan()
    assert [(x.forceable, "abandoned" in x.message) for x in plan.conflicts] == [(True, True)]
    with pytest.raises(ConflictError, match="force=True goes ahead"):
        await cluster.up()
    with pytest.raises(ApplyError, match="setup failed"):
        await cluster.up(force=True)
    assert await held(cluster) == {"head": rack[3].ip, "worker-0": rack[0].ip}
    assert set((await held(other)).values()) >= {rack[1].ip, rack[2].ip}
    assert "taken over" in reasons(await other.plan(), "head")[0]
    await other.down()
    assert claimed(rack) == [rack[0].ip, rack[3].ip]


@pytest.mark.slow
async def test_a_caller_may_wait_and_holds_nothing_meanwhile(rack, client, hold):
    other = await hold(pool_config(rack, 2, cluster_name="other"), "head", "worker-0", "worker-1")
    events = []
    config = pool_config(rack, 1, setup_commands=["false"], update={"acquire_timeout_s": 100})
    cluster = client(config, on_event=events.append)
    waiting = asyncio.create_task(cluster.up())
    await eventually(lambda: any(isinstance(x, Output) and "other" in x.line for x in events))
    assert len(claimed(rack)) == 3
    await other.down()
    with pytest.raises(ApplyError, match="setup failed"):
        await waiting
    assert len(await held(cluster)) == 2


@pytest.mark.slow
async def test_groups_take_their_own_hosts_and_a_dropped_host_is_given_back(rack, client, hold):
    hosts = [{"host": rack[0].ip, "group": "gpu"}, rack[1].ip, rack[2].ip, rack[3].ip]
    rack[3].run(f"mkdir -m 777 {Path(CLAIM).parent}; printf 'x\\n\\033{{\\n' >{CLAIM}", "root")
    groups = {"gpu": {"min_workers": 1}}
    config = changed(pool_config(rack, 0, worker_groups=groups), provider={"hosts": hosts})
    cluster = await hold(config, "head", "gpu-0")
    assert await held(cluster) == {"head": rack[1].ip, "gpu-0": rack[0].ip}
    assert "cannot be read" in str(await cluster.plan(changed(config, min_workers=2)))
    moved = changed(config, provider={"hosts": [hosts[1], {"host": rack[2].ip, "group": "gpu"}]})
    assert "no longer offers it" in reasons(await cluster.plan(moved), "gpu-0")[-1]
    await client(moved).down()
    assert claimed(rack) == [rack[3].ip]


@pytest.mark.slow
async def test_a_held_host_that_is_down_counts_as_there_and_a_free_one_is_passed_over(
    rack, client, hold
):
    config = pool_config(rack, 1)
    rack[0].run("kill $(cat /run/sshd.pid)", "root")
    await hold(config, "head", "worker-0")
    rack[2].run("kill $(cat /run/sshd.pid)", "root")
    cluster = client(config)
    worker = (await cluster.status()).nodes[1]
    assert (worker.name, worker.state) == ("worker-0", NodeCondition.UNREACHABLE)
    with pytest.raises(ApplyError) as caught:
        await cluster.down()
    assert isinstance(caught.value.failed["worker-0"], UnreachableError)
    rack[2].reboot()
    await cluster.down()
    assert claimed(rack) == []


async def test_a_full_host_is_passed_over_and_the_lock_is_on_every_host(rack, client, hold):
    fill = "mount -t tmpfs -o size=64k,mode=1777 full {0}; cat /dev/zero >{0}/all; :"
    rack[0].run(fill.format("/var/tmp"), "root")
    config = pool_config(rack, 1, update={"lock_timeout_s": 0})
    cluster, locked = await hold(config, "head", "worker-0"), asyncio.Event()
    assert claimed(rack) == [rack[1].ip, rack[2].ip]
    head = Layout(config).spec("head")
    changing = asyncio.create_task(cluster.provider.hold(head, "the first caller", locked.set))
    await locked.wait()
    stranger = client(changed(config, provider={"hosts": [rack[3].ip]}))
    with pytest.raises(ClusterBusyError, match="the first caller"):
        await stranger.down()
    changing.cancel()
    await asyncio.wait([changing])
    # The note on its one host leads it to the others.
    await client(changed(stranger.config, update={"lock_timeout_s": 30})).down()
    assert pool_files(rack) == []
