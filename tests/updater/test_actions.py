"""Each difference leads to the action in the table, and to nothing more."""

import attrs
import pytest

from raycluster_sdk import ApplyError, ConfigError
from raycluster_sdk.model.spec import Settings
from raycluster_sdk.updater.decide.fields import RULES
from tests.support.clusters import changed, counted, hosts, kinds, node_ids, reasons, steps


def test_every_setting_has_a_rule():
    assert set(RULES) == set(attrs.fields_dict(Settings))


async def test_planning_only_reads(connect, fake):
    plan = await connect(hosts(setup_commands=["make"])).plan()
    assert kinds(plan) == {"h": "create", "a": "create", "b": "create"}
    assert {call.step for call in fake.calls} == {"observe"}


async def test_an_unchanged_config_does_nothing(running, fake):
    cluster = await running(hosts(setup_commands=["make"], hooks={"on_ready": ["go"]}))
    assert not (await cluster.up()).plan
    assert {call.step for call in fake.calls} == {"observe", "hold"}


WORKERS = {"a": "restart", "b": "restart"}
ALL = {"h": "restart", **WORKERS}


@pytest.mark.parametrize(
    ("edit", "expected", "reason"),
    [
        ({"env": {"A": "1"}}, ALL, "env: (none) -> A=<hidden>"),
        ({"activate": ". venv"}, ALL, "activate: (none) -> . venv"),
        ({"auth_mode": "disabled"}, ALL, "auth_mode: token -> disabled"),
        ({"ray": {"port": 7000}}, ALL, "head: its old state -> a new start"),
        (
            {"ray": {"worker_start_params": {"num-cpus": 8}}},
            WORKERS,
            "start_params: (none) -> num-cpus=8",
        ),
        ({"worker_start_ray_commands": ["go"]}, WORKERS, "start_commands: (none) -> go"),
        ({"worker_groups": {"worker": {"labels": {"k": "v"}}}}, WORKERS, "labels: (none) -> k=v"),
        (
            {"worker_setup_commands": ["make"]},
            {"a": "reinit", "b": "reinit"},
            "setup_commands: (none) -> make",
        ),
        (
            {"initialization_commands": ["prepare"]},
            dict.fromkeys("hab", "reinit"),
            "initialization_commands: (none) -> prepare",
        ),
        (
            {"hooks": {"post_start": ["warm"]}},
            dict.fromkeys("hab", "hook"),
            "post_start: (none) -> warm",
        ),
        (
            {"docker": {"image": "app:1"}},
            dict.fromkeys("hab", "replace"),
            "image: (none) -> app:1",
        ),
    ],
)
async def test_an_edit_and_its_undoing(running, edit, expected, reason):
    cluster = await running(hosts())
    for config in (hosts(**edit), hosts()):
        before = await node_ids(cluster)
        plan = await cluster.plan(config)
        assert kinds(plan) == expected
        assert config == hosts() or reason in reasons(plan, "a")
        assert (await cluster.apply(plan)).plan is plan
        assert not await cluster.plan()
        after = await node_ids(cluster)
        restarted = {name for name in after if after[name] != before[name]}
        assert restarted == {name for name, kind in expected.items() if kind != "hook"}


@pytest.mark.parametrize(
    "edit",
    [
        {"update": {"batch_size": 5}},
        {"idle_timeout_minutes": 1},
        {"auth": {"connect_timeout_s": 3}},
        {"provider": {"worker_ips": ["b", "a"]}},
    ],
)
async def test_edits_that_concern_no_node(running, edit):
    cluster = await running(hosts())
    assert not await cluster.plan(changed(hosts(), **edit))


async def test_a_node_gets_the_strongest_action_with_all_its_reasons(running):
    cluster = await running(counted(setup_commands=["a", "b"], env={"X": "1", "Y": "1"}))
    plan = await cluster.plan(
        counted(2, "app:2", setup_commands=["a", "c"], env={"X": "2", "Y": "1"})
    )
    assert kinds(plan)["head"] == "replace"
    assert reasons(plan, "head") == [
        "image: app:1 -> app:2",
        "setup_commands: b -> c",
        "env: X=<hidden> -> X=<changed>",
    ]


async def test_a_new_build_of_the_same_tag(running, fake):
    cluster = await running(counted(setup_commands=["make"]))
    fake.publish_image("app:1")
    result = await cluster.up()
    assert reasons(result.plan, "head")[0].startswith("image_id: ")
    assert steps(fake, "worker-0") == ["pull", "stop", "container", "setup", "start"]
    assert not await cluster.plan()


