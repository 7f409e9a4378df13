"""Which volumes a plan keeps and which it deletes, on the fake."""

import pytest

from raycluster_sdk import ApplyError
from tests.support.clusters import changed, counted, hosts, kinds


@pytest.fixture
def mounts(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "result").write_bytes(bytes(2000))
    return {"~/app": str(tmp_path / "app")}


@pytest.fixture
async def parked(running, mounts, tmp_path):
    """A cluster whose idle hosts `a` and `b` keep volumes, with a result on `b`."""
    cluster = await running(hosts(docker={"image": "app:1"}, file_mounts=mounts, min_workers=0))
    await cluster.scale(2)
    await cluster.upload(tmp_path / "result", "~/app/result", "b")
    assert (await cluster.scale(0)).deleted == ()
    return cluster


def volumes(deletions):
    return {each.node: each.detail for each in deletions if each.kind == "volume"}


async def test_an_idle_host_has_its_files_when_it_is_needed_again(parked, tmp_path):
    await parked.scale(2)
    await parked.download("~/app/result", tmp_path / "back", "b")
    assert (tmp_path / "back").read_bytes() == bytes(2000)
    assert not await parked.plan()


async def test_an_idle_host_is_not_visited_and_may_be_off(parked, fake):
    fake.outage("a")
    fake.calls.clear()
    assert not (await parked.up()).plan
    assert [node.name for node in (await parked.status()).nodes] == ["h"]
    assert {call.node for call in fake.calls} == {"h"}


async def test_down_finds_idle_hosts_that_its_config_does_not_list(parked, connect):
    result = await connect(hosts("")).down()
    assert volumes(result.deleted) == {"h": "0 B", "a": "0 B", "b": "2 kB"}
    assert not (await connect(parked.config).down()).plan


async def test_down_comes_back_for_an_idle_host_that_was_off(parked, fake, connect):
    fake.outage("b")
    with pytest.raises(ApplyError, match="b"):
        await parked.down()
    fake.heal()
    assert volumes((await connect(hosts("")).down()).deleted) == {"b": "2 kB"}


async def test_an_idle_host_that_leaves_the_config_loses_them(parked):
    plan = await parked.plan(changed(parked.config, provider={"worker_ips": ["a"]}))
    assert kinds(plan) == {"b": "remove"}
    assert "Deletes the volume at ~/app on b: 2 kB" in str(plan)
    assert (await parked.apply(plan)).deleted == plan.deletions
    assert not await parked.plan()
    assert volumes((await parked.down()).deleted).keys() == {"h", "a"}


async def test_an_idle_host_that_is_gone_for_good_can_be_forgotten(parked, fake, connect):
    fake.outage("b")
    cluster = connect(changed(parked.config, provider={"worker_ips": ["a"]}))
    with pytest.raises(ApplyError):
        await cluster.up()
    await cluster.forget("b")
    assert not await cluster.plan()


async def test_a_mistyped_user_costs_no_data(parked, fake):
    fake.outage("opps@b")
    mistyped = changed(parked.config, provider={"worker_ips": ["a", "opps@b"]})
    assert not (await parked.up(mistyped)).plan
    assert volumes((await parked.up(changed(mistyped, provider={"worker_ips": []}))).deleted) == {
        "a": "0 B",
        "b": "2 kB",
    }


async def test_a_removal_that_is_cut_short_still_keeps_them(parked, fake):
    await parked.scale(2)
    fake.fail("b", "save", times=99)
    with pytest.raises(ApplyError):
        await parked.scale(0)
    fake.heal()
    assert (await parked.up()).deleted == ()
    assert not await parked.plan()
    assert volumes((await parked.down()).deleted)["b"] == "2 kB"


async def test_sizes_are_asked_for_only_where_a_volume_goes(running, mounts, fake):
    cluster = await running(counted(file_mounts=mounts))
    plan = await cluster.plan(changed(cluster.config, min_workers=1))
    assert volumes(plan.deletions) == {"worker-1": "0 B"}
    looks = [call.node for call in fake.calls if call.step == "observe"]
    assert sorted(looks) == ["head", "worker-0", "worker-1", "worker-1"]
