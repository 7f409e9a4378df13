import asyncio
import math

import pytest

from raycluster_sdk import ConfigError, DeadlineError
from tests.autoscale.tools import until
from tests.support.clusters import counted, hosts


@pytest.mark.parametrize("resources", [None, {"CPU": 12}])
async def test_it_waits_for_a_cluster_that_is_not_up_yet(resources, connect, fake):
    waiting = asyncio.create_task(connect(hosts()).wait_for(resources=resources))
    await until(lambda: fake.calls)
    assert not waiting.done()
    await connect(hosts()).up()
    status = await waiting
    assert (status.ready, status.resources) == (True, {"CPU": 12})


async def test_it_sees_a_scale_by_the_same_client(running):
    cluster = await running(counted(0, max_workers=2))
    status, _ = await asyncio.gather(cluster.wait_for(resources={"CPU": 9}), cluster.scale(2))
    assert status.resources == {"CPU": 12}


async def test_the_deadline_names_what_is_short_and_only_ray_was_asked(running, fake):
    cluster = await running(hosts())
    with pytest.raises(DeadlineError, match=r"demo lacks GPU \(it has 0 of 2\)$"):
        await cluster.wait_for(resources={"CPU": 12, "GPU": 2}, timeout=0.5)
    assert {call.node for call in fake.calls} == {"h"}


async def test_the_default_deadline_names_who_is_not_ready(running, fake):
    cluster = await running(hosts(update={"ready_timeout_s": 0.5}))
    fake.crash("a")
    fake.outage("b")
    with pytest.raises(TimeoutError, match=r"0.5 s.* a \(stopped\), b \(unreachable\)"):
        await cluster.wait_for()


async def test_it_rides_out_a_dropped_link(running, fake):
    cluster = await running(hosts())
    fake.outage("h")
    with pytest.raises(DeadlineError, match="cannot reach h"):
        await cluster.wait_for(resources={"CPU": 1}, timeout=0.3)
    asyncio.get_running_loop().call_later(0.05, fake.heal)
    assert (await cluster.wait_for(resources={"CPU": 1})).ready


async def test_it_rides_out_a_head_that_cannot_be_read(running, fake):
    cluster = await running(hosts())
    fake.fail("h", "observe", times=3)
    assert (await cluster.wait_for(resources={"CPU": 1})).ready


@pytest.mark.parametrize(
    "given",
    [
        *({"resources": bad} for bad in (4, ["CPU"], {"CPU": "4"}, {"CPU": math.nan}, {1: 1})),
        *({"timeout": bad} for bad in ("5", -1, math.nan)),
    ],
)
async def test_bad_input(given, connect):
    with pytest.raises(ConfigError, match=f"{next(iter(given))} must"):
        await connect(hosts()).wait_for(**given)