async def test_a_groups_image_leaves_the_others_alone(running):
    config = counted(worker_groups={"gpu": {"image": "gpu:1", "min_workers": 1}})
    cluster = await running(config)
    edit = changed(config, worker_groups={"gpu": {"image": "gpu:2", "min_workers": 1}})
    assert kinds(await cluster.plan(edit)) == {"gpu-0": "replace"}
    assert kinds(await cluster.plan(counted())) == {"gpu-0": "remove"}


@pytest.mark.parametrize(
    ("on_change", "setup", "kind"),
    [
        (None, [], "sync"),
        (None, ["make"], "reinit"),
        ("sync", ["make"], "sync"),
        ("restart", [], "restart"),
    ],
)
async def test_mounted_content(running, tmp_path, fake, on_change, setup, kind):
    (tmp_path / "a.py").write_text("1")
    mount = {"source": str(tmp_path), "on_change": on_change}
    cluster = await running(hosts(file_mounts={"~/app": mount}, setup_commands=setup))
    (tmp_path / "a.py").write_text("2")
    assert kinds((await cluster.up()).plan) == dict.fromkeys("hab", kind)
    assert "files" in steps(fake, "a")
    assert not await cluster.plan()


@pytest.mark.parametrize(("make", "kind"), [(hosts, "reinit"), (counted, "replace")])
async def test_the_set_of_mounts(running, tmp_path, make, kind):
    cluster = await running(make())
    for config in (make(file_mounts={"~/app": str(tmp_path)}), make()):
        assert set(kinds((await cluster.up(config)).plan).values()) == {kind}
        assert not await cluster.plan()


async def test_a_missing_mount_source_stops_planning_but_not_down(running, tmp_path):
    (tmp_path / "app").mkdir()
    cluster = await running(hosts(file_mounts={"~/app": str(tmp_path / "app")}))
    (tmp_path / "app").rmdir()
    with pytest.raises(ConfigError, match=r"file_mounts\.~/app"):
        await cluster.plan()
    assert (await cluster.status()).ready
    assert len((await cluster.down()).succeeded) == 3


async def test_a_dead_worker_is_mended_alone_and_a_dead_head_with_all(running, fake):
    cluster = await running(hosts())
    fake.crash("a")
    assert [node.state for node in (await cluster.status()).nodes] == ["ready", "stopped", "ready"]
    assert kinds((await cluster.up()).plan) == {"a": "restart"}
    fake.crash("h")
    assert not (await cluster.status()).ready
    assert kinds((await cluster.up()).plan) == ALL
    assert (await cluster.status()).ready


async def test_a_stopped_container_is_resumed_without_setup(running, fake):
    cluster = await running(counted(setup_commands=["make"]))
    fake.crash("worker-1")
    assert kinds((await cluster.up()).plan) == {"worker-1": "restart"}
    assert steps(fake) == ["worker-1 stop", "worker-1 resume", "worker-1 start"]


async def test_a_failed_command_is_named_and_only_the_rest_is_redone(connect, fake):
    events = []
    for name in ("one", "two", "three"):
        fake.on_command(name, stdout=f"{name} ran\n")
    fake.on_command("tw0", exit_code=7, stderr="tw0: not found\n")
    config = hosts(
        "a", initialization_commands=["zero"], worker_setup_commands=["one", "tw0", "three"]
    )
    cluster = connect(config, on_event=events.append)
    with pytest.raises(ApplyError) as raised:
        await cluster.up()
    error = raised.value.failed["a"]
    assert (error.node, error.step, error.command) == ("a", "setup", "tw0")
    assert (error.exit_code, error.output) == (7, "tw0: not found")
    assert raised.value.succeeded == ("h",)
    assert reasons(await cluster.plan(), "a") == ["setup_commands: unfinished -> done"]

    events.clear()
    fake.calls.clear()
    await cluster.up(changed(config, worker_setup_commands=["one", "two", "three"]))
    assert [event.line for event in events if type(event).__name__ == "Output"] == [
        "two ran",
        "three ran",
    ]
    assert steps(fake) == ["a stop", "a setup", "a setup", "a start"]


async def test_a_refused_config_does_not_become_the_clusters(running, tmp_path):
    cluster = await running(hosts())
    with pytest.raises(ConfigError):
        await cluster.up(hosts(file_mounts={"~/app": str(tmp_path / "missing")}))
    assert cluster.config == hosts()
    with pytest.raises(ConfigError, match="another cluster"):
        await cluster.up(hosts(cluster_name="other"))
