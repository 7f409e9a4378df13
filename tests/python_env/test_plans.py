"""What a change of `python_env` leads to, on the fake."""

import pickle

import pytest

from raycluster_sdk import (
    ApplyError,
    ClusterConfig,
    ConfigError,
    DeadlineError,
    Plan,
    StalePlanError,
    VersionMismatchError,
)
from tests.support.clusters import changed, counted, hosts, kinds, node_ids, reasons, steps

ALL = {"h": "restart", "a": "restart", "b": "restart"}


def env(*packages, **keys):
    return {"python": "3.12", "packages": list(packages), **keys}


def with_group(top, own, **keys):
    groups = {"gpu": {"python_env": own}}
    return hosts(["a", {"host": "b", "group": "gpu"}], python_env=top, worker_groups=groups, **keys)


async def test_the_plan_shows_each_package_before_and_after(connect, fake):
    cluster = connect(hosts(python_env=env("tiktoken==1", "old")))
    first = "python_env: (none) -> python 3.12, ray==2.61.0, old==1.0, tiktoken==1"
    assert first in str(await cluster.plan()).replace("tiktoken==1.0", "tiktoken==1")
    await cluster.up()
    plan = await cluster.plan(hosts(python_env=env("tiktoken==2", "new")))
    assert kinds(plan) == ALL
    assert reasons(plan, "h") == [
        "python_env: (none) -> new==1.0",
        "python_env: tiktoken==1.0 -> tiktoken==2",
        "python_env: old==1.0 -> (none)",
    ]
    assert Plan.from_json(plan.to_json()) == plan


async def test_every_node_builds_before_any_stops(running, fake):
    cluster = await running(hosts(python_env=env("demo==1"), setup_commands=["make"]))
    await cluster.up(hosts(python_env=env("demo==2"), setup_commands=["make"]))
    assert steps(fake)[:4] == ["h resolve", "h build", "a build", "b build"]
    assert steps(fake, "a") == ["build", "stop", "switch", "start"]


@pytest.mark.parametrize("failing", ["h", "b"])
async def test_a_failed_build_stops_nothing_and_pins_nothing(running, fake, failing):
    fake.publish_package("demo", "1.0")
    old, new = hosts(python_env=env()), hosts(python_env=env("demo"))
    cluster = await running(old)
    before = await node_ids(cluster)
    fake.fail(failing, "build")
    with pytest.raises(ApplyError) as caught:
        await cluster.up(new)
    assert list(caught.value.failed) == [failing]
    assert await node_ids(cluster) == before
    assert not await cluster.plan(old)
    fake.publish_package("demo", "1.1")
    assert "demo==1.1" in str(await cluster.plan(new))


async def test_a_new_release_changes_nothing_and_later_nodes_get_the_old(running, connect, fake):
    fake.publish_package("demo", "1.0")
    config = counted(1, python_env=env("demo"), worker_groups={"gpu": {"python_env": env("other")}})
    fake.publish_package("other", "1.0")
    cluster = await running(config)
    for name in ("demo", "other", "ray"):
        fake.publish_package(name, "9.0")
    assert not (await cluster.up()).plan
    assert "demo==1.0" in str((await connect(config).scale(2, group="worker")).plan)
    assert "ray==2.61.0, other==1.0" in str((await connect(config).scale(1, group="gpu")).plan)
    assert "resolve" not in steps(fake, "head")
    grown = await cluster.plan(changed(config, python_env=env("demo", "more")))
    assert reasons(grown, "head") == ["python_env: (none) -> more==1.0"]


async def test_the_pins_outlive_the_head(running, fake):
    fake.publish_package("demo", "1.0")
    cluster = await running(hosts(python_env=env("demo")))
    fake.publish_package("demo", "2.0")
    moved = hosts(head="new", python_env=env("demo"))
    assert "demo==1.0" in str((await cluster.up(moved)).plan)


async def test_going_back_brings_the_old_pins_back(running, fake):
    fake.publish_package("demo", "1.0")
    old = hosts(python_env=env("demo"))
    cluster = await running(old)
    fake.publish_package("demo", "2.0")
    await cluster.up(hosts(python_env=env("demo>=2")))
    assert reasons(await cluster.plan(old), "h") == ["python_env: demo==2.0 -> demo==1.0"]


async def test_a_saved_plan_is_stale_once_the_index_has_moved(connect, fake):
    fake.publish_package("demo", "1.0")
    cluster = connect(hosts(python_env=env("demo")))
    plan = await cluster.plan()
    fake.publish_package("demo", "2.0")
    with pytest.raises(StalePlanError):
        await cluster.apply(plan)


async def test_a_groups_change_rolls_that_group(running, fake):
    cluster = await running(with_group(env("ray==2.55.0"), {"packages": ["torch==1"]}))
    result = await cluster.up(with_group(env("ray==2.55.0"), {"packages": ["torch==2"]}))
    assert kinds(result.plan) == {"b": "restart"}
    assert not result.plan.loses_state
    assert [each.name for each in result.plan.stages if each.nodes] == ["build", "canary"]
    versions = {(x.ray_version, x.python_version) for x in (await cluster.status()).nodes}
    assert versions == {("2.55.0", "3.12.0")}


