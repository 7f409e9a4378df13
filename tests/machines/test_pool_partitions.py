"""A pool's cluster on real hosts that are hidden from the caller, but not from each other."""

import asyncio

import pytest

from raycluster_sdk import ApplyError, ConflictError, UnreachableError
from raycluster_sdk.events import Notice
from tests.support.clusters import eventually, node_ids
from tests.support.pool import claimed, heads, pool_config, pool_files
from tests.support.rack import Rack
from tests.support.real import leftovers, raylets

pytestmark = [pytest.mark.slow, pytest.mark.ray, pytest.mark.sshd, pytest.mark.timeout(600)]


@pytest.fixture
def five():
    with Rack(5) as rack:
        yield rack


def has_said(events, words):
    return lambda: any(isinstance(x, Notice) and words in x.message for x in events)


async def test_one_head_whichever_hosts_are_hidden_and_down_stays_down(five, client):
    config = pool_config(five, 3, auth={"connect_timeout_s": 3}, update={"lock_timeout_s": 60})
    events, ips = [], [host.ip for host in five]
    cluster = client(config, on_event=events.append)
    await cluster.up()
    job, before = await cluster.submit("sleep 1000"), await node_ids(cluster)

    async with cluster.watch(1):
        await asyncio.sleep(2)
        for host in five[:3]:
            host.hide()
        await eventually(has_said(events, "forget('head')"), 120)
        with pytest.raises(UnreachableError, match=f"may still run on {ips[0]}"):
            await client(config).up(force=True)
        assert (heads(five), claimed(five)) == (ips[:1], ips[:4])
        for host in five[:3]:
            host.show()
        assert await node_ids(cluster) == before
        assert not (await job.status()).is_terminal
        five[3].run("pkill -9 -x raylet")
        await eventually(lambda: not raylets(five[3]))

        async def is_mended():
            return (await node_ids(cluster)).get("worker-2") not in (None, before["worker-2"])

        await eventually(is_mended, 120)

    # The user is wrong about the head, whose job must outlast that.
    five[0].hide()
    other = client(config)
    await other.forget("head")
    await other.up()
    five[0].show()
    assert heads(five) == [ips[0], ips[4]]
    with pytest.raises(ConflictError, match="second head, which has work"):
        await other.up()
    await other.up(force=True)
    assert (heads(five), claimed(five), leftovers(five[0])) == (ips[4:], ips[1:], [])

    five[4].hide()
    with pytest.raises(ApplyError, match="failed on head"):
        await client(config).down()
    five[4].show()
    events.clear()
    async with cluster.watch(1):
        await eventually(has_said(events, "it was taken down"), 60)
    assert claimed(five) == ips[4:]
    await cluster.down()
    assert (heads(five), pool_files(five)) == ([], [])
