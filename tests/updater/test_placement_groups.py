"""A rollout interrupts a placement group once."""

import pytest

from raycluster_sdk.node.steps import Drain
from tests.support.clusters import hosts
from tests.support.drivers import intercept


def batches(plan):
    return ["".join(stage.nodes) for stage in plan.stages if stage.rolling]


@pytest.mark.parametrize(
    ("groups", "size", "expected"),
    [
        (["ac"], 1, ["b", "d", "e", "ac"]),
        (["ab", "bc"], 1, ["d", "e", "abc"]),
        (["ha", "hb"], 1, ["c", "d", "e", "a", "b"]),
        (["ab", "de"], 3, ["cab", "de"]),
    ],
)
async def test_its_workers_go_in_one_batch_after_the_others(running, fake, groups, size, expected):
    cluster = await running(hosts("abcde", update={"batch_size": size}))
    for group in groups:
        fake.place_group(group)
    plan = await cluster.plan(restart=list("abcde"))
    assert batches(plan) == expected
    assert ("share a placement group" in str(plan)) == any(len(x) > size for x in expected)


async def test_a_worker_that_leaves_goes_with_its_group(running, fake, virtual_time):
    cluster = await running(hosts("abc"))
    fake.place_group("ac")
    config = hosts("ab", worker_setup_commands=["new"])
    assert batches(await cluster.plan(config)) == ["b", "ac"]
    result = await cluster.up(config, force=True)
    assert sorted(result.drain_timeouts) == ["a", "c"]
    assert not await cluster.plan()


async def test_no_batch_takes_all_the_replicas_of_an_application(running, fake):
    cluster = await running(hosts())
    fake.deploy("shop", 2)
    fake.place_group("ab")
    assert batches(await cluster.plan(restart=["a", "b"])) == ["a", "b"]


@pytest.mark.parametrize(("force", "least", "most"), [(False, 10**7, 10**8), (True, 301, 400)])
async def test_rays_deadline_does_not_come_before_our_own(
    running, fake, virtual_time, force, least, most
):
    """Ray Train ends its workers at that deadline."""
    cluster, deadlines = await running(hosts()), []

    async def note(perform, node, step, *args, **options):
        deadlines.extend([step.seconds] if isinstance(step, Drain) else [])
        return await perform(step, *args, **options)

    intercept(fake, perform=note)
    fake.place_group("ab", seconds=5)
    await cluster.up(restart=["a", "b"], force=force)
    assert [least < each < most for each in deadlines] == [True, True]
