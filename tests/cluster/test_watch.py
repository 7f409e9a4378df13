"""Mending drift in the background."""

import asyncio
import contextlib

import pytest

from raycluster_sdk import ApplyError, ConfigError, blocking
from raycluster_sdk.autoscale import backoff
from raycluster_sdk.events import ApplyFinished, Notice
from tests.support.clusters import changed, counted, eventually, hosts, node_ids, steps

TICK = 0.002


@pytest.fixture
def heard():
    return []


@pytest.fixture
def watched(running, heard):
    return lambda config: running(config, on_event=heard.append)


async def mended(heard, times=1):
    done = lambda: [x for x in heard if isinstance(x, ApplyFinished) and x.ok]  # noqa: E731
    await eventually(lambda: len(done()) >= times, 5)


async def told(heard, text):
    await eventually(lambda: any(isinstance(x, Notice) and text in x.message for x in heard), 5)


async def rounds(fake, count=20):
    def looks():
        return sum(call.step == "observe" and call.node in ("h", "head") for call in fake.calls)

    goal = looks() + count
    await eventually(lambda: looks() >= goal, 5)


def with_mount(folder, on_change, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "code.py").write_text("first")
    return hosts(file_mounts={"~/app": {"source": str(folder), "on_change": on_change}}, **keys)


@pytest.mark.parametrize(
    ("config", "dead", "restarted"),
    [
        (hosts(), "a", ["a"]),
        (hosts(python_env={"packages": ["numpy"]}), "a", ["a"]),
        (counted(), "worker-1", ["worker-1"]),
        (hosts(), "h", ["h", "a", "b"]),
    ],
)
async def test_a_dead_node_comes_back(watched, fake, heard, config, dead, restarted):
    cluster = await watched(config)
    before = await node_ids(cluster)
    async with cluster.watch(TICK):
        await rounds(fake)
        fake.crash(dead)
        await mended(heard)
    after = await node_ids(cluster)
    assert [name for name in before if before[name] != after[name]] == restarted
    assert not await cluster.plan()


async def test_an_idle_round_takes_no_lock_and_seldom_visits_workers(watched, fake, heard):
    cluster = await watched(hosts())
    async with cluster.watch(TICK):
        await rounds(fake, 70)
    assert {call.step for call in fake.calls} == {"observe"} and not heard
    visits = [call.node for call in fake.calls]
    assert visits.count("a") * 5 < visits.count("h")


async def test_a_host_that_is_away_holds_up_no_other(watched, fake, heard):
    cluster = await watched(hosts())
    fake.crash("a")
    fake.crash("b")
    fake.outage("a")
    async with cluster.watch(TICK):
        await mended(heard)
        await told(heard, "leaves a alone")
        fake.heal()
        await mended(heard, 2)
    assert (await cluster.status()).ready


async def test_a_node_that_keeps_failing_is_tried_ever_less_often(
    watched, fake, heard, monkeypatch
):
    clock = [0.0]
    monkeypatch.setattr(backoff, "now", lambda: clock[0])
    cluster = await watched(hosts())
    fake.crash("a")
    fake.fail("a", "start", times=3)
    tries = []
    async with cluster.watch(TICK):
        for _ in range(8):
            await rounds(fake, 12)
            tries.append(steps(fake, "a").count("start"))
            clock[0] += 2.01 * TICK
        await told(heard, "could not mend a")
    assert tries == [1, 2, 2, 3, 3, 3, 3, 4]


async def test_it_never_forces_and_still_mends_the_workers(watched, fake, heard):
    cluster = await watched(hosts())
    fake.kill("h", "dashboard")
    fake.crash("a")
    async with cluster.watch(TICK):
        await told(heard, "jobs that we cannot see")
        await mended(heard)
    assert steps(fake) == ["a stop", "a start"]


async def test_an_edited_sync_mount_is_copied(watched, fake, heard, tmp_path):
    cluster = await watched(with_mount(tmp_path, "sync", setup_commands=["make"]))
    (tmp_path / "code.py").write_text("edited before")
    async with cluster.watch(TICK):
        await mended(heard)
        (tmp_path / "more.py").write_text("added meanwhile")
        await mended(heard, 2)
    assert sorted(steps(fake)) == sorted(["h files", "a files", "b files"] * 2)
    assert not await cluster.plan()


async def test_a_node_that_was_just_started_gets_edits_but_no_second_start(
    watched, fake, heard, tmp_path, monkeypatch
):
    monkeypatch.setattr(backoff, "now", lambda: 0)
    cluster = await watched(with_mount(tmp_path, "sync"))
    fake.crash("a")
    async with cluster.watch(TICK):
        await mended(heard)
        (tmp_path / "more.py").touch()
        await mended(heard, 2)
        fake.crash("a")
        await rounds(fake)
    assert steps(fake, "a") == ["stop", "start", "files"]


