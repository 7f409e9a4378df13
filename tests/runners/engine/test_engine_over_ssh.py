import asyncio

import pytest

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import AuthConfig
from raycluster_sdk.errors import EngineError, UnreachableError
from raycluster_sdk.runners.container import ContainerRunner
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.engine.options import expand_run_options
from raycluster_sdk.runners.ssh.pool import SshPool
from raycluster_sdk.runners.streams import Buffer
from tests.support.containers import closing, never, run


@pytest.fixture
async def logins(docker_rack):
    """A runner for each host."""
    rack, pool = docker_rack, SshPool()
    login = {"user": rack.user, "key": rack.key, "port": None, "jump_host": None}
    yield [pool.runner(Login(name=h.name, address=h.ip, **login), AuthConfig()) for h in rack]
    await pool.close()


async def test_a_container_on_a_host_outlives_a_dropped_link(docker_rack, logins):
    host, ssh = docker_rack[0], logins[0]
    body = await expand_run_options(ssh, host.name, ["--net none -u $(id -u) -e WHO=$USER"])
    body |= {"Image": docker_rack.images.v1, "Cmd": ["sleep", "infinity"]}
    async with closing(await Engine.on_host(ssh, host.name)) as engine:
        assert not engine.is_local
        await engine.request("POST", "containers/create", params={"name": "node"}, body=body)
        await engine.request("POST", "containers/node/start")
        runner = ContainerRunner(engine, "node", host.name)
        assert await run(runner, "cat", bytes(20_000_000)) == (0, bytes(20_000_000), b"")

        async def drop(chunk):
            await asyncio.to_thread(host.drop_ssh)

        with pytest.raises(UnreachableError):
            await runner.execute(["bash", "-c", "echo up; cat"], never(), drop, Buffer())
        assert await run(runner, "echo $UID $WHO") == (0, host.run("echo $UID $USER").encode(), b"")


async def test_each_obstacle_on_a_host_has_its_remedy(docker_rack, logins):
    docker_rack[0].configure_sshd("AllowStreamLocalForwarding no")
    docker_rack[1].run("chown root:root /var/run/docker.sock", "root")
    docker_rack[2].run("rm /var/run/docker.sock", "root")
    remedies = [
        "host0 does not answer: sshd does not forward.*AllowStreamLocalForwarding yes",
        f"no permission.*host1.*usermod -aG docker {docker_rack.user}",
        "no container engine on host2.*install Docker",
    ]
    for host, ssh, remedy in zip(docker_rack, logins, remedies, strict=True):
        with pytest.raises(EngineError, match=remedy):
            await Engine.on_host(ssh, host.name)
