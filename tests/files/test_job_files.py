"""What a job writes in its working_dir outlasts Ray's temp folder."""

import io
import subprocess
import time
import types
import zipfile
from pathlib import Path

import pytest

from raycluster_sdk import ApplyError, Cluster, FakeProvider, run_job
from raycluster_sdk.files.keeping import read_kept
from raycluster_sdk.files.package import build_package
from raycluster_sdk.node import job_files
from raycluster_sdk.node.node_shell import node_script
from raycluster_sdk.node.starting import stock_script
from tests.files.helpers import ODD_NAMES, contents, write
from tests.support.clusters import changed, counted, hosts
from tests.support.real import engine_leftovers, leftovers, local_docker, on_engine

SHELL = types.SimpleNamespace(kept_folder=lambda home: "kept")
REMOVE = job_files.functions(SHELL) + node_script("remove_temp", usual="")
KEEP = job_files.script(SHELL)


class Host:
    def __init__(self, home, source):
        self.home, self.temp, self._source = home, home / "ray-0123456789", source
        write(home, {"state/temp": f"{self.temp}\n"})

    async def unpack(self, session=1, name="_ray_pkg_1"):
        folder = self.temp / f"session_{session}/runtime_resources/working_dir_files" / name
        with zipfile.ZipFile(io.BytesIO(await (await build_package(self._source)).zip())) as zipped:
            zipped.extractall(folder)
        return folder

    def job(self, folder, command):
        time.sleep(0.25)  # Ray starts a worker.
        subprocess.run(["bash", "-ec", command], cwd=folder, check=True)

    def run(self, script):
        text = f"own_home={self.home} state={self.home}/state\n{script}"
        done = subprocess.run(["bash"], input=text.encode(), capture_output=True, check=True)
        return [contents(Path(each.location)) for each in read_kept("node", done.stdout)]


@pytest.fixture
def host(tmp_path, source):
    return Host(tmp_path / "host", source)


async def test_only_what_the_job_wrote_or_changed_is_kept(host):
    folder = await host.unpack()
    host.job(folder, "echo 1 >>sub/b; mkdir out; echo m >out/old; touch -d 2001-01-01 out/old")
    write(folder, {**dict.fromkeys(ODD_NAMES, "odd"), "latest": "-> out/old"})
    wanted = {**dict.fromkeys(ODD_NAMES, "odd"), "latest": "-> out/old"}
    wanted |= {"sub/": "", "sub/b": "two1\n", "out/": "", "out/old": "m\n"}
    (kept,) = host.run(REMOVE)
    assert {k: v for k, v in kept.items() if v} == {k: v for k, v in wanted.items() if v}
    assert not host.temp.exists()


async def test_bytecode_and_caches_are_not_kept(host):
    made = "mkdir -p __pycache__ .venv/lib; touch __pycache__/a.pyc .venv/{CACHEDIR.TAG,lib/x.py}"
    host.job(await host.unpack(), made)
    assert host.run(REMOVE) == []
    assert [each.name for each in host.home.iterdir()] == ["state"]


@pytest.mark.parametrize("command", ["rm -rf ./*", "touch ./*", "chmod -R u+w ."])
async def test_nothing_is_lost_when_the_job_disturbs_what_was_unpacked(host, command):
    host.job(await host.unpack(), f"echo m >.model; {command}")
    (kept,) = host.run(REMOVE)
    assert kept[".model"] == "m\n"


@pytest.mark.parametrize("locked_again", [False, True])
async def test_on_a_disk_without_birth_times(host, locked_again):
    lock = "session_1/runtime_resources/working_dir_files/_ray_pkg_1.zip.lock"
    write(host.temp, {lock: ""})
    host.job(await host.unpack(), "echo m >model; sleep 0.05")
    if locked_again:
        (host.temp / lock).touch()
    (kept,) = host.run('stat() { command stat "${@/\\%.9W/0.000000000}"; }\n' + REMOVE)
    assert kept["model"] == "m\n"
    assert ("a" in kept) == locked_again


async def test_each_version_is_kept_once(host):
    first, second = await host.unpack(), await host.unpack(name="_ray_pkg_2")
    host.job(first, f"echo 1 >model; echo 2 >{second}/model")
    assert host.run(KEEP) == [{"model": "1\n"}, {"model": "2\n"}]
    assert host.run(KEEP) == []
    host.job(first, "rm model; echo 3 >model")
    assert host.run(REMOVE) == [{"model": "3\n"}]
    found = host.home.glob("kept/*/working_dir/model")
    assert sorted(each.read_text() for each in found) == ["1\n", "2\n", "3\n"]


async def test_no_session_goes_before_its_files_are_safe(host):
    folders = [await host.unpack(f"2001-{n}") for n in range(4)]
    host.job(folders[0], "echo m >model")
    write(host.home, {"kept": "in the way"})
    with pytest.raises(subprocess.CalledProcessError):
        host.run(REMOVE)
    host.run(stock_script(SHELL))
    assert (folders[0] / "model").exists()
    (host.home / "kept").unlink()
    host.run(stock_script(SHELL))
    assert [each.exists() for each in folders] == [False, True, True, True]
    assert [each.read_text() for each in host.home.glob("kept/*/working_dir/*")] == ["m\n"]


