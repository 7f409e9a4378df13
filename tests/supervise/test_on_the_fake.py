"""`supervise` on the fake, whose nodes run the real supervisor's rules."""

import asyncio

import pytest

from raycluster_sdk import (
    ApplyError,
    ClusterConfig,
    ConfigError,
    ConflictError,
    NotRunningError,
    RayClusterError,
)
from tests.support.clusters import changed, counted, hosts, kinds, node_ids, reasons
from tests.support.drivers import model_of

pytestmark = pytest.mark.usefixtures("virtual_time")
MINUTE = 60
RESTART = {"restart": True}
IDLE = {"idle_minutes": 5}


def on(kind, **keys):
    if kind in ("hosts", "containers"):
        return hosts(**keys, **({"docker": {"image": "app:1"}} if kind == "containers" else {}))
    if kind == "docker":
        return counted(**keys)
    where = {"hosts": list("habx")} if kind == "pool" else {"login": "login"}
    provider = {"type": kind, **where}
    return ClusterConfig.from_dict(
        {"cluster_name": "demo", "provider": provider, "min_workers": 2, **keys}
    )


everywhere = pytest.mark.parametrize("kind", ["hosts", "containers", "docker", "pool", "slurm"])


def told(fake, head="h"):
    return [event["summary"] for event in model_of(fake, head, "demo").supervisor_events]


def runs(fake, *names):
    return [name for name in names if model_of(fake, name, "demo").is_running]


@everywhere
async def test_it_comes_changes_and_goes_with_no_restart(running, kind):
    plain = on(kind)
    cluster = await running(plain)
    before = await node_ids(cluster)
    for config in (on(kind, supervise=RESTART), on(kind, supervise=RESTART | IDLE), plain):
        assert set(kinds(await cluster.plan(config)).values()) == {"service"}
        await cluster.up(config)
        assert not await cluster.plan()
    await asyncio.sleep(10 * MINUTE)
    assert await node_ids(cluster) == before


async def test_the_plan_says_how_it_is_started(running):
    plan = await (await running(hosts())).plan(hosts(supervise=RESTART | IDLE))
    assert reasons(plan, "a") == [
        "supervise: (none) -> idle_minutes=5; restart=true",
        "supervisor: (none) -> a systemd user unit",
    ]


@pytest.mark.parametrize("value", [0, -1, "soon", True, float("nan"), float("inf")])
@pytest.mark.parametrize("key", ["idle_minutes", "max_hours"])
def test_a_limit_that_is_none_is_refused(key, value):
    with pytest.raises(ConfigError, match=f"supervise.{key}"):
        hosts(supervise={key: value})


async def test_restart_is_refused_where_nothing_survives_a_reboot(connect, fake):
    cluster = connect(counted(docker={"image": "app:1", "use_podman": True}, supervise=RESTART))
    with pytest.raises(RayClusterError, match="after a reboot"):
        await cluster.up()
    assert not any(call.step == "start" for call in fake.calls)


@everywhere
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1,), (0,)])
async def test_nodes_come_back_in_any_order(running, fake, kind, order):
    cluster = await running(on(kind, supervise=RESTART, hooks={"on_ready": ["deploy"]}))
    names = list(await node_ids(cluster))
    for index in order:
        fake.crash(names[index])
    await asyncio.sleep(MINUTE)
    assert (await cluster.status()).ready
    assert not await cluster.plan()
    history = " ".join(told(fake, names[0]))
    assert all(f"started Ray on {names[index]} again" in history for index in order)
    assert history.count("ran on_ready again") == (0 in order)


async def test_a_head_with_its_state_keeps_its_workers(running, fake):
    config = hosts(supervise=RESTART, ray={"persist_head": True}, hooks={"on_ready": ["deploy"]})
    cluster = await running(config)
    before = await node_ids(cluster)
    fake.crash("h")
    await asyncio.sleep(MINUTE)
    assert [name for name, id in (await node_ids(cluster)).items() if id != before[name]] == ["h"]
    assert len(told(fake)) == 1


async def test_failures_are_tried_ever_more_rarely(running, fake):
    cluster = await running(hosts(supervise=RESTART, worker_start_ray_commands=["start"]))
    fake.on_command("start", exit_code=3)
    fake.crash("a")
    await asyncio.sleep(30 * MINUTE)
    assert 8 <= len(told(fake)) <= 12
    assert "could not start Ray on a" in str(await cluster.status())
    fake.on_command("start")
    await asyncio.sleep(6 * MINUTE)
    assert [node.detail for node in (await cluster.status()).nodes] == [""] * 3


