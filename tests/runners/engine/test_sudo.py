"""`docker.sudo`, on real hosts whose user is not in the docker group."""

import base64
import json

import pytest

from raycluster_sdk import ApplyError, Cluster, ClusterConfig, EngineError
from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import AuthConfig
from raycluster_sdk.runners.container import ContainerRunner
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.engine.registry import HostLogins
from tests.support.clusters import eventually
from tests.support.containers import closing, run, write_program
from tests.support.needs import require

ONLY_DOCKER = "ops ALL=(root) NOPASSWD: /usr/bin/docker, /usr/local/bin/docker"


def allow(host, rule):
    host.run(f"echo '{rule}' >/etc/sudoers.d/test", "root")


@pytest.fixture
def host(docker_rack):
    host = docker_rack[0]
    require(host.run("command -v sudo", check=False), "needs sudo")
    host.run(f"gpasswd -d {docker_rack.user} docker", "root")
    host.path("~/.bashrc").write_text("echo welcome; echo noise >&2")
    return host


@pytest.fixture
def ssh(docker_rack, host, pool):
    login = Login(name=host.name, address=host.ip, user=docker_rack.user, key=docker_rack.key)
    return pool.runner(login, AuthConfig())


async def test_each_refusal_has_its_remedy_and_then_it_works(docker_rack, host, ssh):
    with pytest.raises(EngineError, match=r"no permission.*docker\.sudo: true"):
        await Engine.on_host(ssh, host.name)
    for rule, said in [
        ("ops ALL=(ALL) ALL", "host0: .*sudo wants a password.*NOPASSWD: /usr/bin/docker"),
        (f"Defaults requiretty\n{ONLY_DOCKER}", "!requiretty"),
        (f"Defaults secure_path=/none\n{ONLY_DOCKER}\nops ALL=NOPASSWD: ALL", "secure_path"),
    ]:
        allow(host, rule)
        with pytest.raises(EngineError, match=said):
            await Engine.on_host(ssh, host.name, sudo=True)

    allow(host, ONLY_DOCKER)
    with pytest.raises(EngineError, match=r"none\.sock.*systemctl start docker"):
        await Engine.from_client("ssh://box/run/none.sock", ssh=lambda _: ssh, sudo=True)
    host.run(f"docker run -d --name node --net none {docker_rack.images.v1} sleep 600", "root")
    async with closing(await Engine.on_host(ssh, host.name, sudo=True)) as engine:
        data = bytes(range(256)) * 20_000
        runner = ContainerRunner(engine, "node", host.name)
        assert await run(runner, "cat; echo late >&2; exit 3", data) == (3, data, b"late\n")
    await eventually(lambda: "dial-stdio" not in str(host.processes()))

    stored = {"auths": {"r.test": {"auth": base64.b64encode(b"root:pw").decode()}}}
    host.path("/root/.docker").mkdir(exist_ok=True)
    host.path("/root/.docker/config.json").write_text(json.dumps(stored))
    logins = HostLogins(ssh, host.name, "/none", sudo=True)
    assert await logins.find("r.test") is None
    allow(host, "ops ALL=NOPASSWD: ALL")
    assert (await logins.find("r.test"))["password"] == "pw"


@pytest.mark.slow
async def test_podman_through_sudo(host, ssh):
    require(host.run("command -v podman", check=False), "needs podman")
    allow(host, "ops ALL=(root) NOPASSWD: /usr/bin/podman")
    storage = '[storage]\ndriver = "vfs"\nrunroot = "/run/store"\ngraphroot = "/var/tmp/store"'
    host.run(f"echo '{storage}' >/etc/containers/storage.conf; mkdir -m700 /run/podman", "root")
    host.run("podman system service --time=0 >/dev/null 2>&1 &", "root")
    await eventually(host.path("/run/podman/podman.sock").exists)
    async with closing(await Engine.on_host(ssh, host.name, podman=True, sudo=True)) as engine:
        assert "Podman" in str(await engine.request("GET", "version"))


async def test_the_callers_own_engine_is_reached_through_sudo(home, docker_socket, monkeypatch):
    write_program(home / "bin/sudo", 'printf "%s\\n" "$*" >~/asked; shift; exec "$@"')
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=":")
    async with closing(await Engine.from_client(f"unix://{docker_socket}", sudo=True)) as engine:
        assert "ApiVersion" in await engine.request("GET", "version")
    asked = (home / "asked").read_text()
    assert asked == f"-n docker --host=unix://{docker_socket} system dial-stdio\n"


async def test_both_providers_follow_the_key(docker_rack, host):
    allow(host, ONLY_DOCKER)
    # The failing command ends each `up` just before Ray would start.
    keys = {
        "docker": {"image": docker_rack.images.v2, "sudo": True},
        "setup_commands": ["echo $IMAGE_TAG; false"],
    }
    behind_ssh = {
        "provider": {"type": "docker", "host": f"ssh://{docker_rack.user}@{host.ip}"},
        "auth": {"ssh_private_key": docker_rack.key},
    }
    for config in (docker_rack.config(0, (), **keys), ClusterConfig.from_dict(keys | behind_ssh)):
        async with Cluster(config) as cluster:
            with pytest.raises(ApplyError) as raised:
                await cluster.up()
            assert [error.output for error in raised.value.failed.values()] == ["v2"]
            await cluster.down()
        assert host.run("docker ps -aq; docker volume ls -q", "root") == ""


@pytest.mark.ray
@pytest.mark.slow
async def test_a_cluster_lives_its_life_through_sudo(docker_rack, host, tmp_path):
    allow(host, ONLY_DOCKER)
    (tmp_path / "main.py").write_text("print(6 * 7)")
    images = docker_rack.images
    docker = {"image": images.v1, "run_options": images.run_options, "sudo": True}
    config = docker_rack.config(0, (), docker=docker, file_mounts={"~/app": str(tmp_path)})
    async with Cluster(config) as cluster:
        await cluster.up()
        assert not await cluster.plan()
        assert (await cluster.run("python ~/app/main.py")).stdout == "42\n"
        await cluster.down()
    assert host.run("docker ps -aq; docker volume ls -q", "root") == ""
