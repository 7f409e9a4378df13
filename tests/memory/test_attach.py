"""`Cluster.attach`, and what an attached client can do, on the fake."""

import asyncio
import shutil

import attrs
import pytest

from raycluster_sdk import (
    ClusterConfig,
    ConfigError,
    DisruptionError,
    NotRunningError,
    UnreachableError,
    blocking,
    find_clusters,
)
from tests.support.clusters import changed, counted, hosts, kinds, node_ids, steps
from tests.support.drivers import model_of

SERVE = "applications: [{name: app, import_path: 'main:app', args: {api_key: sk-0123456789abcdef}}]"


def machines(workers=4, **provider):
    keys = {"cluster_name": "demo", "provider": provider, "initial_count": workers}
    return ClusterConfig.from_dict({**keys, "max_workers": 5})


def stored(fake):
    models = fake._world.nodes()
    return b"".join(x for each in models for x in (each.memory | each.lasting).values()).decode()


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def as_an_earlier_release_left_it(fake):
    for model in fake._world.nodes():
        model.memory.clear()
        model.lasting.clear()
        model.environment = None
        if model.record:
            roster = attrs.evolve(model.record.roster, users=(), pool=())
            model.record = attrs.evolve(model.record, roster=roster)


KINDS = {
    "listed": (hosts("abcde", initial_count=4, min_workers=0), "habcd"),
    "containers": (hosts("abcde", initial_count=4, min_workers=0, docker={"image": "a"}), "hd"),
    "docker": (counted(0, initial_count=4), ["localhost"]),
    "pool": (machines(type="pool", hosts=list("pqrstu")), "pqrst"),
    "slurm": (machines(type="slurm", login="login1"), ["login1"]),
    "custom": (machines(type="custom"), ["machine-1", "machine-5"]),
}


@pytest.mark.parametrize("kind", KINDS)
async def test_any_member_leads_to_the_config(kind, fake, running, attach, become):
    config, members = KINDS[kind]
    config = changed(
        config, env={"A": "1"}, shared_storage="s3://bucket/ray", supervise={"max_hours": 9}
    )
    await running(config)
    become("bob")
    for host in members:
        cluster = await attach(host, "demo" if kind == "slurm" else None)
        assert cluster.config == config
    assert not await cluster.plan() and not steps(fake)
    fake.on_command("true")
    fake.on_job("work")
    assert (await cluster.run("true")).ok and (await (await cluster.submit("work")).wait()).ok
    await cluster.scale(5)
    assert len(await node_ids(cluster)) == 6
    assert [each.operation for each in await cluster.history()] == ["up", "scale"]
    await cluster.down()
    assert stored(fake) == ""
    with pytest.raises(NotRunningError, match="no cluster named demo"):
        await attach(members[0], "demo")


async def test_a_free_host_of_a_pool_says_how_to_find_a_claimed_one(fake, running, attach):
    config = machines(1, type="pool", hosts=list("pqr"))
    await running(config)
    with pytest.raises(NotRunningError, match=r"no cluster on r; .*find_clusters"):
        await attach("r")
    (found,) = await find_clusters(list("pqr"), provider=fake)
    assert (await attach(found.running[0])).config == config


async def test_a_name_is_needed_only_where_there_are_several(running, attach):
    await running(hosts())
    await running(hosts("a", "b", cluster_name="other one", ray={"port": "auto"}))
    with pytest.raises(ConfigError, match=r"several clusters.*demo, other one"):
        await attach("a")
    assert (await attach("a", "other one")).config.provider.head_ip == "b"
    assert (await attach("h")).config.cluster_name == "demo"
    with pytest.raises(ConfigError, match="host must be"):
        await attach(["h"])


async def test_no_way_in_and_no_callers_value_is_stored(fake, running, attach, monkeypatch):
    monkeypatch.setenv("MINE", "from-the-caller")
    auth = {"ssh_user": "ops", "ssh_password": "a-password", "ssh_private_key": "/keys/mine"}
    auth |= {"ssh_passphrase": lambda path: "x", "ssh_proxy_command": "tunnel %h"}
    await running(hosts(auth=auth, env={"KEY": {"from_env": "MINE"}}))
    assert "MINE" in stored(fake)
    assert not [
        x for x in ("from-the-caller", "a-password", "/keys", "tunnel") if x in stored(fake)
    ]
    assert "from-the-caller" not in model_of(fake, "a").environment.encode()
    monkeypatch.delenv("MINE")
    cluster = await attach("a", auth={"ssh_password": "another"})
    assert (cluster.config.auth.ssh_user, cluster.config.auth.ssh_password) == ("ops", "another")
    assert not await cluster.plan()
    with pytest.raises(ConfigError, match="variable MINE"):
        await cluster.up(restart=["a"])