async def test_a_dead_raylet_does_not_cost_the_work_elsewhere(running, fake):
    await running(hosts(supervise=RESTART))
    fake.place_work("a", "actor", seconds=5 * MINUTE)
    fake.kill("h", "raylet")
    await asyncio.sleep(4 * MINUTE)
    assert runs(fake, *"hab") == ["a", "b"]
    await asyncio.sleep(2 * MINUTE)
    assert runs(fake, *"hab") == [*"hab"]


@pytest.mark.parametrize("kind", ["hosts", "pool"])
async def test_nothing_starts_or_ends_during_a_change(running, fake, kind):
    config = on(kind, supervise=RESTART | IDLE)
    cluster = await running(config)
    worker = list(await node_ids(cluster))[1]
    fake.on_command("slow", seconds=20 * MINUTE)
    change = asyncio.create_task(cluster.up(changed(config, hooks={"on_ready": ["slow"]})))
    await asyncio.sleep(MINUTE)
    fake.crash(worker)
    await asyncio.sleep(15 * MINUTE)
    assert not runs(fake, worker)
    await change
    await asyncio.sleep(4 * MINUTE)
    assert (await cluster.status()).ready


async def test_a_first_up_that_is_slow_is_not_idle(connect, fake):
    fake.on_command("slow", seconds=20 * MINUTE)
    cluster = connect(on("slurm", supervise=IDLE, worker_setup_commands=["slow"]))
    await cluster.up()
    assert (await cluster.status()).ready


@pytest.mark.parametrize("is_off", [False, True])
async def test_a_cordon_holds(running, fake, is_off):
    cluster = await running(hosts(supervise=RESTART))
    if is_off:
        fake.outage("a")
    await cluster.drain("a")
    if is_off:
        fake.crash("a")
    await asyncio.sleep(10 * MINUTE)
    assert runs(fake, *"hab") == ["h", "b"]


@pytest.mark.parametrize("missed", ["a", "h", "ha"])
async def test_a_down_holds_for_hosts_that_it_missed(running, fake, missed):
    cluster = await running(hosts(supervise=RESTART))
    await asyncio.sleep(MINUTE)
    for name in missed:
        fake.outage(name)
    with pytest.raises(ApplyError):
        await cluster.down()
    for name in missed:
        fake.crash(name)
    await asyncio.sleep(30 * MINUTE)
    assert not runs(fake, *"hab")


async def test_a_down_that_was_cut_short_holds(running, fake):
    cluster = await running(hosts(supervise=RESTART))
    fake.fail(step="remove", times=3)
    with pytest.raises(ApplyError):
        await cluster.down()
    await asyncio.sleep(10 * MINUTE)
    assert not runs(fake, *"hab")


@everywhere
async def test_an_idle_cluster_ends_stays_ended_and_can_start_again(running, fake, kind):
    cluster = await running(on(kind, supervise=RESTART | IDLE))
    await asyncio.sleep(4 * MINUTE)
    status = await cluster.status()
    assert status.ready
    assert status.seconds_left == pytest.approx(MINUTE, abs=35)
    assert "left" in str(status)
    async with cluster.watch(interval=10):
        await asyncio.sleep(10 * MINUTE)
    status = await cluster.status()
    assert "idle for 5 minutes" in status.ended
    assert status.ended in str(status)
    assert not any(node.node_id for node in status.nodes)
    with pytest.raises(NotRunningError, match="idle for 5 minutes"):
        await cluster.submit("late")
    assert not any(host.claim for host in fake._world.hosts.values())

    await cluster.up()
    await asyncio.sleep(4 * MINUTE)
    status = await cluster.status()
    assert (status.ready, status.ended) == (True, "")
    await asyncio.sleep(5 * MINUTE)
    await cluster.down()
    assert not (await cluster.status()).ended
    assert not any(node.record for node in fake._world.nodes())


@pytest.mark.parametrize("what", ["job", "actor", "serve", "demand", "command", "blind", "often"])
async def test_what_is_not_idleness(running, fake, what):
    cluster = await running(hosts(supervise=IDLE))
    fake.on_job("long", seconds=20 * MINUTE)
    fake.on_command("long", seconds=20 * MINUTE)
    fake.on_command("short")
    match what:
        case "job":
            await cluster.submit("long")
        case "actor":
            fake.place_work("a", "actor", seconds=20 * MINUTE)
        case "serve":
            fake.deploy("shop", 0)
        case "demand":
            fake.set_demand([{"GPU": 1}])
        case "blind":
            fake.kill("h", "dashboard")
    if what == "command":
        await cluster.run("long", node="b")
    else:
        for _ in range(5):
            await asyncio.sleep(4 * MINUTE)
            if what == "often":
                await cluster.run("short", node="b")
    await asyncio.sleep(5 * MINUTE - 5)
    assert runs(fake, *"hab") == [*"hab"]
    await asyncio.sleep(MINUTE)
    assert bool(runs(fake, *"hab")) == (what in ("serve", "demand", "blind"))


