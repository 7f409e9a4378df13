import asyncio
import os

import pytest

from raycluster_sdk import ClusterBusyError, LockLostError, UnreachableError
from tests.support.clusters import eventually, hosts, steps

IMPATIENT = {"update": {"lock_timeout_s": 0}}


async def stuck_at(fake, node, step, call):
    fake.delay(node, step, seconds=1000, times=1)
    task = asyncio.create_task(call)
    await eventually(lambda: f"{node} {step}" in steps(fake), 5)
    return task


async def test_a_second_caller_is_told_who_holds_the_lock_but_may_look(connect, fake):
    first = await stuck_at(fake, "a", "start", connect(hosts()).up())
    second = connect(hosts(**IMPATIENT))
    for call in (second.up, second.down):
        with pytest.raises(ClusterBusyError, match=rf"pid {os.getpid()}, up since"):
            await call()
    assert await second.plan()
    assert not (await second.status()).ready
    first.cancel()
    await asyncio.wait([first])
    await second.up()


async def test_callers_take_turns(connect, fake):
    fake.delay("h", "start", seconds=0.05)
    results = await asyncio.gather(*(connect(hosts()).up() for _ in range(3)))
    assert sorted(len(result.plan.actions) for result in results) == [0, 0, 3]


@pytest.mark.parametrize("head", ["h", "x", "y"])
async def test_the_lock_holds_while_the_head_moves(running, connect, fake, head):
    await running(hosts())
    moving = await stuck_at(fake, "a", "start", connect(hosts(head="x")).up())
    with pytest.raises(ClusterBusyError):
        await connect(hosts(head=head, **IMPATIENT)).up()
    moving.cancel()
    await asyncio.wait([moving])


async def test_a_holder_that_loses_the_lock_stops(running, fake):
    cluster = await running(hosts())
    change = await stuck_at(fake, "a", "setup", cluster.up(hosts(worker_setup_commands=["make"])))
    fake.outage("h")
    with pytest.raises(LockLostError, match="the lock on h was lost"):
        await change
    assert steps(fake) == ["a stop", "a setup"]


async def test_down_never_goes_without_the_lock_of_a_head_that_answers(connect, fake):
    first = await stuck_at(fake, "a", "start", connect(hosts()).up())
    fake.fail("h", "hold", error=UnreachableError("h", "a hiccup"))
    with pytest.raises(ClusterBusyError):
        await connect(hosts(**IMPATIENT)).down()
    first.cancel()
    await asyncio.wait([first])


async def test_a_lock_that_did_not_answer_in_time_does_not_count_as_held(
    connect, fake, virtual_time
):
    first = await stuck_at(fake, "a", "start", connect(hosts()).up())
    fake.delay("h", "hold", seconds=1000, times=1)
    with pytest.raises(ClusterBusyError):
        await connect(hosts(**IMPATIENT)).down()
    first.cancel()
    await asyncio.wait([first])
