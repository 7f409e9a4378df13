"""`shared_storage` in configs, and its proof on the fake."""

import pytest

from raycluster_sdk import ApplyError, ClusterConfig, ConfigError
from tests.support.clusters import changed, counted, hosts, kinds, node_ids, steps

FOLDER = "/mnt/team/ray"


def asked(fake):
    return sorted(call.node for call in fake.calls if call.step == "storage")


def storage(report):
    return {each.node: each for each in report.findings if each.subject == "storage"}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"shared_storage": "results"}, "full path"),
        ({"shared_storage": "~/results"}, "full path"),
        ({"shared_storage": "nas:/export"}, "full path"),
        ({"shared_storage": "//"}, "below /"),
        ({"shared_storage": "file:///mnt/ray"}, "path alone"),
        ({"shared_storage": "/scratch/$USER/ray"}, "nothing is substituted"),
        ({"shared_storage": "/mnt/ray\n"}, "line break"),
        ({"shared_storage": "/" + "a" * 5000}, "at most"),
        ({"shared_storage": [FOLDER]}, "shared_storage"),
        ({"shared_storage": FOLDER, "env": {"RAY_SHARED_STORAGE": "/x"}}, "keep one"),
        ({"shared_storage": FOLDER, "file_mounts": {f"{FOLDER}/code": "."}}, "overlaps"),
        ({"shared_storage": FOLDER, "head": {"file_mounts": {"/mnt/team/": "."}}}, "overlaps"),
        ({"shared_storage": FOLDER, "cluster_synced_files": [FOLDER]}, "overlaps"),
        ({"shared_storage": FOLDER, "head": 3, "env": 4, "cluster_synced_files": 5}, "head"),
    ],
)
def test_a_slip_is_named(keys, said):
    with pytest.raises(ConfigError, match=said):
        counted(**keys)


def test_a_local_cluster_takes_any_path(tmp_path, monkeypatch, home):
    monkeypatch.chdir(tmp_path)
    given = ("runs", tmp_path / "runs", "~/runs", "s3://b/runs")
    found = [ClusterConfig.local(shared_storage=each).shared_storage for each in given]
    assert found == [f"{tmp_path}/runs", f"{tmp_path}/runs", f"{home}/runs", "s3://b/runs"]


async def test_a_uri_is_not_tested_and_its_secrets_are_not_shown(running, fake):
    cluster = await running(hosts())
    config = hosts(shared_storage="s3://me:hunter%2Ftwo@bucket/ray?sig=signed123&region=north")
    plan = await cluster.plan(config)
    shown = f"{config!r} {plan} {plan.to_json()}"
    assert "bucket/ray" in shown
    assert "hunter" not in shown
    assert "signed123" not in shown
    await cluster.up(config)
    assert (asked(fake), storage(await cluster.check())) == ([], {})


@pytest.mark.parametrize(("config", "kind"), [(hosts(), "restart"), (counted(), "replace")])
async def test_it_is_proven_once_and_an_unchanged_up_asks_nothing(running, fake, config, kind):
    cluster = await running(config)
    result = await cluster.up(changed(config, shared_storage=FOLDER))
    assert set(kinds(result.plan).values()) == {kind}
    assert asked(fake) == (["a", "b", "h"] if kind == "restart" else ["head", "worker-0"])
    fake.calls.clear()
    assert not (await cluster.up(changed(config, shared_storage=f"{FOLDER}/"))).plan
    assert asked(fake) == []


@pytest.mark.parametrize("setup", [[], ["pip install new"]])
async def test_a_folder_that_is_not_shared_is_refused_before_anything_stops(running, fake, setup):
    cluster = await running(hosts("abc"))
    before = await node_ids(cluster)
    fake.unshare("a")
    fake.unshare("c")
    config = hosts("abc", shared_storage=FOLDER, setup_commands=setup)
    with pytest.raises(ApplyError, match="is not the folder that h has") as raised:
        await cluster.up(config, force=True)
    assert sorted(raised.value.failed) == ["a", "c"]
    assert await node_ids(cluster) == before
    assert cluster.config.shared_storage is None
    fake.heal()
    assert not (await cluster.up(config)).failed


async def test_check_names_the_host(connect, fake):
    cluster = connect(hosts(shared_storage=FOLDER))
    assert [each.ok and each.checked for each in storage(await cluster.check()).values()] == [
        True
    ] * 3
    fake.unshare("b")
    found = storage(await cluster.check())
    assert {name: each.ok for name, each in found.items()} == {"h": True, "a": True, "b": False}


async def test_a_new_hosts_commands_may_mount_the_folder_first(connect, fake):
    cluster = connect(hosts(shared_storage=FOLDER, setup_commands=["mount it"]))
    fake.unshare("b")
    finding = storage(await cluster.check())["b"]
    assert (finding.ok, finding.checked) == (True, False)
    fake.calls.clear()
    with pytest.raises(ApplyError) as raised:
        await cluster.up()
    assert list(raised.value.failed) == ["b"]
    assert steps(fake, "a") == ["setup", "storage", "start"]
    assert steps(fake, "b") == ["setup", "storage"]


async def test_a_worker_that_joins_later_is_tested(running, fake):
    cluster = await running(counted(1, max_workers=3, shared_storage=FOLDER))
    await cluster.scale(2)
    assert asked(fake) == ["head", "worker-1"]
    fake.unshare("worker-2")
    with pytest.raises(ApplyError, match="worker-2: shared_storage"):
        await cluster.scale(3)
    assert sorted(await node_ids(cluster)) == ["head", "worker-0", "worker-1"]


async def test_a_mount_that_hangs_is_a_problem(running, fake, virtual_time):
    cluster = await running(hosts(shared_storage=FOLDER))
    fake.delay("a", "storage", seconds=10**6)
    with pytest.raises(ApplyError, match="does not answer"):
        await cluster.up(restart=["a"])
    assert steps(fake, "a") == ["storage"]


async def test_rays_complaint_about_storage_points_to_the_key(running, fake):
    cluster = await running(hosts())
    complaint = "RuntimeError: Unable to set up cluster storage with the following settings:\n"
    fake.on_job("train", exit_code=1, logs=complaint + "a traceback\n" * 100)
    fake.on_job("other", exit_code=1, logs="ZeroDivisionError\n")
    assert "Set shared_storage" in (await (await cluster.submit("train")).wait()).message
    assert "storage" not in (await (await cluster.submit("other")).wait()).message
