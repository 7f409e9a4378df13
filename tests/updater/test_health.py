"""Rollouts that wait for Serve and for `hooks.health_check`."""

import asyncio

import pytest

from raycluster_sdk import ApplyError, DeadlineError
from raycluster_sdk.events import Notice, StepStarted
from tests.support.clusters import changed, counted, eventually, kinds, steps

NEW = {"worker_image": "app:2"}


def replicas(fake):
    ray = fake._running("head", None).ray
    ray.settle()
    return ray.applications["model"].deployment("model").running


async def test_each_batch_waits_for_the_replicas_of_the_last(running, fake):
    seen = []

    def note(event):
        if isinstance(event, StepStarted) and event.step == "drain":
            seen.append(replicas(fake))

    cluster = await running(counted(), on_event=note)
    fake.deploy("model", 2, load_seconds=0.5)
    await cluster.up(changed(counted(), docker=NEW))
    assert (seen, replicas(fake)) == ([2, 2], 2)


async def test_a_rollout_that_was_cut_short_still_waits_when_it_goes_on(running, fake):
    events = []
    cluster = await running(counted(), on_event=events.append)
    fake.deploy("model", 2, load_seconds=1)
    change = asyncio.create_task(cluster.up(changed(counted(), docker=NEW)))
    await eventually(lambda: any(isinstance(each, Notice) for each in events), 5)
    change.cancel()
    await asyncio.wait([change])
    change = asyncio.create_task(cluster.up())
    await eventually(lambda: "worker-1 drain" in steps(fake), 5)
    assert replicas(fake) >= 1
    await change


@pytest.mark.parametrize("keys", [{}, {"min_ready": 0}])
async def test_replicas_that_do_not_return_halt_the_rollout(running, fake, keys):
    config = counted(update={"health_timeout_s": 0.1, **keys})
    cluster = await running(config)
    fake.deploy("model", 2, load_seconds=1000)
    with pytest.raises(ApplyError, match="model/model runs 1 of 2 replicas") as raised:
        await cluster.up(changed(config, docker=NEW))
    assert isinstance(raised.value.failed["worker-0"], DeadlineError)
    assert (raised.value.skipped, steps(fake, "worker-1")) == (("worker-1",), ["pull"])


async def test_an_application_that_was_short_before_holds_nothing_up(running, fake):
    config = counted(update={"health_timeout_s": 5})
    cluster = await running(config)
    fake.deploy("model", 5)
    assert len((await cluster.up(changed(config, docker=NEW))).succeeded) == 2


async def test_shrinking_does_not_wait_for_replicas_that_no_longer_fit(running, fake):
    cluster = await running(counted(0, initial_count=3, update={"health_timeout_s": 5}))
    fake.deploy("model", 3)
    await cluster.scale(1)
    assert replicas(fake) == 1


async def test_the_hook_is_tried_again_until_it_passes_and_restarts_nothing(running, fake):
    cluster = await running(counted())
    config = counted(hooks={"health_check": ["probe"]})
    assert not await cluster.plan(config)
    fake.fail("head", "health_check")
    await cluster.up(changed(config, docker=NEW))
    order = [each for each in steps(fake) if each.endswith(("start", "health_check"))]
    check = "head health_check"
    assert order == ["worker-0 start", check, check, "worker-1 start", check]


async def test_a_failing_hook_rolls_back_with_its_output_and_no_secret(running, fake):
    update = {"health_timeout_s": 0.1, "rollback": True}
    config = counted(hooks={"health_check": ["probe"]}, update=update, env={"KEY": "s3cr3t-value"})
    cluster = await running(config)
    fake.on_command("probe", exit_code=7, stderr="refused s3cr3t-value")
    with pytest.raises(ApplyError, match=r"status 7: probe\n  \| refused <hidden>") as raised:
        await cluster.up(changed(config, docker=NEW))
    assert raised.value.rolled_back == ("worker-0",)
    assert not await cluster.plan(config)


@pytest.fixture
async def halted(running, fake):
    """A rollout that has ended after its first worker, since the hook fails."""
    config = counted(hooks={"health_check": ["probe"]}, update={"health_timeout_s": 0.05})
    cluster = await running(config)
    fake.on_command("probe", exit_code=1)
    with pytest.raises(ApplyError):
        await cluster.up(changed(config, docker=NEW))
    fake.calls.clear()
    return cluster


async def test_calling_up_again_does_not_get_past_the_hook(halted, fake):
    with pytest.raises(ApplyError, match="Mend the cause"):
        await halted.up()
    assert "worker-1 stop" not in steps(fake)
    fake.on_command("probe")
    assert kinds((await halted.up()).plan) == {"worker-0": "hook", "worker-1": "replace"}
    assert not await halted.plan()


async def test_force_does_not_get_past_the_hook_either(halted, fake):
    with pytest.raises(ApplyError) as raised:
        await halted.up(force=True)
    assert list(raised.value.failed) == ["worker-0"]
    assert "worker-1 stop" not in steps(fake)


async def test_a_correction_begins_with_the_worker_that_failed(running, fake):
    config = counted(update={"health_timeout_s": 0.1})
    cluster = await running(config)
    fake.deploy("model", 2, load_seconds=1000)
    with pytest.raises(ApplyError):
        await cluster.up(restart=["worker-1"])
    fake.deploy("model", 2)
    fake.calls.clear()
    await cluster.up(changed(config, docker=NEW), force=True)
    assert [each for each in steps(fake) if "stop" in each] == ["worker-1 stop", "worker-0 stop"]
    assert not await cluster.plan()


async def halted_at_a_drain(running, fake, name):
    """A rollout of both workers is left to do, and Ray is draining one."""
    config = counted(update={"drain_timeout_s": 0.05, "on_drain_timeout": "halt"})
    cluster = await running(config)
    fake.place_work(name, "actor", seconds=0.5)
    with pytest.raises(ApplyError, match="Nothing was killed"):
        await cluster.up(restart=[name])
    fake.calls.clear()
    return cluster, changed(counted(), docker=NEW, hooks={"health_check": ["probe"]})


async def test_a_worker_that_left_after_a_halt_is_healthy_before_the_next_goes(running, fake):
    cluster, new = await halted_at_a_drain(running, fake, "worker-1")

    async def has_left():
        return (await cluster.status()).nodes[2].state == "stopped"

    await eventually(has_left, 5)
    await cluster.up(new)
    order = ["worker-1 start", "head health_check", "worker-0 stop"]
    assert [each for each in steps(fake) if each in order][:3] == order


async def test_a_worker_that_is_still_draining_goes_first(running, fake):
    cluster, new = await halted_at_a_drain(running, fake, "worker-1")
    await cluster.up(new)
    assert steps(fake).index("worker-1 start") < steps(fake).index("worker-0 stop")
