"""`history()`, and plans that undo somebody's change."""

import asyncio
import datetime

import pytest

from raycluster_sdk import ApplyError, ClusterConfig, DisruptionError
from raycluster_sdk.concurrency import cancel
from tests.support.clusters import changed, eventually, hosts


def told(history):
    return [(each.operation, each.ok) for each in history]


async def test_each_change_is_there_and_no_secret(fake, running, become):
    become("ann")
    cluster = await running(config := hosts(min_workers=1, env={"API_TOKEN": "first-secret"}))
    await cluster.up()
    await cluster.scale(2)
    await cluster.drain("a")
    await cluster.uncordon("a")
    become("bob")
    fake.on_command("login *", exit_code=3, stdout="second-secret, and an undeclared one")
    broken = {"env": {"API_TOKEN": "second-secret"}, "setup_commands": ["login second-secret <b>"]}
    with pytest.raises(ApplyError):
        await cluster.up(changed(config, **broken))
    await cluster.up(config)
    fake.on_job("work", seconds=1000)
    await cluster.submit("work")
    with pytest.raises(DisruptionError):
        await cluster.up(restart=["head"])

    history = await cluster.history()
    assert told(history) == [
        *((name, True) for name in ("up", "scale", "drain", "uncordon")),
        *(("up", ok) for ok in (False, True, False)),
    ]
    assert [each.user for each in history] == ["ann@anns-laptop"] * 4 + ["bob@bobs-laptop"] * 3
    assert (history[0].summary, history[1].summary) == ("create h, a", "create b")
    assert "API_TOKEN" in history[4].summary and "exit" in history[4].summary
    assert abs(datetime.datetime.now(datetime.UTC) - history[0].time).total_seconds() < 60
    html = history._repr_html_()
    assert html.count("<tr") == 8 and "&lt;b&gt;" in html and len(str(history).splitlines()) == 8
    assert not [x for x in ("-secret", "undeclared") if x in f"{history!r}{html}"]


async def test_a_sync_names_the_files_however_long_the_mounts_path(running, tmp_path):
    (tmp_path / "model.py").write_text("one")
    target = "~/.local/share/raycluster_sdk/projects/training/linefit"
    cluster = await running(hosts(file_mounts={target: str(tmp_path)}))
    (tmp_path / "model.py").write_text("three")
    await cluster.up()
    assert (await cluster.history())[-1].summary.endswith(
        "(files of linefit: 1 changed (model.py))"
    )


async def test_a_change_shows_while_it_runs_and_once_its_caller_is_gone(fake, running, connect):
    cluster = await running(hosts())
    fake.on_command("slow", seconds=1000)
    up = asyncio.create_task(connect(hosts(setup_commands=["slow"])).up())

    async def has_two():
        return len(await cluster.history()) == 2

    await eventually(has_two, 5)
    await cancel(up)
    last = (await cluster.history())[-1]
    assert not last.ok and last.summary.endswith("it has not finished")


async def test_a_watch_and_the_supervisor_are_in_it(fake, running, virtual_time):
    cluster = await running(hosts())
    fake.crash("a")
    async with cluster.watch():
        await asyncio.sleep(60)
    await cluster.up(hosts(supervise={"restart": True}))
    fake.crash("b")
    await asyncio.sleep(300)
    history = await cluster.history()
    assert told(history) == [("up", True), ("watch", True), ("up", True), ("restart", True)]
    assert history[-1].user == "supervisor"


async def test_it_follows_the_head_to_hosts_that_had_nothing(running):
    cluster = await running(hosts(""))
    await cluster.status()
    for head in "xyz":
        await cluster.up(hosts("", head))
    assert told(await cluster.history()) == [("up", True)] * 4


@pytest.mark.parametrize("provider", [{"type": "pool", "hosts": ["p", "q"]}, {"type": "slurm"}])
async def test_it_follows_the_head_to_another_machine(provider, running):
    cluster = await running(ClusterConfig.from_dict({"provider": provider}))
    await cluster.up(replace=["head"])
    assert told(await cluster.history()) == [("up", True)] * 2


async def test_it_is_bounded(running):
    cluster = await running(hosts(""))
    for number in range(520):
        await cluster.up(hosts("", update={"batch_size": number + 2}))
    history = await cluster.history()
    assert len(history) == 500 and history[0].summary == "changed the config, and no node"


async def test_a_plan_says_whose_change_it_undoes(running, connect, become):
    become("ann")
    anns = await running(hosts(env={"A": "1"}))
    become("bob")
    bobs = connect(hosts("abc", env={"A": "2", "B": "1"}))
    await bobs.up()
    assert not (await bobs.plan(anns.config)).notes
    made = (await bobs.history())[-1]

    become("ann")
    when = f"{made.time:%Y-%m-%d %H:%M:%S} UTC"
    plan = await anns.plan()
    assert f"env.A, env.B, node c that bob@bobs-laptop made with up at {when}" in plan.notes[0]
    assert "bob@bobs-laptop" in str(plan) and "bob@bobs-laptop" in plan._repr_html_()
    assert not (await anns.plan(hosts("abc", env={"A": "3", "B": "1"}))).notes
    assert (await anns.apply(plan)).plan is plan


async def test_so_it_does_after_a_handover(running, connect, become, virtual_time):
    become("ann")
    anns = await running(hosts(env={"A": "1"}, update={"strategy": "handover"}))
    become("bob")
    await connect(changed(anns.config, env={"A": "2"})).up()
    assert (await anns.history())[1].summary.startswith("handover: began (env: A=")
    become("ann")
    assert "undoes the change to env.A that bob@bobs-laptop made" in str(await anns.plan())
