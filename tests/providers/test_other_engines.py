"""Podman, an engine with the NVIDIA runtime, an engine behind SSH, and newer engines.

The tests of newer engines need a folder of programs: NEWER_PODMAN_BIN with Podman 5.4 or later, and
NEWER_DOCKER_BIN with dockerd 28 or later, containerd, its runc shim and docker-buildx.
"""

import json
import os

import pytest

from raycluster_sdk import ApplyError, Cluster, ClusterConfig
from raycluster_sdk.events import Notice
from raycluster_sdk.runners.engine import objects
from tests.support.clusters import changed, eventually, kinds, reasons
from tests.support.containers import serve_registry
from tests.support.needs import require

pytestmark = pytest.mark.ray

# Ends each `up` just before Ray would start.
NO_RAY = {"setup_commands": ["echo $IMAGE_TAG; false"]}
LINGER = "/var/lib/systemd/linger"


async def said_by_setup(cluster, config=None):
    with pytest.raises(ApplyError) as raised:
        await cluster.up(config)
    (error,) = raised.value.failed.values()
    return error.output


def programs_in(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


async def serve_podman(host, images, path="$PATH"):
    """Returns the command that reaches the same store."""
    podman = f"PATH={path} podman --root /var/tmp/podman --cgroup-manager=cgroupfs"
    socket = "/run/podman/podman.sock"
    host.run(f"docker save {images.v1} {images.v2} | {podman} load; mkdir -p /run/podman", "root")
    host.run(f"{podman} system service --time=0 unix://{socket} >/dev/null 2>&1 &", "root")
    await eventually(host.path(socket).exists)
    host.run(f"chmod 755 /run/podman; chmod 666 {socket}", "root")
    return podman


@pytest.mark.slow
async def test_a_head_on_podman(docker_rack, tmp_path):
    host, images = docker_rack[0], docker_rack.images
    require(host.run("command -v podman", check=False), "needs podman")
    podman = await serve_podman(host, images)
    (tmp_path / "main.py").write_text("print(6 * 7)")
    options = [*images.run_options, "--ulimit nofile=4096 --ulimit nproc=4096"]
    docker = {"image": images.v1, "use_podman": True, "run_options": options}
    config = docker_rack.config(0, (), docker=docker, file_mounts={"~/app": str(tmp_path)})
    async with Cluster(config) as cluster:
        await cluster.up()
        assert not await cluster.plan()
        assert (await cluster.run("python ~/app/main.py")).stdout == "42\n"
        assert host.run("docker ps -aq") == ""
        asked = f"{podman} inspect -f {{{{.HostConfig.PidsLimit}}}} $({podman} ps -q)"
        assert host.run(asked, "root").strip() in ("0", "-1")
        with pytest.raises(ApplyError, match="gpu=all"):
            await cluster.up(changed(config, docker={"head_run_options": ["--gpus all"]}))
        assert not await cluster.plan(config)
        newer = changed(config, docker={"image": images.v2}, **NO_RAY)
        assert kinds(await cluster.plan(newer)) == {host.ip: "replace"}
        assert await said_by_setup(cluster, newer) == "v2"
        assert (await cluster.down()).kept == ()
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


@pytest.mark.slow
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


@pytest.mark.slow
async def test_a_newer_podman_gets_gpus_by_cdi(docker_rack):
    host, images = docker_rack[0], docker_rack.images
    await serve_podman(host, images, f"{programs_in('NEWER_PODMAN_BIN')}:$PATH")
    host.run("ln -s /usr/bin/true /usr/bin/nvidia-smi; mkdir -p /etc/cdi", "root")
    limits = ["--ulimit nofile=4096 --ulimit nproc=4096"]
    docker = {"image": images.v1, "use_podman": True, "run_options": limits}
    listing = "shopt -s nullglob; cd /dev; echo gpu-* .; false"
    config = docker_rack.config(0, (), docker=docker, setup_commands=[listing])
    events = []

    def asking(option):
        return changed(config, docker={"head_run_options": [option]})

    async with Cluster(config, on_event=events.append) as cluster:
        assert await said_by_setup(cluster) == "."
        assert any("gets none" in each.message for each in events if isinstance(each, Notice))
        with pytest.raises(ApplyError, match="nvidia-ctk cdi generate"):
            await cluster.up(asking("--gpus all"))
        # Device files, since Podman 5.8 gives a device's variables to the first process alone.
        null = {"hostPath": "/dev/null"}
        devices = [
            {"name": x, "containerEdits": {"deviceNodes": [{"path": f"/dev/gpu-{x}", **null}]}}
            for x in ("0", "1", "all")
        ]
        spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
        host.path("/etc/cdi/nvidia.json").write_text(json.dumps(spec))
        for option, seen in (
            ("--gpus 2", "gpu-0 gpu-1 ."),
            ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=1", "gpu-1 ."),
            ("-e NOTHING=asked", "gpu-all ."),
        ):
            assert await said_by_setup(cluster, asking(option)) == seen
        await cluster.down()


@pytest.mark.slow
async def test_the_containerd_image_store(docker_rack, tmp_path):
    host, images, folder = docker_rack[0], docker_rack.images, programs_in("NEWER_DOCKER_BIN")
    settings = json.loads(host.run("cat /etc/docker/daemon.json"))
    del settings["storage-driver"]
    settings |= {"features": {"containerd-snapshotter": True}, "ip6tables": False}
    host.run(f"docker save {images.v1} >/var/tmp/image.tar")
    host.path("/etc/docker/daemon.json").write_text(json.dumps(settings))
    plugins = "/usr/local/lib/docker/cli-plugins"
    host.run(f"ln -sf {folder}/* /usr/local/sbin; mkdir -p {plugins}", "root")
    host.run(f"ln -sf {folder}/docker-buildx {plugins}", "root")
    host.reboot()
    await serve_registry(host)
    host.run("docker load </var/tmp/image.tar")
    name = "127.0.0.1:5000/app:latest"

    def build(tag, image=name):
        dockerfile = f"FROM {images.v1}\nENV IMAGE_TAG={tag}"
        return host.run(f"echo '{dockerfile}' | docker build -q -t {image} -").strip()

    build("published")
    host.run(f"docker push {name}")
    first = build("built-here")
    mounts = {"~/app": str(tmp_path)}
    config = docker_rack.config(0, (), docker={"image": name}, file_mounts=mounts, **NO_RAY)

    async def replaced():
        return "image_id" in " ".join(reasons(await cluster.plan(), host.ip))

    async with Cluster(config) as cluster:
        assert await said_by_setup(cluster) == "built-here"
        assert not await replaced()
        assert build("built-here") != first
        assert not await replaced()
        build("changed")
        assert await replaced()

        host.run(f"docker pull {name}")
        assert await said_by_setup(cluster) == "published"
        host.run(f"docker tag {name} kept")
        build("newer")
        host.run(f"docker push {name}; docker tag kept {name}")
        assert await replaced()
        assert await said_by_setup(cluster) == "newer"
        assert not await replaced()
        (deleted,) = (await cluster.down()).deleted
        assert deleted.detail == "0 B"
    assert host.run("docker ps -aq; docker volume ls -q") == ""


async def test_a_rootless_engine_without_linger_is_pointed_out(docker_rack, monkeypatch):
    host, real_info = docker_rack[0], objects.engine_info

    async def rootless_info(engine):
        return {**await real_info(engine), "SecurityOptions": ["name=rootless"]}

    monkeypatch.setattr(objects, "engine_info", rootless_info)
    config = docker_rack.config(0, (), docker={"image": docker_rack.images.v1}, **NO_RAY)
    events = []
    async with Cluster(config, on_event=events.append) as cluster:
        for command in ("mkdir -p /run/systemd/system", f"install -D /dev/null {LINGER}/ops"):
            host.run(command, "root")
            await said_by_setup(cluster)
            await cluster.down()
    (notice,) = (each for each in events if isinstance(each, Notice))
    assert "sudo loginctl enable-linger ops" in notice.message
