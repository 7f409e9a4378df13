"""What jobs write under a mount lasts until `down`, on real engines. No Ray starts here."""

import pytest

from raycluster_sdk import ApplyError, Cluster
from tests.support.clusters import changed
from tests.support.real import engine_leftovers, leftovers, local_docker, on_engine

# Ends each `up` just before Ray would start.
NO_RAY = {"setup_commands": ["false"]}


async def placed(config):
    """Brings the containers up, from a new client."""
    async with Cluster(config) as cluster:
        plan = await cluster.plan()
        with pytest.raises(ApplyError, match="setup"):
            await cluster.apply(plan)
    return [each for each in plan.deletions if each.kind == "volume"]


def inside(host, command):
    return host.run(f"docker exec -u0 ray bash -c '{command}'")


async def test_a_volume_follows_its_mount_and_its_host(docker_rack, tmp_path):
    rack, host = docker_rack, docker_rack[0]
    (tmp_path / "main.py").write_text("1")

    def config(target, head=host.ip, image=rack.images.v1):
        mounts = {target: str(tmp_path)} if target else {}
        docker = image and {"image": image, "container_name": "ray"}
        return rack.config(head, (), docker=docker, file_mounts=mounts, **NO_RAY)

    await placed(config("~/app"))
    inside(host, "head -c 3000000 /dev/zero >/root/app/out")
    volumes, renamed = host.run("docker volume ls -q"), f"{rack.user}@{host.ip}"

    await placed(config("/root/app"))
    assert inside(host, "ls /root/app") == "main.py\nout\n"
    assert await placed(config(None)) == []
    assert await placed(config(None, renamed)) == []
    await placed(config("app/", renamed))
    await placed(config("~/app", renamed, rack.images.nonroot))
    assert inside(host, "ls /home/ray/app") == "main.py\nout\n"
    host.run("docker exec ray touch /home/ray/app/more")
    await placed(config("~/app", renamed, None))
    assert (host.run("docker ps -aq"), host.run("docker volume ls -q")) == ("", volumes)

    async with Cluster(config(None, renamed, None)) as cluster:
        (deleted,) = (await cluster.down()).deleted
    assert (deleted.node, deleted.target) == (renamed, "~/app")
    assert deleted.detail == "3 MB"
    assert (host.run("docker volume ls -q"), leftovers(host)) == ("", [])


async def test_an_idle_host_keeps_its_volumes_and_is_found_again(docker_rack, tmp_path):
    head, first, second = rack = docker_rack
    docker = {"image": rack.images.v1, "container_name": "ray"}
    config = rack.config(docker=docker, file_mounts={"/data": str(tmp_path)}, **NO_RAY)
    await placed(config)
    assert await placed(changed(config, min_workers=0)) == []
    for host in (first, second):
        assert host.run("docker ps -aq") == ""
        assert len(host.run("docker volume ls -q").split()) == 2

    smaller = changed(config, min_workers=0, provider={"worker_ips": [f"{rack.user}@{second.ip}"]})
    (deletion,) = await placed(smaller)
    assert (deletion.node, deletion.target) == (first.ip, "/data")
    assert first.run("docker volume ls -q") == ""
    assert len(second.run("docker volume ls -q").split()) == 2

    async with Cluster(rack.config(0, ())) as cluster:
        deleted = (await cluster.down()).deleted
    assert {each.node for each in deleted} == {head.ip, f"{rack.user}@{second.ip}"}
    for host in rack:
        assert (host.run("docker volume ls -q"), leftovers(host)) == ("", [])


async def test_a_counted_node_takes_its_volumes_along_and_says_so(images, tmp_path):
    config = on_engine(images, "volumes", file_mounts={"/data": str(tmp_path)}, **NO_RAY)
    try:
        await placed(config)
        worker = f"raycluster-{config.cluster_name}-worker-0"
        local_docker(f"exec {worker} dd if=/dev/zero of=/data/out bs=1000 count=20")
        (deletion,) = await placed(changed(config, min_workers=0))
        assert (deletion.node, deletion.target) == ("worker-0", "/data")
        assert deletion.detail == "20 kB"
    finally:
        async with Cluster(config) as cluster:
            await cluster.down()
    assert engine_leftovers(local_docker, config.cluster_name) == []
