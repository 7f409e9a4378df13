"""Real Ray in environments that were built on real hosts, and in their containers."""

import sys

import pytest

from raycluster_sdk import ApplyError
from tests.support.clusters import changed, kinds, node_ids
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
