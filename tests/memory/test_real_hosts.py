"""What a cluster remembers, on real Ray."""

import asyncio
import contextlib

import attrs
import pytest

from raycluster_sdk import Cluster, CommandError, ConfigError, JobStatus, NotRunningError
from tests.support.clusters import changed, eventually, kinds
from tests.support.pool import claimed, pool_config
from tests.support.rack import Rack
from tests.support.real import engine_leftovers, leftovers, local_docker, on_engine, taken_down
from tests.support.slurm import Slurm

pytestmark = pytest.mark.ray
SHOW = 'echo "$PLAIN|$PASSED|$ACTIVE"'
CRASH = """
ours=$(grep -lszxF "RAYCLUSTER_RAY=$RAYCLUSTER_NODE" /proc/[0-9]*/environ)
kill -9 $(grep -lszE '(raylet/raylet|gcs/gcs_server)$' ${ours//environ/cmdline} | cut -d/ -f3)
"""
ODD = "two\nlines, 'quoted' $HOME \\ é"


@contextlib.asynccontextmanager
async def attached(*args, **options):
    async with await Cluster.attach(*args, **options) as cluster:
        yield cluster


def bare(config):
    """Only a name and a head."""
    provider = {"head_ip": config.provider.head_ip}
    return type(config)(cluster_name=config.cluster_name, provider=provider, auth=config.auth)


async def finished(cluster, name, **options):
    job = await cluster.submit(
        f"echo {name} >>~/runs; echo said-{name}; exit 3", job_id=name, **options
    )
    assert (await job.wait()).exit_code == 3
    return job


async def is_kept(cluster, name, **options):
    """A retry finds the job, and runs nothing."""
    before = (await cluster.run("cat ~/runs", check=False)).stdout
    assert f"said-{name}" in (await (await cluster.job(name)).logs()).splitlines()
    await finished(cluster, name, **options)
    return (await cluster.run("cat ~/runs", check=False)).stdout == before


async def test_a_colleague_attaches(rack, tmp_path, monkeypatch):
    (source := tmp_path / "app").mkdir()
    (source / "main.py").write_text("mine")
    monkeypatch.setenv("CALLERS", "a-callers-secret")
    config = rack.config(
        workers=(),
        env={"PLAIN": ODD, "PASSED": {"from_env": "CALLERS"}},
        activate="export ACTIVE=yes",
        file_mounts={"~/app": str(source)},
    )
    async with taken_down(config) as cluster:
        await cluster.up()
        monkeypatch.delenv("CALLERS")
        source.rename(tmp_path / "elsewhere")
        async with Cluster(bare(config)) as other:
            assert (await other.run(SHOW)).stdout == f"{ODD}|a-callers-secret|yes\n"
            with pytest.raises(CommandError) as failure:
                await other.run("echo $PASSED; false")
            assert "a-callers-secret" not in str(failure.value)
        head = rack[0]
        assert head.run(f"grep -rlE 'a-callers-secret|{rack.key}' ~/.local", check=False) == ""
        private = r"find ~/.local \( -name applied -o -name environment -o -name 'history*' \)"
        assert head.run(f"{private} -printf '%m '") == "600 " * 3

        async with attached(head.ip, auth=config.auth) as other:
            assert other.config == config and not await other.plan()
            (tmp_path / "extra").write_text("theirs")
            more = changed(config, file_mounts={"~/extra": str(tmp_path / "extra")})
            with pytest.raises(ConfigError, match="CALLERS"):
                await other.up(more)
            assert [(each.operation, each.ok) for each in await other.history()] == [("up", True)]
            await other.down()
    assert leftovers(head) == []


