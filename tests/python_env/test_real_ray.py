"""Real Ray in environments that were built on real hosts, and in their containers."""

import json
import subprocess
import sys

import pytest
from uv import find_uv_bin

from raycluster_sdk import ApplyError
from tests.support.clusters import changed, kinds, node_ids
from tests.support.odd_hosts import LONG, lock_home, remove_home
from tests.support.real import engine_leftovers, local_docker, on_engine, taken_down

pytestmark = pytest.mark.ray

VERSION = "python -c 'import demo; print(demo.VERSION)'"


def config_for(rack, wheels, **keys):
    """The nodes have a Python on their PATH, but no Ray, and cannot see the wheels."""
    wheels.add_working_ray()
    return rack.config(
        workers=(1,),
        env={"PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin", "UV_OFFLINE": "1"},
        python_env={"packages": ["demo==1.0"], "match_caller": True, "uv_args": wheels.uv_args},
        hooks={"post_start": [f"{VERSION} >~/hook"]},
        **keys,
    )


def for_workers(config, package):
    return changed(config, worker_groups={"worker": {"python_env": {"packages": [package]}}})


async def versions(cluster):
    found = await cluster.run_all(f"{VERSION}; cat ~/hook")
    return [each.stdout.split() for each in found.values()]


async def printed(cluster, entrypoint, **options):
    job = await cluster.submit(entrypoint, **options)
    await job.wait()
    return [x[4:] for x in (await job.logs()).splitlines() if x.startswith("got ")]


def in_task(expression):
    task = f"ray.remote(lambda: {expression}).remote()"
    return f"""python -c "import os, ray; print('got', ray.get({task}))" """


def write_project(folder, wheels, version="1"):
    (folder / "src/mine").mkdir(parents=True, exist_ok=True)
    (folder / "src/mine/__init__.py").write_text(f"VERSION = {version!r}")
    (folder / "pyproject.toml").write_text(
        '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\n'
        'dependencies = ["ray[default]", "demo==1.0"]\n'
        '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
        f'[tool.uv]\nno-index = true\nfind-links = ["../{wheels.folder.name}"]\n'
    )
    subprocess.run([find_uv_bin(), "lock", "-q"], cwd=folder, check=True)
    return {"project": folder, "editable": True, "match_caller": True}


async def test_bare_hosts(rack, wheels):
    config = config_for(rack, wheels)
    async with taken_down(config) as cluster:
        await cluster.up()
        before = await node_ids(cluster)
        job = await cluster.submit(VERSION)
        await job.wait()
        assert "1.0" in (await job.logs()).splitlines()

        wheels.add("demo", "3.0", files={"sitecustomize.py": "raise SystemExit('broken')"})
        with pytest.raises(ApplyError, match="broken"):
            await cluster.up(for_workers(config, "demo==3.0"))
        assert await node_ids(cluster) == before

        result = await cluster.up(for_workers(config, "demo==2.0"))
        assert kinds(result.plan) == {rack[1].ip: "restart"}
        assert await versions(cluster) == [["1.0", "1.0"], ["2.0", "2.0"]]
        assert not await cluster.plan()
        assert "Left Python environments in /home/" in str(await cluster.down())


CLIENT = """
import json, os, sys, ray
from raycluster_sdk import ClusterConfig, blocking
with blocking.Cluster(ClusterConfig.from_dict(json.loads(sys.argv[1]))) as cluster:
    cluster.init_ray()
    print(ray.get(ray.remote(lambda: sys.prefix).remote()))
"""