async def test_the_heads_secrets_stay_on_the_head(fake, running, attach):
    config = hosts(head="h")
    cluster = await running(config)
    fake.outage("h")
    assert (await attach("a")).config == config
    fake.heal()
    config = attrs.evolve(config, head={"env": {"DB_PASSWORD": "only-for-the-head"}})
    await cluster.up(config)
    assert stored(fake).count("only-for-the-head") == 1
    assert (await attach("a")).config == config
    fake.outage("h")
    with pytest.raises(UnreachableError):
        await attach("a")


async def test_the_newest_accepted_config_wins(fake, running, attach):
    cluster = await running(hosts())
    await cluster.drain("a")
    fake.outage("a")
    await cluster.up(newer := hosts(update={"batch_size": 2}))
    fake.heal()
    fake.on_job("work", seconds=1000)
    await cluster.submit("work")
    with pytest.raises(DisruptionError):
        await cluster.up(hosts(env={"REFUSED": "1"}))
    assert (await attach("a")).config == newer


@pytest.mark.parametrize("there", ["nothing", "an empty folder", "other files"])
async def test_a_lacking_source_is_left_alone(there, fake, running, attach, become):
    write(become("ann") / "app", main="ann's")
    config = hosts(initial_count=1, file_mounts={"~/app": "app", "~/all": "."})
    await running(config)
    mounted = model_of(fake, "a").record.mounts
    bobs = become("bob")
    if there != "nothing":
        write(bobs / "app", **({"other": "bob's"} if there == "other files" else {}))
    cluster = await attach("h")
    plan = await cluster.plan()
    assert not plan and "file_mounts.~/app stays as it is" in str(plan.notes)
    assert "(on anns-laptop)" in str(plan.notes)
    with pytest.raises(ConfigError, match=r"(?s)~/app.*b needs .*ann/app \(on anns-laptop\)"):
        await cluster.scale(2)
    assert not steps(fake)

    write(bobs / "extra", note="bob's")
    mounts = {"~/extra": "extra"}
    result = await cluster.up(changed(cluster.config, file_mounts=mounts, setup_commands=["x"]))
    assert kinds(result.plan) == {"h": "reinit", "a": "reinit"} and not result.deleted
    assert mounted.items() < model_of(fake, "a").record.mounts.items()
    with pytest.raises(ConfigError, match="~/app"):
        await cluster.up(changed(cluster.config, file_mounts={"~/app/inside": "extra"}))
    become("ann")
    assert not await (await attach("h")).plan()


async def test_a_source_counts_where_it_was_or_as_an_equal_copy(
    running, attach, become, tmp_path, monkeypatch
):
    write(become("ann") / "app", main="1")
    await running(hosts(initial_count=1, file_mounts={"~/app": "app"}))
    shutil.copytree(tmp_path / "ann/app", become("bob") / "app")
    await (await attach("h")).scale(2)

    write(become("ann") / "app", main="2")
    monkeypatch.chdir(tmp_path)
    cluster = await attach("h")
    assert set(kinds((await cluster.up()).plan).values()) == {"sync"}
    (tmp_path / "ann/app/main").unlink()
    assert not await cluster.plan()
    become("bob")
    assert not await (await attach("h")).plan()


