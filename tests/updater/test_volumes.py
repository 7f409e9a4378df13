"""Which volumes a plan keeps and which it deletes, on the fake."""

import pytest

from raycluster_sdk import ApplyError, FakeProvider, blocking, run_job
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
    result = await cluster.scale(0)
    assert (sizes(result.kept), result.deleted) == ({"b": 2000}, ())
    return cluster


def sizes(kept):
    return {each.node: each.size for each in kept}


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
    assert (sizes(result.kept), result.deleted) == ({"b": 2000}, ())
    assert not (await connect(parked.config).down()).plan
    assert volumes((await connect(hosts("")).down(volumes=True)).deleted) == {"b": "2 kB"}
    assert (await connect(parked.config).down(volumes=True)).deleted == ()


@pytest.mark.parametrize("was_down", [False, True])
async def test_down_comes_back_for_a_host_that_was_off(parked, fake, connect, was_down):
    if was_down:
        await parked.down()
    fake.outage("b")
    with pytest.raises(ApplyError, match="b"):
        await parked.down(volumes=True)
    fake.heal()
    assert volumes((await connect(hosts("")).down(volumes=True)).deleted)["b"] == "2 kB"


async def test_a_host_that_leaves_the_config_keeps_what_is_not_ours(parked, connect):
    plan = await parked.plan(changed(parked.config, provider={"worker_ips": []}))
    assert (kinds(plan), plan.deletions) == ({"a": "remove", "b": "remove"}, ())
    assert "Keeps files from ~/app on a, b: any that we did not put there" in str(plan)
    result = await parked.apply(plan)
    assert "Kept files from ~/app on b, in the volume b-" in str(result)
    assert sizes(result.kept) == {"b": 2000}
    assert not await parked.plan()
    # Only the old head has heard of that host.
    await parked.up(changed(parked.config, provider={"head_ip": "n"}), force=True)
    await parked.down()
    assert volumes((await connect(hosts("", "n")).down(volumes=True)).deleted) == {"b": "2 kB"}


async def test_a_host_that_serves_another_cluster_of_that_name_is_spared(parked, connect):
    await parked.up(changed(parked.config, provider={"worker_ips": []}))
    other = connect(changed(parked.config, provider={"head_ip": "b", "worker_ips": []}))
    await other.up()
    assert "b" not in volumes((await parked.down(volumes=True)).deleted)
    assert sizes((await other.down()).kept) == {"b": 2000}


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
    assert sizes((await parked.up(changed(mistyped, provider={"worker_ips": []}))).kept) == {
        "b": 2000
    }


async def test_a_removal_that_is_cut_short_still_keeps_them(parked, fake):
    await parked.scale(2)
    fake.fail("b", "save", times=99)
    with pytest.raises(ApplyError):
        await parked.scale(0)
    fake.heal()
    assert (await parked.up()).deleted == ()
    assert not await parked.plan()
    assert sizes((await parked.down()).kept) == {"b": 2000}


@pytest.mark.parametrize("provider", [{}, {"type": "pool", "hosts": ["x", "y", "z"]}])
@pytest.mark.parametrize("folder", ["~/app", "~/ray_results"])
async def test_results_outlast_their_node(running, mounts, tmp_path, provider, folder):
    cluster = await running(changed(counted(1, file_mounts=mounts), provider=provider))
    for node in ("head", "worker-0"):
        await cluster.upload(tmp_path / "result", f"{folder}/result", node)
    result = await cluster.up(changed(cluster.config, min_workers=0))
    assert [(each.node, each.target) for each in result.kept] == [("worker-0", folder)]
    assert not await cluster.plan()
    assert sizes((await cluster.down()).kept) == {"head": 2000}
    assert not (await cluster.down()).plan
    deleted = (await cluster.down(volumes=True)).deleted
    assert volumes(deleted) == {"head": "2 kB", "worker-0": "2 kB"}


async def test_what_a_pools_node_kept_names_its_host(running, mounts, tmp_path):
    pool = {"type": "pool", "hosts": list("pqr")}
    cluster = await running(changed(counted(1, file_mounts=mounts), provider=pool))
    await cluster.upload(tmp_path / "result", "~/app/result", "worker-0")
    result = await cluster.down()
    assert [(each.node, each.machine) for each in result.kept] == [("worker-0", "q")]
    assert "Kept files from ~/app on worker-0 (q), in the volume" in str(result)


async def test_run_job_tells_what_it_kept(running, fake, mounts, tmp_path):
    cluster = await running(counted(0, file_mounts=mounts))
    await cluster.upload(tmp_path / "result", "~/app/result")
    await cluster.down()
    fake.on_job("train")
    assert sizes((await run_job(cluster.config, "train", provider=fake)).kept) == {"head": 2000}


def test_down_with_volumes_without_await(mounts, tmp_path):
    with blocking.Cluster(counted(0, file_mounts=mounts), provider=FakeProvider()) as cluster:
        cluster.up()
        cluster.upload(tmp_path / "result", "~/app/result")
        result = cluster.down(volumes=True)
    assert result.kept == ()
    assert "Deleted the volume at ~/app on head: 2 kB" in str(result)