@pytest.mark.slow
async def test_a_project_on_hosts_without_a_usable_home(rack, wheels, tmp_path):
    head, worker = rack[0], rack[1]
    lock_home(head)
    remove_home(worker)
    wheels.add_working_ray()
    extra = wheels.add("extra", "7").read_bytes()
    for host in (head, worker):
        host.path("/var/tmp/extra-7-py3-none-any.whl").write_bytes(extra)
    env = {"PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin", "UV_OFFLINE": "1", "TMPDIR": LONG}
    section = write_project(tmp_path / "mine", wheels)
    config = rack.config(workers=(1,), env=env, python_env=section)
    async with taken_down(config) as cluster:
        with pytest.raises(ApplyError, match="Set XDG_DATA_HOME in `env`"):
            await cluster.up()
        config = changed(config, env={"XDG_DATA_HOME": "/var/tmp/scratch"})
        await cluster.up(config)
        before = await node_ids(cluster)
        write_project(tmp_path / "mine", wheels, "22")
        assert set(kinds((await cluster.up()).plan).values()) == {"sync"}
        assert await printed(cluster, in_task("__import__('mine').VERSION")) == ["22"]
        assert await node_ids(cluster) == before

        both = in_task("__import__('extra').VERSION + __import__('mine').VERSION")
        for installer in ("pip", "uv"):
            asked = {installer: ["--no-index", "--find-links /var/tmp", "extra"]}
            assert await printed(cluster, both, runtime_env=asked) == ["722"]
        (tmp_path / "empty").mkdir()
        entrypoint = f"uv run --no-index -f /var/tmp --with extra {both}"
        assert await printed(cluster, entrypoint, working_dir=tmp_path / "empty") == ["722"]

        ours = "[x for x in os.environ if 'FORK_SUP' in x or 'START_HOOK' in x], os.environ['HOME']"
        assert await printed(cluster, in_task(f"({ours})")) == ["([], '/home/ops')"]
        by_name = {line: pid for pid, line in head.processes().items()}
        (proxy,) = (pid for line, pid in by_name.items() if "--mode=proxy" in line)
        assert b"GRPC_ENABLE_FORK_SUPPORT=0" in head.path(f"/proc/{proxy}/environ").read_bytes()
        dashboard = min(pid for line, pid in by_name.items() if "dashboard/dashboard.py" in line)
        home = head.run(f"grep -z ^HOME= /proc/{dashboard}/environ")[5:-1]
        assert head.run(f"cat {home}/ray_bootstrap_config.yaml") == "{}\n"

        argv = [find_uv_bin(), "run", "--no-project", sys.executable, "-c", CLIENT]
        said = subprocess.check_output([*argv, json.dumps(config.to_dict())], text=True)
        assert said.splitlines()[-1].startswith("/var/tmp/scratch/raycluster_sdk/python_envs/")

        worker.run("rm /var/tmp/scratch/*/python_envs/*/env-*/lib/*/site-packages/demo.py")
        assert kinds((await cluster.up()).plan) == {worker.ip: "restart"}
        assert [x.stdout for x in (await cluster.run_all(VERSION)).values()] == ["1.0\n"] * 2
        assert not await cluster.plan()
        assert "Left Python environments in /var/tmp/scratch/" in str(await cluster.down())
    for host in (head, worker):
        # Only a host that began the first, failed build has anything there.
        left = host.run("ls /var/tmp/raycluster_sdk-*/.local", "root", check=False)
        assert left in ("", "share\n")


@pytest.mark.slow
async def test_editable_code_in_a_container(images, wheels, tmp_path):
    wheels.add_working_ray()
    section = write_project(tmp_path / "mine", wheels)
    docker = {"image": images.nonroot}
    config = on_engine(
        images, "edit", 0, env={"UV_OFFLINE": "1"}, python_env=section, docker=docker
    )
    async with taken_down(config) as cluster:
        await cluster.up()
        assert await printed(cluster, in_task("__import__('mine').VERSION")) == ["1"]
        write_project(tmp_path / "mine", wheels, "22")
        assert kinds((await cluster.up()).plan) == {"head": "sync"}
        assert await printed(cluster, "uv run " + in_task("__import__('mine').VERSION")) == ["22"]
        assert not await cluster.plan()
        # Ray itself packs a working_dir for `uv run`, which a busy node may take for the job's.
        await cluster.down(volumes=True)
    assert not engine_leftovers(local_docker, config.cluster_name)


@pytest.mark.slow
async def test_containers(docker_rack, wheels):
    images = docker_rack.images
    docker = {"image": images.v1, "run_options": images.run_options}
    config = config_for(docker_rack, wheels, docker=docker)
    async with taken_down(config) as cluster:
        await cluster.up()
        config = for_workers(config, "demo==2.0")
        assert kinds((await cluster.up(config)).plan) == {docker_rack[1].ip: "restart"}
        result = await cluster.up(changed(config, docker={"worker_image": images.nonroot}))
        assert kinds(result.plan) == {docker_rack[1].ip: "replace"}
        assert await versions(cluster) == [["1.0", "1.0"], ["2.0", "2.0"]]
        assert not await cluster.plan()
    for host in docker_rack.hosts[:2]:
        assert not engine_leftovers(
            lambda line, h=host: h.run(f"docker {line}"), config.cluster_name
        )


@pytest.mark.slow
async def test_the_docker_provider_and_a_trial_of_its_setup(images, wheels):
    wheels.add_working_ray()
    config = on_engine(
        images,
        "env",
        0,
        env={"UV_OFFLINE": "1"},
        python_env={"packages": ["demo==1.0"], "match_caller": True, "uv_args": wheels.uv_args},
        setup_commands=[f"{VERSION} >~/hook"],
    )
    async with taken_down(config) as cluster:
        await cluster.up()
        before = await node_ids(cluster)
        new = changed(
            config,
            docker={"image": images.v2},
            python_env={"packages": ["demo==2.0"]},
            setup_commands=[f"echo tried $({VERSION}); false"],
        )
        with pytest.raises(ApplyError, match=r"tried 2\.0"):
            await cluster.up(new)
        assert await node_ids(cluster) == before
        assert await versions(cluster) == [["1.0", "1.0"]]
    assert not engine_leftovers(local_docker, config.cluster_name)