async def test_lacking_requirements_and_token_and_serve_file(fake, running, attach, become):
    write(become("ann"), needs="numpy\n", token="t" * 40, serve=SERVE)
    write(become("ann") / "app", main="1")
    config = hosts(
        initial_count=1,
        python_env={"requirements": "needs"},
        file_mounts={"~/.ray/auth_token": "token", "~/app": "app"},
        serve={"config": "serve"},
    )
    await running(config)
    assert stored(fake).count("sk-0123456789abcdef") == 1
    write(become("bob"), needs="pandas\n", token="u" * 40, serve="applications: []")
    cluster = await attach("a")
    assert not await cluster.plan() and (await cluster.check()).ok
    await cluster.up(attrs.evolve(cluster.config, env={"A": "1"}), force=True)
    assert await cluster.auth_token() == "t" * 40 and "a build" not in steps(fake)
    assert [each.name for each in (await cluster.status()).applications] == ["app"]
    with pytest.raises(ConfigError, match=r"python_env: b needs .*ann/needs"):
        await cluster.scale(2)
    become("ann")
    assert not await (await attach("a")).plan()


@pytest.mark.parametrize("kind", KINDS)
async def test_an_earlier_releases_cluster_catches_up(kind, fake, running, attach):
    config, members = KINDS[kind]
    cluster = await running(config)
    as_an_earlier_release_left_it(fake)
    if kind != "slurm":
        with pytest.raises(NotRunningError, match=r"earlier release.*up\(\).*restarts nothing"):
            await attach(members[-1])
    assert not await cluster.history()
    assert not (await cluster.up()).plan and not steps(fake)
    assert (await attach(members[-1], "demo")).config == config
    assert all(each.environment for each in fake._world.nodes() if each.record)
    await cluster.up()
    assert [each.summary for each in await cluster.history()] == ["began to keep the config"]


@pytest.mark.parametrize("old_head", ["is a worker", "was removed", "is off"])
async def test_a_client_is_told_where_the_head_went(old_head, fake, running, connect, attach):
    cluster = await running(hosts())
    await cluster.up(moved := hosts("hb" if old_head == "is a worker" else "b", "a"))
    if old_head == "is off":
        fake.outage("h")
    stale = connect(hosts(min_workers=0))
    calls = [lambda: stale.run("true"), lambda: stale.submit("work"), stale.auth_token]
    for call in calls + [lambda: stale.scale(1)] * (old_head != "is off"):
        with pytest.raises((NotRunningError, UnreachableError), match="head of cluster demo is a,"):
            await call()
    assert "head of cluster demo is a," in (await stale.status()).nodes[0].detail
    if old_head != "is off":
        assert "head of cluster demo is a," in str(await stale.plan())
    assert (await attach("b")).config == moved


async def test_a_watch_brings_the_memory_back_with_the_machines(
    fake, running, attach, virtual_time
):
    cluster = await running(config := machines(0, type="slurm", login="login1"))
    fake.preempt("head")
    async with cluster.watch():
        await asyncio.sleep(120)
    other = await attach("login1", "demo")
    assert other.config == config and (await other.status()).ready
    assert [each.operation for each in await other.history()] == ["up", "watch"]


async def test_an_attached_watch_mends_without_the_sources(
    fake, running, attach, become, virtual_time
):
    write(become("ann") / "app", main="1")
    await running(hosts(file_mounts={"~/app": "app"}))
    write(become("bob") / "app", main="2")
    cluster = await attach("h")
    fake.crash("a")
    async with cluster.watch():
        await asyncio.sleep(120)
    assert steps(fake) == ["a stop", "a start"]


@pytest.mark.parametrize("kind", ["listed", "containers", "pool", "slurm"])
async def test_after_each_handover(kind, fake, running, attach, virtual_time):
    config, members = KINDS[kind]
    cluster = await running(config := changed(config, initial_count=5, supervise={"restart": True}))
    if kind != "slurm":
        fake.crash("head" if kind == "pool" else "h")
        await asyncio.sleep(300)
    for number in "12":
        config = changed(config, env={"A": number}, update={"strategy": "handover"})
        await cluster.up(config)
        other = await attach(members[-1], "demo")
        assert other.config == config and not await other.plan()
    history = await other.history()
    assert all(each.ok for each in history) and history[0].summary.startswith("create")
    assert kind == "slurm" or "supervisor" in {each.user for each in history}
    await other.down()
    assert stored(fake) == ""


def test_without_await(fake):
    with blocking.Cluster(hosts(), provider=fake) as cluster:
        cluster.up()
    heard = []
    with blocking.Cluster.attach("b", provider=fake, on_event=heard.append) as cluster:
        assert cluster.config == hosts() and cluster.history()[0].ok
        cluster.down()
    assert heard