async def test_the_age_counts_through_changes_and_reboots_whatever_runs(running, fake):
    config = hosts(supervise={"max_hours": 1, "restart": True})
    cluster = await running(config)
    await asyncio.sleep(20 * MINUTE)
    await cluster.up(changed(config, env={"A": "b"}))
    fake.crash("h")
    await asyncio.sleep(20 * MINUTE)
    await cluster.up(changed(cluster.config, provider={"head_ip": "x"}))
    fake.place_work("a", "actor")
    assert (await cluster.status()).seconds_left == pytest.approx(20 * MINUTE, abs=10)
    assert "at once" in str(
        await cluster.plan(changed(cluster.config, supervise={"max_hours": 0.5}))
    )
    await asyncio.sleep(21 * MINUTE)
    assert "age of 1 hour" in (await cluster.status()).ended
    assert not runs(fake, *"xab")


@pytest.mark.parametrize("limit", [IDLE, {"max_hours": 0.1}])
async def test_workers_whose_head_is_lost_end_by_themselves(running, fake, limit):
    cluster = await running(on("slurm", supervise=limit))
    fake.preempt("head")
    for name in ("worker-0", "worker-1"):
        fake.crash(name)
    await asyncio.sleep(6 * MINUTE)
    assert not (await cluster.status()).ended
    await asyncio.sleep(6 * MINUTE)
    assert (await cluster.status()).ended


async def test_hosts_that_were_given_back_serve_another_cluster(running, fake):
    ours = await running(on("pool", supervise=IDLE))
    await asyncio.sleep(6 * MINUTE)
    theirs = await running(on("pool", cluster_name="theirs", min_workers=3))
    before = await node_ids(theirs)
    fake.on_command("work")
    with pytest.raises(NotRunningError, match="idle"):
        await ours.run("work")
    with pytest.raises(ConflictError, match="too few hosts"):
        await ours.up()
    assert (await ours.status()).ended
    await ours.down()
    assert not any(host.left_claims for host in fake._world.hosts.values())
    assert await node_ids(theirs) == before


async def test_a_host_that_has_lost_its_claim_starts_nothing(running, fake):
    await running(on("pool", supervise=RESTART))
    (host,) = (x for x in fake._world.hosts.values() if x.claim and x.claim[1].node == "worker-0")
    host.claim = None
    fake.crash("worker-0")
    await asyncio.sleep(10 * MINUTE)
    assert not runs(fake, "worker-0")


@pytest.mark.parametrize("mode", ["token", "disabled"])
async def test_up_after_a_down_that_missed_the_head_is_supervised_again(running, fake, mode):
    cluster = await running(hosts(supervise=RESTART, auth_mode=mode))
    fake.outage("h")
    with pytest.raises(ApplyError):
        await cluster.down()
    fake.heal()
    await cluster.up()
    fake.crash("a")
    await asyncio.sleep(MINUTE)
    assert (await cluster.status()).ready


@everywhere
async def test_history_and_jobs_outlast_the_end(running, connect, fake, kind):
    config = on(kind, supervise=IDLE)
    fake.on_job("train", logs="loss 0.1\n", seconds=MINUTE)
    await (await running(config)).submit("train", job_id="friday")
    await asyncio.sleep(10 * MINUTE)
    cluster = connect(config)
    assert (await cluster.status()).ended
    assert [each.operation for each in await cluster.history()] == ["up", "end"]
    await cluster.up()
    # The callers' entries go by the wall clock, which a driven clock leaves behind.
    assert sorted(each.operation for each in await cluster.history()) == ["end", "up", "up"]
    job = await cluster.job("friday")
    assert ((await job.wait()).ok, await job.logs()) == (True, "loss 0.1\n")


@pytest.mark.parametrize("kind", ["hosts", "containers", "docker", "pool", "slurm"])
async def test_the_age_and_the_restarts_outlast_a_handover(running, fake, kind):
    config = on(kind, supervise=RESTART | {"max_hours": 1}, update={"strategy": "handover"})
    cluster = await running(config)
    await asyncio.sleep(20 * MINUTE)
    await cluster.up(changed(config, env={"A": "b"}))
    for name in await node_ids(cluster):
        fake.crash(name)
    await asyncio.sleep(20 * MINUTE)
    status = await cluster.status()
    assert (status.ready, status.seconds_left) == (True, pytest.approx(20 * MINUTE, abs=30))
    assert not await cluster.plan()
    await asyncio.sleep(21 * MINUTE)
    assert "age of 1 hour" in (await cluster.status()).ended
    assert not any(node.ray for node in fake._world.nodes())
    await cluster.up()
    assert (await cluster.status()).ready
