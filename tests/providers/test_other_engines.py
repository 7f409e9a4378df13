"""Podman, an engine with the NVIDIA runtime, and an engine behind SSH."""

import json

import pytest

from raycluster_sdk import ApplyError, Cluster, ClusterConfig
from tests.support.clusters import changed, eventually, kinds
from tests.support.needs import require

pytestmark = pytest.mark.ray

# Ends each `up` just before Ray would start.
NO_RAY = {"setup_commands": ["echo $IMAGE_TAG; false"]}


async def said_by_setup(cluster, config=None):
    with pytest.raises(ApplyError) as raised:
        await cluster.up(config)
    (error,) = raised.value.failed.values()
    return error.output


async def test_a_head_on_podman(docker_rack, tmp_path):
    host, images = docker_rack[0], docker_rack.images
    require(host.run("command -v podman", check=False), "needs podman")
    podman = "podman --root /var/tmp/podman --cgroup-manager=cgroupfs"
    socket = "/run/podman/podman.sock"
    host.run(f"docker save {images.v1} {images.v2} | {podman} load; mkdir -p /run/podman", "root")
    host.run(f"{podman} system service --time=0 unix://{socket} >/dev/null 2>&1 &", "root")
    await eventually(host.path(socket).exists)
    host.run(f"chmod 755 /run/podman; chmod 666 {socket}", "root")
    (tmp_path / "main.py").write_text("print(6 * 7)")
    options = [*images.run_options, "--ulimit nofile=4096 --ulimit nproc=4096"]
    docker = {"image": images.v1, "use_podman": True, "run_options": options}
    config = docker_rack.config(0, (), docker=docker, file_mounts={"~/app": str(tmp_path)})
    async with Cluster(config) as cluster:
        await cluster.up()
        assert not await cluster.plan()
        assert (await cluster.run("python ~/app/main.py")).stdout == "42\n"
        assert host.run("docker ps -aq") == ""
        newer = changed(config, docker={"image": images.v2}, **NO_RAY)
        assert kinds(await cluster.plan(newer)) == {host.ip: "replace"}
        assert await said_by_setup(cluster, newer) == "v2"
        await cluster.down()
    assert host.run(f"{podman} ps -aq; {podman} volume ls -q", "root") == ""


async def test_the_nvidia_runtime_and_shared_memory_are_detected(docker_rack):
    host = docker_rack[0]
    settings = json.loads(host.run("cat /etc/docker/daemon.json"))
    settings["runtimes"] = {"nvidia": {"path": "/usr/bin/nvidia-container-runtime"}}
    host.path("/etc/docker/daemon.json").write_text(json.dumps(settings))
    host.run("ln -s $(command -v runc) /usr/bin/nvidia-container-runtime", "root")
    host.reboot()
    docker = {"image": docker_rack.images.v1, "container_name": "ray"}
    memory = int(host.run("docker info -f {{.MemTotal}}"))
    async with Cluster(docker_rack.config(0, (), docker=docker, **NO_RAY)) as cluster:
        for program, runtime in (("false", "runc"), ("true", "nvidia")):
            host.run(
                f"ln -sf /usr/bin/{program} /usr/bin/nvidia-smi",
                "root",
            )
            await said_by_setup(cluster)
            found = host.run(
                "docker inspect -f '{{.HostConfig.Runtime}} {{.HostConfig.ShmSize}}' ray"
            )
            assert found.split() == [runtime, str(memory * 33 // 100)]
            await cluster.down()


async def test_the_docker_provider_follows_docker_host_over_ssh(docker_rack, home, monkeypatch):
    host = docker_rack[0]
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text(f"IdentityFile {docker_rack.key}\n")
    monkeypatch.setenv("DOCKER_HOST", f"ssh://{docker_rack.user}@{host.ip}")
    config = ClusterConfig.from_dict(
        {
            "provider": {"type": "docker"},
            "docker": {"image": docker_rack.images.v2},
            **NO_RAY,
        }
    )
    async with Cluster(config) as cluster:
        assert await said_by_setup(cluster) == "v2"
        assert host.run("docker ps --format {{.Names}}") == "raycluster-default-head\n"
        with pytest.raises(ApplyError, match="remove --network"):
            await cluster.up(changed(config, docker={"run_options": ["--net=host"]}))
        internal = changed(config, provider={"internal_network": True})
        assert kinds(await cluster.plan(internal)) == {"head": "replace"}
        await said_by_setup(cluster, internal)
        await cluster.down()
    assert host.run("docker ps -aq; docker volume ls -q; docker network ls -qf type=custom") == ""
