"""What jobs write in a container outlasts it, on real engines. No Ray starts here."""

import pytest

from raycluster_sdk import ApplyError, Cluster
from tests.files.helpers import write
from tests.support.clusters import changed
from tests.support.pool import claimed, pool_config
from tests.support.real import engine_leftovers, leftovers, local_docker, on_engine

# Ends each `up` just before Ray would start.
NO_RAY = {"setup_commands": ["false"]}
SECRET = {"files": {"key": {"text": "hunter2", "secret": True}}}


async def placed(config):
    """Brings the containers up, from a new client. Returns what that kept."""
    async with Cluster(config) as cluster:
        plan = await cluster.plan()
        with pytest.raises(ApplyError, match="setup") as failure:
            await cluster.apply(plan)
    assert all(each.step == "setup" for each in failure.value.failed.values()), failure.value
    return places(failure.value.kept)


def places(kept):
    return [(each.node, each.target, each.size) for each in kept]


def held(docker):
    """The files in all of an engine's volumes."""
    return docker.run(
        "find /var/lib/docker/volumes/*/_data -type f -printf '%f\\n'", "root"
    ).split()


def inside(host, command):
    return host.run(f"docker exec -u0 ray bash -c '{command}'")


@pytest.mark.slow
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
    assert await placed(config(None)) == [(host.ip, "/root/app", 3000000)]
    await placed(config(None, renamed))
    await placed(config("app/", renamed))
    await placed(config("~/app", renamed, rack.images.nonroot))
    assert inside(host, "ls /home/ray/app") == "main.py\nout\n"
    host.run("docker exec ray touch /home/ray/app/more")
    await placed(config("~/app", renamed, None))
    assert (host.run("docker ps -aq"), host.run("docker volume ls -q")) == ("", volumes)

    async with Cluster(config(None, renamed, None)) as cluster:
        assert places((await cluster.down()).kept) == [(renamed, "~/app", 3000000)]
        assert sorted(held(host)) == ["more", "out"]
        assert [each.detail for each in (await cluster.down(volumes=True)).deleted] == ["3 MB"]
    assert (host.run("docker volume ls -q"), leftovers(host)) == ("", [])


async def test_hosts_that_fall_idle_or_leave_keep_only_what_is_not_ours(docker_rack, tmp_path):
    _, first, second = rack = docker_rack
    docker = {"image": rack.images.v1, "container_name": "ray"}
    mounts = {"/data": str(write(tmp_path / "data", {"main.py": "1"})), "/conf": SECRET}
    config = rack.config(docker=docker, file_mounts=mounts, **NO_RAY)
    await placed(config)
    inside(first, "echo model >/data/out")
    inside(second, "mkdir /data/__pycache__; echo x >/data/__pycache__/main.pyc")
    assert await placed(changed(config, min_workers=0)) == [(first.ip, "/data", 6)]
    for host in (first, second):
        assert host.run("docker ps -aq") == ""
        assert "main.py" in held(host) and "key" not in held(host)

    smaller = changed(config, min_workers=0, provider={"worker_ips": [f"{rack.user}@{second.ip}"]})
    assert await placed(smaller) == [(first.ip, "/data", 6)]
    assert held(first) == ["out"] and "main.py" in held(second)

    async with Cluster(rack.config(0, ())) as cluster:
        assert (await cluster.down()).kept == ()
        assert [len(host.run("docker volume ls -q").split()) for host in rack] == [0, 1, 0]
        assert [each.node for each in (await cluster.down(volumes=True)).deleted] == [first.ip]
    for host in rack:
        assert (host.run("docker volume ls -q"), leftovers(host)) == ("", [])


async def test_a_counted_node_gets_back_what_was_kept(images, tmp_path):
    source = write(tmp_path / "data", {"log": "", "main.py": "1"})
    mounts = {
        "/data": str(source),
        "~/notes": str(source / "log"),
        "/etc/group": str(source / "log"),
    }
    config = on_engine(images, "volumes", 0, file_mounts=mounts, **NO_RAY)

    def on_head(command):
        return local_docker(f"exec raycluster-{config.cluster_name}-head bash -c '{command}'")

    async with Cluster(config) as cluster:
        try:
            assert await placed(config) == []
            on_head("echo 1 >>/data/log; echo 22 >/data/out; echo 333 >~/ray_results/best")
            assert await placed(config) == [("head", "/data", 2)]
            on_head("echo 4444 >>~/notes")
            local_docker(f"kill raycluster-{config.cluster_name}-head")
            kept = (await cluster.down()).kept
            sizes = {"/data": 3, "~/ray_results": 4, "its mounts or jobs": 7}
            assert {each.target: each.size for each in kept} == sizes
            left = engine_leftovers(local_docker, config.cluster_name)
            assert sorted(left) == sorted(each.location for each in kept)
            assert not (await cluster.down()).plan
            assert [each.kind for each in (await cluster.plan()).actions] == ["create"]
            assert await placed(config) == []
            assert on_head("cat /data/out ~/ray_results/best") == "22\n333\n"
        finally:
            await cluster.down(volumes=True)
    assert engine_leftovers(local_docker, config.cluster_name) == []


@pytest.mark.slow
async def test_a_pool_finds_what_it_kept_on_hosts_that_it_gave_back(docker_rack):
    rack = docker_rack
    config = pool_config(rack, docker={"image": rack.images.v1, "container_name": "ray"}, **NO_RAY)
    await placed(config)
    for host in rack:
        if host.ip in claimed(rack):
            inside(host, "echo best >/root/ray_results/model")
    async with Cluster(config) as cluster:
        assert [each.size for each in (await cluster.down()).kept] == [5, 5]
        assert claimed(rack) == []
    async with Cluster(config) as cluster:
        assert len((await cluster.down(volumes=True)).deleted) == 2
    for host in rack:
        assert (host.run("docker volume ls -q"), leftovers(host)) == ("", [])


async def test_a_bare_host_keeps_its_own_file_and_loses_the_secret(rack, tmp_path):
    host, mounts = rack[0], {"~/app": str(write(tmp_path / "app", {"a": "ours"})), "~/conf": SECRET}
    config = rack.config(0, (), file_mounts=mounts, **NO_RAY)
    host.run("mkdir app; echo theirs >app/a")
    assert await placed(config) == [(host.ip, "~/app", 7)]
    assert host.run("stat -c %a conf/key").strip() == "600"
    async with Cluster(config) as cluster:
        (kept,) = (await cluster.down()).kept
        assert host.run(f"ls conf; cat {kept.location}/*/home/*/app/a").strip() == "theirs"
        assert [each.detail for each in (await cluster.down(volumes=True)).deleted] == ["7 B"]
    assert leftovers(host) == []