@pytest.mark.parametrize("config", [hosts(), hosts(docker={"image": "app:1"}), counted()])
async def test_on_the_fake(config, source):
    fake = FakeProvider()
    fake.on_job("train", files={"model.pt": b"12345"})
    fake.on_job("look")
    assert (await run_job(config, "look", working_dir=source, provider=fake)).kept == ()
    (kept,) = (await run_job(config, "train", working_dir=source, provider=fake)).kept
    assert kept.size == 5 and "model.pt" in kept.detail
    async with Cluster(config, provider=fake) as cluster:
        await cluster.up()
        await (await cluster.submit("train", working_dir=source)).wait()
    async with Cluster(changed(config, env={"A": "1"}), provider=fake) as cluster:
        assert [(x.target, x.size) for x in (await cluster.up()).kept] == [("working_dir", 5)]
        await cluster.down(volumes=True)
        assert (await cluster.down()).kept == ()


TRAIN = """
import pathlib, ray, helper
pathlib.Path("model.pt").write_text("model")
ray.init()
@ray.remote(resources={"far": 1})
def shard():
    pathlib.Path("shard.pt").write_text("shard")
if "far" in ray.cluster_resources():
    ray.get(shard.remote())
"""


@pytest.fixture
def code(tmp_path):
    return write(tmp_path / "code", {"train.py": TRAIN, "helper.py": "", "data/set": "1"})


@pytest.mark.slow
async def test_run_job_keeps_what_a_job_and_its_tasks_saved(rack, code):
    config = rack.config(0, (1,), ray={"worker_start_params": {"resources": {"far": 1}}})
    result = await run_job(config, "python train.py", working_dir=code)
    found = {x.node: x.location for x in result.kept if x.target == "working_dir"}
    assert len(result.kept) == 2, result.kept
    for host, name in ((rack[0], "model"), (rack[1], "shard")):
        assert host.run(f"cd {found[host.ip]}; ls -A; cat *").split() == [f"{name}.pt", name]
    async with Cluster(config) as cluster:
        assert len((await cluster.down(volumes=True)).deleted) == 2
    assert leftovers(rack[0]) == leftovers(rack[1]) == []


@pytest.mark.slow
async def test_a_container_keeps_them_when_it_is_replaced_or_goes(images, code):
    config = on_engine(images, "jobfiles", 0)
    other = changed(config, docker={"image": images.nonroot})
    async with Cluster(config) as before, Cluster(other) as after:
        try:
            await before.up()
            await (await before.submit("python train.py", working_dir=code)).wait()
            (kept,) = (await after.up()).kept
            assert (await after.run(f"ls -A {kept.location}")).stdout == "model.pt\n"
            with zipfile.ZipFile(code / "code.zip", "w") as archive:
                archive.writestr("empty", "")
            await (await after.submit("echo 123 >out", working_dir=code / "code.zip")).wait()
            (kept,) = (await after.down()).kept
            assert (kept.kind, kept.size) == ("volume", 9), kept
        finally:
            await after.down(volumes=True)
    assert engine_leftovers(local_docker, config.cluster_name) == []


# As Ray and a job would leave it.
PLANT = """
temp=/tmp/ray-0123456789 state=$RAYCLUSTER_NODE
mkdir -p $temp/session_1/runtime_resources/working_dir_files/_ray_pkg_1 && cd $_ &&
echo $temp >$state/temp && touch train.py && sleep 0.3 && echo model >model.pt
"""


async def planted(cluster):
    with pytest.raises(ApplyError, match="setup") as failure:
        await cluster.up()
    return failure.value.kept


async def test_a_bare_host_keeps_them_at_down(rack):
    async with Cluster(rack.config(0, (), setup_commands=[PLANT, "false"])) as cluster:
        await planted(cluster)
        (kept,) = (await cluster.down()).kept
        assert kept.target == "working_dir"
        assert rack[0].run(f"cd {kept.location}; ls -A; cat *").split() == ["model.pt", "model"]
        await planted(cluster)
        assert [each.detail for each in (await cluster.down(volumes=True)).deleted] == ["6 B"]
    assert leftovers(rack[0]) == []


@pytest.mark.parametrize("killed", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_container_keeps_them_in_a_volume(images, killed):
    docker = {"image": images.nonroot}
    config = on_engine(images, "planted", 0, docker=docker, setup_commands=[PLANT, "false"])
    async with Cluster(config) as cluster:
        try:
            await planted(cluster)
            if killed:
                local_docker(f"kill raycluster-{config.cluster_name}-head")
            (kept,) = (await cluster.down()).kept
            assert (kept.kind, kept.size) == ("volume", 6)
            assert "working_dir/model.pt" in kept.detail
        finally:
            await cluster.down(volumes=True)
    assert engine_leftovers(local_docker, config.cluster_name) == []
