"""Forwards while the caller's event loop is blocked. Their servers speak first, as sshd does."""

import asyncio
import shlex
import socket
import subprocess
import threading

import pytest

from raycluster_sdk import ApplyError, Cluster, ConflictError, LocalProvider
from raycluster_sdk.runners.ssh.pool import SshPool
from tests.autoscale.leaks import holdings
from tests.support.real import on_engine, taken_down

PASSWORD = "sesame street"


def greeting(address):
    with socket.create_connection(address, timeout=20) as link:
        return link.recv(4)


def logins(host):
    return host.sshd_log().count("Accepted ")


def set_password(host, password):
    host.run(f"echo 'ops:{password}' | chpasswd", user="root")


def asking(answer, asked):
    async def ask(_):
        asked.append(asyncio.get_running_loop())
        return answer

    return ask


def with_password(rack, asked):
    set_password(rack[0], PASSWORD)
    rack[0].configure_sshd("PasswordAuthentication yes")
    return rack.config(
        0, (), auth={"ssh_private_key": None, "ssh_password": asking(PASSWORD, asked)}
    )


async def test_it_flows_asks_once_and_leaves_nothing(rack):
    asked = []
    config = with_password(rack, asked)
    async with Cluster(config) as cluster:
        await cluster.run("true")
    before, asked[:] = await holdings(), []
    async with Cluster(config) as cluster:
        address = await cluster.forward(22)
        # Nobody has used it yet.
        assert logins(rack[0]) == 2
        assert [greeting(address), greeting(address)] == [b"SSH-"] * 2
        assert logins(rack[0]) == 3
        with pytest.raises(ConflictError, match="cannot listen"):
            await cluster.forward(23, local_port=address[1])
        assert await cluster.forward(22) == address
        held = socket.create_connection(address, timeout=20)
    with held:
        while held.recv(1000):
            continue
    assert asked == [asyncio.get_running_loop()]
    assert await holdings() == before


async def test_through_a_jump_host_with_a_locked_key_and_after_a_dropped_link(rack, tmp_path):
    key, asked = tmp_path / "key", []
    key.touch(0o600)
    with open(rack.key) as plain:
        key.write_text(plain.read())
    subprocess.run(["ssh-keygen", "-qp", "-a1", "-N", PASSWORD, "-f", key], check=True)
    auth = {"ssh_private_key": str(key), "ssh_passphrase": asking(PASSWORD, asked)}
    async with Cluster(rack.config(0, (), auth={**auth, "jump_host": rack[1].ip})) as cluster:
        address = await cluster.forward(22)
        assert greeting(address) == b"SSH-"
        rack[0].drop_ssh()
        assert greeting(address) == b"SSH-"
    assert len(asked) == 1


async def test_a_password_that_is_good_only_once_leaves_the_first_connection(rack, caplog):
    asked = []
    async with Cluster(with_password(rack, asked)) as cluster:
        address = await cluster.forward(22)
        set_password(rack[0], "another")
        assert [await asyncio.to_thread(greeting, address) for _ in range(3)] == [b"SSH-"] * 3
    assert len(asked) == 1
    assert rack[0].sshd_log().count("Failed password") == 1
    assert caplog.text.count("no connection of its own") == 1


async def test_a_third_partys_runner_stays_on_the_callers_loop(rack):
    config, pool, threads = rack.config(0, ()), SshPool(), []

    def make(login):
        runner = pool.runner(login, config.auth)
        relay = runner.relay
        runner.relay = lambda *given: threads.append(threading.current_thread()) or relay(*given)
        return runner

    async with Cluster(config, provider=LocalProvider(runner_factory=make)) as cluster:
        assert await asyncio.to_thread(greeting, await cluster.forward(22)) == b"SSH-"
    await pool.close()
    assert threads == [threading.current_thread()]


async def test_into_a_container_of_the_docker_provider(images):
    serve = "import socket\nwith socket.create_server(('', 22000)) as server:\n"
    serve += " open('/tmp/listening', 'w')\n server.accept()[0].sendall(b'here')"
    # The container stays when its set-up fails, and Ray is not needed.
    async with taken_down(on_engine(images, "forward", 0, setup_commands=["false"])) as cluster:
        with pytest.raises(ApplyError):
            await cluster.up()
        await cluster.run(f"python -c {shlex.quote(serve)} &")
        await cluster.run("until [ -e /tmp/listening ]; do sleep 0.1; done", timeout=30)
        assert greeting(await cluster.forward(22000)) == b"here"
