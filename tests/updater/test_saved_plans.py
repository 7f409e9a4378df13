"""Plans as text, as JSON, and when they have gone stale."""

import json
import logging
import pickle

import attrs
import pytest

from raycluster_sdk import ApplyError, ConfigError, FormatError, Plan, StalePlanError, Updater
from tests.support.clusters import counted, hosts, steps


async def test_a_plan_reads_at_a_glance(running):
    cluster = await running(hosts("abc", docker={"image": "app:1"}))
    plan = await cluster.plan(hosts("bcd", docker={"image": "app:1", "worker_image": "app:2"}))
    assert str(plan).splitlines() == [
        "Plan for cluster demo",
        "  - remove   a (worker)",
        "  ! replace  b, c",
        "      image: app:1 -> app:2",
        "  + create   d (worker)",
        "      image: (none) -> app:2",
        "Keeps files from ~/ray_results on a: any that we did not put there",
        "1 to remove, 2 to replace, 1 to create.",
    ]


async def test_a_saved_plan_applies_from_another_client(running, connect, fake):
    cluster = await running(hosts("abc", min_workers=2))
    fake.place_work("a", "actor")
    config = hosts("abc", min_workers=2, env={"A": "1"}, hooks={"on_ready": ["go"]})
    plan = await cluster.plan(config)
    loaded = Plan.from_json(plan.to_json())
    assert loaded == plan == pickle.loads(pickle.dumps(plan))
    assert (str(loaded), hash(loaded)) == (str(plan), hash(plan))
    async with Updater(fake) as updater:
        with pytest.raises(ConfigError, match="config="):
            await updater.apply(loaded)
    assert (await connect(config).apply(loaded, force=True)).plan == plan
    with pytest.raises(StalePlanError):
        await connect(config).apply(loaded)


async def test_a_long_command_is_saved_once(connect):
    command = "echo " + "x; " * 10_000
    cluster = connect(hosts("abcdef", setup_commands=[command]))
    await cluster.up()
    plan = await cluster.plan(hosts("abcdef", setup_commands=[command + "y"]))
    assert len(plan.to_json()) < 1.3 * len(command)
    assert Plan.from_json(plan.to_json()) == plan


async def test_the_updater_alone(fake):
    async with Updater(fake) as updater:
        await updater.apply(await updater.plan(counted()))
        assert not await updater.plan(counted())


@pytest.mark.parametrize("moved", ["node b", "the local files for ~/app", "the config"])
async def test_a_stale_plan_says_what_moved_and_changes_nothing(
    running, connect, fake, tmp_path, moved
):
    keys = {"file_mounts": {"~/app": str(tmp_path)}}
    cluster = await running(hosts(**keys))
    saved = Plan.from_json((await cluster.plan(hosts("abc", **keys))).to_json())
    if moved == "node b":
        fake.crash("b")
    elif moved == "the config":
        keys["env"] = {"A": "1"}
    else:
        (tmp_path / "new").touch()
    with pytest.raises(StalePlanError) as raised:
        await connect(hosts("abc", **keys)).apply(saved)
    assert moved in raised.value.moved
    assert steps(fake) == []
    assert "save" not in {call.step for call in fake.calls}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a saved plan"),
        ("[]", "not a saved plan"),
        ('{"format_version": 1}', "lacks 'cluster'"),
        ('{"format_version": 3}', "format 3"),
        ('{"format_version": 2, "texts": [[1, "x"]]}', "item 0 of its texts"),
        ('{"format_version": 2, "texts": [], "actions": [{"reasons": [{"before": 0}]}]}', "text 0"),
    ],
)
def test_what_is_not_a_plan(text, cause):
    with pytest.raises(FormatError, match=cause):
        Plan.from_json(text)


async def test_secrets_reach_nothing(connect, fake, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "raycluster_sdk")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "s3cret-token")
    config = hosts(
        env={"HF_TOKEN": "s3cret-env", "RAY_AUTH_TOKEN": {"from_env": "RAY_AUTH_TOKEN"}},
        auth={"ssh_password": "s3cret-login"},
        activate="export API_KEY=s3cret-inline",
        docker={"image": "app:1", "run_options": ["-e A=s3cret-option"]},
        ray={"head_start_params": {"redis-password": "s3cret-param"}},
        worker_setup_commands=[
            "pip install https://me:s3cret-url@example.invalid/x --password s3cret-flag"
        ],
    )
    events = []
    cluster = connect(hosts(), on_event=events.append)
    await cluster.up()
    plan = await cluster.plan(config)
    fake.on_command("pip *", exit_code=1, stderr="s3cret-env s3cret-token s3cret-login")
    with pytest.raises(ApplyError) as raised:
        await cluster.apply(plan)
    records = [node.record for node in fake._world.nodes("demo")]
    failure = raised.value.failed["a"]
    everything = [plan.to_json(), plan, str(plan), events, raised.value, vars(failure), records]
    everything += [pickle.dumps(plan), attrs.asdict(plan)]
    assert "<hidden>" in str(failure)
    assert "s3cret" not in repr(everything) + caplog.text + json.dumps(str(await cluster.status()))
    assert failure.__context__ is None
