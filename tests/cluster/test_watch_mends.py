"""Mending depends neither on the caller's files nor on where an image's tag points now."""

import asyncio
import itertools
import shutil

import attrs
import pytest

from raycluster_sdk import ApplyError
from raycluster_sdk.files.scan import Scanner
from tests.support.clusters import changed, counted, hosts, node_ids, steps

pytestmark = pytest.mark.usefixtures("virtual_time")
IN_CONTAINERS = {"docker": {"image": "app:1"}, "update": {"rollback": True}}


@pytest.fixture
def mounted(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "log").write_text("begun")
    (tmp_path / "token").write_text("a-token-of-our-own")
    mounts = {"~/app": str(tmp_path / "app"), "~/.ray/auth_token": str(tmp_path / "token")}
    return hosts(file_mounts=mounts)


def builds(fake):
    return {x.name: x.container.image_id for x in fake._world.nodes() if x.container}


def lose_container(fake, name):
    (node,) = (x for x in fake._world.nodes() if x.name == name and x.container)
    node.stop()
    node.container = None
    return node


@pytest.mark.parametrize("copies_fail", [False, True])
async def test_a_growing_log_holds_up_no_restart(
    running, fake, mounted, tmp_path, monkeypatch, copies_fail
):
    cluster, scan, lines = await running(mounted), Scanner.scan, itertools.count()

    async def scan_after_a_write(*arguments):
        (tmp_path / "app" / "log").write_text(str(next(lines)))
        return await scan(*arguments)

    monkeypatch.setattr(Scanner, "scan", scan_after_a_write)
    if copies_fail:
        fake.fail(None, "files")
    async with cluster.watch(10):
        await asyncio.sleep(200)
        fake.crash("a")
        await asyncio.sleep(45)
    assert len(await node_ids(cluster)) == 3
    assert "files" in steps(fake, "a")


@pytest.mark.parametrize("dead", ["a", "h"])
async def test_missing_sources_hold_up_no_restart_and_cost_no_file(
    running, fake, mounted, tmp_path, dead
):
    cluster = await running(mounted)
    shutil.move(tmp_path / "app", tmp_path / "away")
    shutil.move(tmp_path / "token", tmp_path / "hidden")
    async with cluster.watch(10):
        fake.crash(dead)
        await asyncio.sleep(100)
        assert len(await node_ids(cluster)) == 3
        assert {step.split()[1] for step in steps(fake)} == {"stop", "start"}
        (tmp_path / "away" / "more").touch()
        shutil.move(tmp_path / "away", tmp_path / "app")
        shutil.move(tmp_path / "hidden", tmp_path / "token")
        await asyncio.sleep(100)
    assert not await cluster.plan()


async def test_a_node_that_needs_a_missing_source_waits_for_it(running, fake, mounted, tmp_path):
    cluster = await running(changed(mounted, **IN_CONTAINERS))
    shutil.move(tmp_path / "app", tmp_path / "away")
    async with cluster.watch(10):
        lose_container(fake, "a")
        fake.crash("b")
        await asyncio.sleep(100)
        assert sorted(await node_ids(cluster)) == ["b", "h"]
        shutil.move(tmp_path / "away", tmp_path / "app")
        await asyncio.sleep(100)
    assert not await cluster.plan()


async def test_a_missing_requirements_file_holds_up_no_restart(running, fake, tmp_path):
    (tmp_path / "requirements.txt").write_text("numpy\n")
    cluster = await running(hosts(python_env={"requirements": str(tmp_path / "requirements.txt")}))
    async with cluster.watch(10):
        await asyncio.sleep(5)
        (tmp_path / "requirements.txt").unlink()
        fake.crash("a")
        await asyncio.sleep(100)
    assert len(await node_ids(cluster)) == 3


@pytest.mark.parametrize(("config", "lost"), [(hosts(), "a"), (counted(), "worker-0")])
async def test_a_lost_container_is_made_from_the_build_that_ran_well(running, fake, config, lost):
    cluster = await running(changed(config, **IN_CONTAINERS))
    good = builds(fake)
    fake.publish_image("app:1")
    fake.fail(lost, "start", times=1)
    with pytest.raises(ApplyError) as raised:
        await cluster.up()
    assert lost in raised.value.rolled_back
    node = lose_container(fake, lost)
    if not config.provider.head_ip:
        # There the record is read through the container.
        node.record = None
    async with cluster.watch(10):
        await asyncio.sleep(100)
    assert (builds(fake), len(await node_ids(cluster))) == (good, 3)


@pytest.mark.parametrize("moves", ["the name", "the tag"])
async def test_a_rollback_also_undoes_what_a_cancelled_rollout_did(running, connect, fake, moves):
    new = old = changed(hosts("abc", **IN_CONTAINERS), docker={"worker_image": "worker:1"})
    await running(old)
    good = builds(fake)
    if moves == "the name":
        new = attrs.evolve(old, docker=attrs.evolve(old.docker, worker_image="worker:2"))
    else:
        fake.publish_image("worker:1")
    fake.delay("c", "stop", seconds=1000)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(connect(new).up(), 500)
    assert [builds(fake)[name] == good[name] for name in "abc"] == [False, False, True]
    fake.heal()
    fake.fail("c", "start", times=1)
    with pytest.raises(ApplyError) as raised:
        await connect(new).up()
    assert (sorted(raised.value.rolled_back), builds(fake)) == (list("abc"), good)

    # Once a rollout has run to its end, that is what the next one goes back to.
    await connect(new).up()
    better = builds(fake)
    fake.publish_image(new.docker.worker_image)
    fake.fail("b", "start", times=1)
    with pytest.raises(ApplyError):
        await connect(new).up()
    assert builds(fake) == better != good
