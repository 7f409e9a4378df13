"""Settings for the head or for one group, and a first count that is not the minimum."""

import pickle

import pytest

from raycluster_sdk import ClusterConfig, ConfigError, ConfigWarning, StalePlanError
from raycluster_sdk.config.hosts import initial_counts, worker_bounds
from tests.autoscale.tools import workers
from tests.config.samples import load, refusal
from tests.support.clusters import changed, counted, hosts, kinds, reasons

SECRET = "correct-horse-battery"


@pytest.fixture
def sources(tmp_path):
    for name in ("shared", "head", "gpu"):
        (tmp_path / name).write_text(name)
    return tmp_path


@pytest.fixture
def by_role(sources):
    return counted(
        1,
        file_mounts={"/in/a": sources / "shared"},
        head={"file_mounts": {"/in/b": sources / "head"}},
        worker_groups={"gpu": {"min_workers": 1, "file_mounts": {"/in/a": sources / "gpu"}}},
    )


def test_the_keys_are_written_back(by_role):
    config = changed(by_role, initial_count=3, head={"env": {"A": "b"}, "labels": {"k": "v"}})
    assert ClusterConfig.from_dict(config.to_dict()) == pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(
    ("keys", "path"),
    [
        ({"head": {"env": {"1A": "b"}}}, "head.env.1A"),
        ({"head": {"env": {"A": {SECRET: None}}}}, "head.env.A"),
        ({"head": {"resources": {"A": 0.5}}}, "head.resources.A"),
        ({"head": {"labels": {"k": "a b"}}}, "head.labels.k"),
        ({"head": {"file_mounts": {"a": ""}}}, "head.file_mounts.a.source"),
        ({"head": []}, "head"),
        ({"head": {"hooks": {"on_ready": ["a"]}}}, "head.hooks.on_ready"),
        (
            {"worker_groups": {"g": {"start_ray_commands": ["a"], "start_params": {"b": 1}}}},
            "worker_groups.g.start_params",
        ),
        ({"initial_count": -1}, "initial_count"),
        ({"initial_count": 0, "min_workers": 1}, "initial_count"),
        ({"initial_count": 2, "max_workers": 1}, "initial_count"),
        ({"initial_count": 10**6, "provider": {"type": "fake"}}, "initial_count"),
        ({"worker_groups": {"worker": {"initial_count": 1}}}, "worker_groups.worker.initial_count"),
    ],
)
def test_bad_values_are_named(keys, path):
    error = refusal(load, **keys)
    assert [problem.path for problem in error.problems] == [path]
    assert SECRET not in str(error)


def test_listed_hosts_bound_the_first_count():
    assert worker_bounds(load(initial_count=1)) == {"worker": (1, 2)}
    with pytest.warns(ConfigWarning, match="5 is more than the 2 hosts"):
        assert initial_counts(load(initial_count=5, min_workers=0)) == {"worker": 2}
    assert worker_bounds(ClusterConfig.local(workers=1, initial_count=2)) == {"worker": (1, 2)}


@pytest.mark.parametrize("key", ["env", "resources", "labels"])
async def test_a_change_for_the_head_names_only_the_head(key, running):
    cluster = await running(config := hosts())
    plan = await cluster.plan(changed(config, head={key: {"A": 1 if key == "resources" else "1"}}))
    assert any(reason.startswith(key) for reason in reasons(plan, "h"))
    assert all(reason.startswith("head") for reason in reasons(plan, "a"))


async def test_hooks_and_start_commands_of_one_role(running):
    config = counted(1, worker_groups={"gpu": {"min_workers": 1}})
    cluster = await running(config)
    gpu = {"min_workers": 1, "start_ray_commands": ["$RAY_START_COMMAND"]}
    config = changed(config, head={"hooks": {"post_start": ["warm"]}}, worker_groups={"gpu": gpu})
    assert kinds(await cluster.plan(config)) == {"head": "hook", "gpu-0": "restart"}


async def test_a_variable_can_be_declared_secret(connect):
    config = counted(head={"env": {"USER": "alice"}}, setup_commands=["echo alice"])
    cluster = connect(counted())
    await cluster.up()
    assert "echo <USER>" in str(await cluster.plan(config))
    config = changed(config, secret_env=["USER"])
    assert "alice" not in repr(config) + (await cluster.plan(config)).to_json()


async def test_a_secret_of_the_head_is_hidden(connect):
    config = counted(head={"env": {"A": SECRET}}, setup_commands=[f"echo {SECRET}"])
    plan = await connect(config).plan()
    assert SECRET not in repr(config) + repr(plan) + str(plan)


@pytest.mark.parametrize(
    ("source", "nodes"),
    [("shared", {"head", "worker-0"}), ("head", {"head"}), ("gpu", {"gpu-0"})],
)
async def test_a_file_goes_to_the_nodes_that_mount_it(source, nodes, sources, by_role, running):
    cluster = await running(by_role)
    assert not await cluster.plan()
    (sources / source).write_text("edited")
    plan = await cluster.plan()
    assert kinds(plan) == dict.fromkeys(nodes, "sync")
    (sources / source).write_text("edited again")
    with pytest.raises(StalePlanError, match="the local files for /in/"):
        await cluster.apply(plan)


async def test_a_missing_source_is_named_by_its_key(connect, tmp_path):
    with pytest.raises(ConfigError, match=r"head\.file_mounts\./in"):
        await connect(counted(head={"file_mounts": {"/in": tmp_path / "none"}})).plan()


async def test_the_heads_token_is_the_clusters(running, connect):
    config = counted(0, head={"env": {"RAY_AUTH_TOKEN": SECRET}})
    assert await (await running(config)).auth_token() == SECRET
    with pytest.raises(ConfigError, match=r"head\.env\.RAY_AUTH_TOKEN is not the token"):
        await connect(changed(config, head={"env": {"RAY_AUTH_TOKEN": "another"}})).scale(1)


@pytest.mark.parametrize(
    "config", [counted(1, initial_count=2), hosts("abc", min_workers=1, initial_count=2)]
)
async def test_the_first_count_holds_until_a_scale(config, running, connect):
    cluster = await running(config)
    assert len(await workers(cluster)) == 2
    await cluster.up(changed(config, initial_count=3))
    assert len(await workers(cluster)) == 3
    await cluster.scale(1)
    other = connect(config)
    assert not await other.plan()
    await other.down()
    await other.up()
    assert len(await workers(other)) == 2
