"""On a slow link, the nodes are looked at while the lock is still on its way."""

import asyncio

import pytest

from raycluster_sdk import ClusterBusyError, UnreachableError
from tests.support.clusters import eventually, hosts, kinds, node_ids, steps

pytestmark = pytest.mark.usefixtures("virtual_time")


def looks(fake):
    return sum((call.node, call.step) == ("a", "observe") for call in fake.calls)


async def waiting_for_the_lock(fake, call):
    fake.delay("h", "hold", seconds=60, times=1)
    task = asyncio.create_task(call)
    await eventually(lambda: looks(fake), 5)
    await asyncio.sleep(1)
    return task


async def test_a_quick_lock_needs_one_look(running, fake):
    await (await running(hosts())).up()
    assert looks(fake) == 1


async def test_an_early_look_is_confirmed_once_and_nothing_changes_before_the_lock(running, fake):
    cluster = await running(hosts())
    change = await waiting_for_the_lock(fake, cluster.up(hosts(hooks={"post_start": ["true"]})))
    assert {call.step for call in fake.calls} == {"hold", "observe"}
    assert looks(fake) == 1
    assert kinds((await change).plan) == dict.fromkeys("hab", "hook")
    assert looks(fake) == 2


async def test_what_the_last_holder_did_meanwhile_is_not_done_again(running, connect, fake):
    cluster, new = await running(hosts()), hosts("abc", env={"A": "1"})
    late = await waiting_for_the_lock(fake, cluster.up(new))
    other = connect(new)
    await other.up()
    started = await node_ids(other)
    assert not late.done()
    assert not (await late).plan
    assert await node_ids(other) == started


async def test_a_change_made_meanwhile_is_seen_by_a_caller_who_had_none(running, connect, fake):
    late = await waiting_for_the_lock(fake, (await running(hosts())).up())
    await connect(hosts("abc")).up()
    assert kinds((await late).plan) == {"c": "remove"}


async def test_a_node_that_died_meanwhile_is_started(running, fake):
    late = await waiting_for_the_lock(fake, (await running(hosts())).up())
    fake.crash("b")
    assert kinds((await late).plan) == {"b": "restart"}


async def test_an_early_look_gives_no_right_to_a_lock_that_is_busy(running, connect, fake):
    cluster = await running(hosts())
    impatient = hosts("a", update={"lock_timeout_s": 0})
    late = await waiting_for_the_lock(fake, cluster.up(impatient))
    fake.delay("h", "on_ready", seconds=600)
    holder = asyncio.create_task(connect(hosts(hooks={"on_ready": ["true"]})).up())
    with pytest.raises(ClusterBusyError):
        await late
    await holder
    assert steps(fake) == ["h on_ready"]


async def test_a_silent_head_is_waited_for_once(running, fake, virtual_time):
    cluster = await running(hosts())
    fake.delay("h", "hold", seconds=1000)
    with pytest.raises(UnreachableError, match="taking the lock"):
        await cluster.up()
    assert [call.step for call in fake.calls].count("hold") == 1


async def test_a_caller_who_gives_up_leaves_no_lock_and_no_task(running, connect, fake):
    cluster = await running(hosts())
    before = asyncio.all_tasks()
    late = await waiting_for_the_lock(fake, cluster.up())
    late.cancel()
    await asyncio.wait([late])
    assert asyncio.all_tasks() == before
    assert not (await connect(hosts(update={"lock_timeout_s": 0})).up()).plan