async def test_a_node_whose_copy_failed_gets_a_pause(watched, fake, heard, tmp_path, monkeypatch):
    monkeypatch.setattr(backoff, "now", lambda: 0)
    cluster = await watched(with_mount(tmp_path, "sync"))
    fake.fail("a", "files")
    (tmp_path / "more.py").touch()
    async with cluster.watch(TICK):
        await told(heard, "could not mend a")
        await rounds(fake)
    assert steps(fake, "a") == ["files"]


async def test_an_edit_that_needs_a_restart_is_left_to_up(watched, fake, heard, tmp_path):
    cluster = await watched(with_mount(tmp_path, "reinit"))
    (tmp_path / "code.py").write_text("edited")
    async with cluster.watch(TICK):
        await told(heard, "on_change is not sync")
        fake.crash("a")
        await mended(heard)
    assert steps(fake) == ["a stop", "a start"]
    assert len((await cluster.plan()).actions) == 3


async def test_another_clients_files_stay(watched, connect, fake, heard, tmp_path):
    cluster = await watched(with_mount(tmp_path / "ours", "sync"))
    other = connect(with_mount(tmp_path / "theirs", "sync"))
    (tmp_path / "theirs/code.py").write_text("newer")
    async with cluster.watch(TICK):
        await other.up()
        await told(heard, "come from another client")
        fake.crash("a")
        await mended(heard)
    assert not await other.plan()


@pytest.mark.parametrize(
    ("newer", "text"),
    [
        (hosts(env={"A": "1"}), "another config (env)"),
        (hosts("a"), "it is no member"),
        (hosts("abc"), "this config does not have it"),
        (hosts("hb", head="a"), "moved the head to a"),
    ],
)
async def test_another_clients_config_stays(watched, connect, fake, heard, newer, text):
    cluster, other = await watched(hosts()), connect(newer)
    async with cluster.watch(TICK):
        await other.up()
        fake.calls.clear()
        await told(heard, text)
        await rounds(fake)
    assert steps(fake) == [] and not await other.plan()


async def test_a_halted_change_is_not_finished_under_running_work(watched, fake, heard):
    cluster = await watched(hosts())
    fake.fail("h", "setup")
    with pytest.raises(ApplyError):
        await cluster.up(hosts(head_setup_commands=["make"]))
    fake.calls.clear()
    async with cluster.watch(TICK):
        await told(heard, "left unfinished while Ray runs")
        await rounds(fake)
    assert steps(fake) == []


async def test_a_draining_worker_is_started_again_when_its_work_has_ended(watched, fake, heard):
    cluster = await watched(hosts(update={"drain_timeout_s": 0.01, "on_drain_timeout": "halt"}))
    fake.place_work("a", "actor", seconds=1)
    with pytest.raises(ApplyError):
        await cluster.up(restart=["a"])
    fake.calls.clear()
    async with cluster.watch(TICK):
        await mended(heard)
    assert steps(fake) == ["a stop", "a start"]


async def test_a_cluster_that_was_taken_down_stays_down(watched, connect, fake, heard):
    cluster = await watched(hosts())
    async with cluster.watch(TICK):
        await connect(hosts()).down()
        await told(heard, "only up() starts it")
    assert not await node_ids(cluster)


async def test_a_new_build_and_a_cordon_are_no_drift(watched, connect, fake, heard):
    cluster = await watched(counted())
    await connect(counted()).drain("worker-1")
    fake.publish_image("app:1")
    fake.crash("worker-0")
    fake.calls.clear()
    async with cluster.watch(TICK):
        await mended(heard)
        await rounds(fake)
    assert steps(fake) == ["worker-0 stop", "worker-0 resume", "worker-0 start"]


async def test_it_follows_its_own_clients_changes_beside_the_autoscaler(watched, fake, heard):
    config = counted(1, max_workers=2, idle_timeout_minutes=60)
    cluster = await watched(config)
    async with cluster.watch(TICK), cluster.autoscale(interval=TICK):
        await cluster.up(changed(config, env={"A": "1"}))
        fake.set_demand(requested=[{"CPU": 4}] * 3)
        await cluster.wait_for(resources={"CPU": 12}, timeout=10)
        fake.crash("head")
        await asyncio.sleep(0)
        await cluster.wait_for(timeout=10)
    assert len(await node_ids(cluster)) == 3


async def test_a_wrong_interval_is_refused(watched):
    with pytest.raises(ConfigError, match="interval"):
        async with (await watched(hosts())).watch(0):
            pass


def test_the_blocking_form_mends_while_the_caller_waits(fake):
    with blocking.Cluster(hosts(), provider=fake) as cluster:
        cluster.up()
        fake.crash("a")
        with cluster.watch(TICK):
            assert cluster.wait_for(timeout=10).ready


async def test_it_shares_its_visits_with_the_autoscaler(watched, fake, virtual_time):
    async def visits(*blocks):
        fake.calls.clear()
        async with contextlib.AsyncExitStack() as stack:
            for block in blocks:
                await stack.enter_async_context(block)
            await asyncio.sleep(295)
        return sum(call.node == "a" for call in fake.calls)

    cluster = await watched(hosts())
    assert await visits(cluster.watch(), cluster.autoscale()) == await visits(cluster.watch()) == 5