@pytest.mark.slow
@pytest.mark.parametrize("in_containers", [False, True], ids=["bare", "containers"])
async def test_through_removal_crash_and_move(docker_rack, tmp_path, in_containers):
    _, second, third = rack = docker_rack
    for name in ("app", "notes"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    keys = {
        "env": {"PLAIN": "old"},
        "min_workers": 0,
        "initial_count": 1,
        "worker_groups": {"worker": {"resources": {"w": 1}}},
        "hooks": {"pre_stop": ["echo stopping with $PLAIN"]},
        "file_mounts": {f"~/{name}": str(tmp_path / name) for name in ("app", "notes")},
    }
    if in_containers:
        keys["docker"] = {"image": rack.images.v1, "run_options": rack.images.run_options}
    config, heard = rack.config(0, (1,), **keys), []
    async with taken_down(config, on_event=heard.append) as cluster:
        await cluster.up()
        far = await finished(cluster, "far", resources={"w": 1})
        (tmp_path / "app").rename(tmp_path / "away")
        async with attached(second.ip, auth=config.auth) as other:
            (tmp_path / "notes/file").write_text("edited")
            assert set(kinds((await other.up()).plan).values()) == {"sync"}
            assert (await other.run("cat ~/app/file ~/notes/file", second.ip)).stdout == "appedited"
            await other.scale(0)
            assert "said-far" in (await far.logs()).splitlines()
            assert second.run("find ~/.local -name applied -o -name memory", check=False) == ""
            with pytest.raises(ConfigError, match="~/app"):
                await other.scale(1)
        (tmp_path / "away").rename(tmp_path / "app")
        assert not await cluster.plan()

        await finished(cluster, "crashed")
        cut = await cluster.submit("echo so-far; sleep 600", job_id="cut")

        async def has_begun():
            return "so-far" in (await cut.logs()).splitlines()

        await eventually(has_begun)
        await cluster.run(CRASH)
        await cluster.up()
        assert await is_kept(cluster, "crashed") and await is_kept(
            cluster, "far", resources={"w": 1}
        )
        assert (await cut.wait()).status is JobStatus.FAILED and await has_begun()

        await finished(cluster, "moved")
        heard.clear()
        await cluster.up(moved := rack.config(2, (0,), **keys | {"env": {"PLAIN": "new"}}))
        assert "stopping with old" in str(heard)
        assert [job.id for job in await cluster.jobs()] == ["far", "crashed", "cut", "moved"]
        assert await is_kept(cluster, "moved") and await is_kept(cluster, "crashed")
        async with Cluster(config) as stale, attached(third.ip, auth=config.auth) as other:
            assert other.config == moved
            history = await other.history()
            assert [each.operation for each in history] == ["up", "up", "scale", "up", "up"], (
                history
            )
            await other.scale(1)
            with pytest.raises(NotRunningError, match=f"is {third.ip},"):
                await stale.run("true")
    for host in rack:
        assert (leftovers(host), host.run("docker ps -aq; docker volume ls -q")) == ([], "")


@pytest.mark.slow
async def test_on_the_docker_provider(images):
    config = on_engine(images, "memory", 0, max_workers=1, env={"PLAIN": "old"})
    name = config.cluster_name
    async with taken_down(config) as cluster:
        await cluster.up()
        await finished(cluster, "first")
        async with attached("localhost", name) as other:
            assert other.config == config and not await other.plan()
            await other.up(newer := changed(config, docker={"image": images.v2}))
            assert await is_kept(other, "first")
            await finished(other, "second")
        head = local_docker(f"ps -q --filter label=raycluster.cluster={name}").strip()
        await asyncio.to_thread(local_docker, f"kill {head}")
        async with attached("localhost", name) as other:
            assert other.config == newer and len(await other.history()) == 2
            await other.up()
            assert await is_kept(other, "second") and await is_kept(other, "first")
            await other.down()
    assert engine_leftovers(local_docker, name) == []


@pytest.mark.slow
async def test_on_a_pool(rack):
    config = pool_config(rack, 3)
    async with taken_down(config) as cluster:
        await cluster.up()
        await finished(cluster, "first")
        for host in rack:
            async with attached(host.ip, auth=config.auth) as other:
                assert other.config == config and not await other.plan()
        async with attached(rack[3].ip, auth=config.auth) as other:
            await other.up(changed(config, min_workers=0, max_workers=0), replace=["head"])
            assert await is_kept(other, "first") and len(await other.history()) == 2
            await other.down()
    assert not claimed(rack) and not any(map(leftovers, rack))


@pytest.mark.slow
@pytest.mark.sshd
async def test_on_slurm():
    with Rack(3, shared_home=True) as rack, Slurm(rack) as slurm:
        config = slurm.config(0, max_workers=1, env={"PLAIN": "old"})
        async with taken_down(config) as cluster:
            await cluster.up()
            await finished(cluster, "first")
            async with attached(slurm.login.ip, auth=config.auth) as other:
                assert other.config == config and not await other.plan()
                await other.up(replace=["head"])
                assert await is_kept(other, "first")
            await asyncio.to_thread(slurm.run, "scancel $(squeue -h -o %i)")
            await eventually(lambda: not slurm.jobs())
            async with attached(slurm.login.ip, auth=config.auth) as other:
                assert len(await other.history()) == 2
                await other.up(attrs.evolve(other.config, env={"PLAIN": "new"}))
                assert await is_kept(other, "first")
                await other.down()
        assert not slurm.login.path("~/.local").exists()