@pytest.mark.parametrize(
    ("new", "loses_state"),
    [(env("demo"), False), (env("ray==2.62.0"), True), (env(python="3.13"), True)],
)
async def test_only_a_new_ray_or_python_ends_a_kept_state(running, fake, new, loses_state):
    cluster = await running(hosts(python_env=env(), ray={"persist_head": True}))
    config = hosts(python_env=new, ray={"persist_head": True})
    plan = await cluster.plan(config)
    assert (kinds(plan), plan.loses_state) == (ALL, loses_state)
    await cluster.apply(plan)
    assert [step for step in steps(fake, "a") if step in ("stop", "start")] == ["stop", "start"]
    assert not await cluster.plan(config)


async def test_a_group_that_would_differ_from_the_head_stops_nothing(running, fake):
    cluster = await running(with_group(None, None))
    with pytest.raises(VersionMismatchError, match=r"b +2.61.0 +3.12.0"):
        await cluster.up(with_group(None, env()))
    assert "stop" not in steps(fake, "b")
    with pytest.raises(ConfigError, match=r"gpu.python_env: python is 3.13, but .* has 3.12"):
        await cluster.plan(with_group(env(), env(python="3.13")))


async def test_initialization_comes_first_since_it_may_install_python(connect, fake):
    config = hosts(python_env=env(), initialization_commands=["install"], setup_commands=["make"])
    await connect(config).up()
    assert steps(fake, "a")[:2] == ["initialize", "build"]
    assert steps(fake, "a")[-3:] == ["switch", "setup", "start"]


async def test_a_new_container_is_built_for_before_the_old_one_goes(running, fake):
    cluster = await running(counted(1, python_env=env()))
    await cluster.up(counted(1, "app:2", python_env=env()))
    assert steps(fake, "worker-0") == ["pull", "build", "stop", "container", "switch", "start"]


async def test_it_can_be_added_and_dropped_and_down_says_what_stays(running, connect):
    cluster = await running(hosts())
    for config in (hosts(python_env=env()), hosts()):
        assert (await connect(config).check()).ok
        assert kinds((await cluster.up(config)).plan) == ALL
        assert not await cluster.plan()
    left = "Left Python environments in /home/fake/.local/share/raycluster_sdk/python_envs/demo on"
    assert f"{left} a, b, h" in str(await cluster.down())


@pytest.mark.parametrize(
    ("section", "said"),
    [
        ({"python": 3.1}, "put it in quotes"),
        ({"python": "latest"}, "must be a version"),
        ({"packages": ["a"], "project": "."}, "project: cannot be combined with packages"),
        ({"packages": ["numpy 2"]}, "is not a requirement"),
        ({"packages": ["--pre"]}, "flags go in uv_args"),
        ({"packages": ["./mine"]}, "put its wheel in a folder"),
        ({"packages": ["mine @ file:///x.whl"]}, "put its wheel in a folder"),
    ],
)
def test_bad_sections_are_refused(section, said):
    with pytest.raises(ConfigError, match=said):
        hosts(python_env=section)


def test_a_config_keeps_its_sections_when_it_is_stored():
    config = with_group({}, env("torch", uv_args=["--pre"]))
    assert config.python_env is not None
    assert ClusterConfig.from_dict(config.to_dict()) == pickle.loads(pickle.dumps(config)) == config


async def test_a_changed_setup_is_tried_after_the_build(running, fake):
    cluster = await running(counted(0, python_env=env(), setup_commands=["make"]))
    await cluster.up(counted(0, "app:2", python_env=env(), setup_commands=["make more"]))
    assert steps(fake, "head")[:4] == ["pull", "build", "trial", "stop"]


@pytest.mark.parametrize(
    ("flags", "moved"),
    [
        (["--upgrade-package", "A"], ["a==3"]),
        (["--upgrade-package=a<3"], ["a==2"]),
        (["--upgrade"], ["a==3", "b==2"]),
    ],
)
async def test_the_fake_upgrades_when_asked(running, fake, flags, moved):
    cluster = await running(hosts(python_env=env("a", "b")))
    for name, version in ("a2", "a3", "b2"):
        fake.publish_package(name, version)
    plan = await cluster.plan(hosts(python_env=env("a", "b", uv_args=flags)))
    assert [each.partition(" -> ")[2] for each in reasons(plan, "h")] == moved


async def test_resolving_has_a_deadline(connect, fake):
    fake.delay("h", "resolve", seconds=1000)
    cluster = connect(hosts(python_env=env("slow"), update={"command_timeout_s": 0.05}))
    with pytest.raises(DeadlineError, match=r"resolving the packages outlasted update\.command"):
        await cluster.plan()
