"""Aliases, jump hosts and proxy commands."""

import asyncio
import os
import random
import resource
import shutil
import socket

import pytest

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import AuthConfig
from raycluster_sdk.errors import ConfigError, UnreachableError
from tests.runners.calls import execute, logins, sh, started
from tests.support.needs import require
from tests.support.rack import Rack

CAME_FROM = "echo ${SSH_CONNECTION%% *}"


@pytest.fixture(autouse=True)
def no_dns(monkeypatch):
    """An alias that is not applied must not be looked up outside."""
    monkeypatch.setattr(socket, "getaddrinfo", numeric_only)


def numeric_only(host, port, family=0, type=0, proto=0, flags=0, real=socket.getaddrinfo):
    return real(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)


async def test_an_alias_gives_address_user_port_and_key(rack, connect, dot_ssh):
    rack[0].configure_sshd("Port 2222")
    (dot_ssh / "config").write_text("Include hosts\nHost *\n RequestTTY force\n ControlMaster auto")
    (dot_ssh / "hosts").write_text(
        f"Host gpu\n HostName {rack[0].ip}\n Port 2222\n RemoteCommand false\n"
        f"Match final host {rack[0].ip}\n User {rack.user}\n"
        f" IdentityFile ~/.ssh/missing\n IdentityFile {rack.key}\n IdentitiesOnly yes\n"
    )
    assert await sh(connect("gpu", user=None, key=None), "test -t 1 || hostname") == "host0"
    with pytest.raises(UnreachableError, match="port 22: connection refused"):
        await connect("gpu", port=22).open()


async def test_a_config_is_read_as_ssh_reads_it(rack, connect, dot_ssh):
    (dot_ssh / "parts").mkdir()
    for number in (3, 1, 2):
        (dot_ssh / f"parts/{number}").write_text(
            f"Host box # Jo's\n HostName {rack[number].ip} # x"
        )
    (dot_ssh / "config").write_bytes(
        b"# caf\xe9\r\nInclude ~/.ssh/parts/* nothing/*\r\nHost *\r\n"
        b" IgnoreUnknown UseKeychain\n UseKeychain yes\n"
        b' CertificateFile ~/missing\n SetEnv A="b # c"\n Port=22 # usual\n'
        b" KexAlgorithms sntrup761x25519-sha512@openssh.com,curve25519-sha256\n"
        b" Ciphers aes256-ctr\n HostKeyAlgorithms +ssh-rsa\n"
    )
    rack[1].configure_sshd("AcceptEnv A")
    assert await sh(connect("box"), "echo $(hostname) $A") == "host1 b # c"


async def test_a_jump_host_gets_ssh_user_unless_the_config_names_one(rack, connect, dot_ssh):
    rack[2].run(f"mkdir .ssh; cp /home/{rack.user}/.ssh/authorized_keys .ssh", "root")
    # This test runs as root, which is also what ssh says where the config names nobody.
    (dot_ssh / "config").write_text(f"Host {rack[2].ip}\n User root")
    for gate, user in ((rack[1], rack.user), (rack[2], "root")):
        await connect(jump_host=gate.ip, ssh_user=rack.user).open()
        assert f"Accepted publickey for {user} " in gate.sshd_log()


async def test_a_chain_of_jumps_from_the_config_is_shared(rack, connect, dot_ssh, new_key):
    rack[0].path("~/.ssh/authorized_keys").write_text("")
    (dot_ssh / "config").write_text(
        f"Host outer\n HostName {rack[0].ip}\n IdentityFile {new_key('outer', rack[0])}\n"
        f"Host {rack[2].ip} {rack[3].ip}\n ProxyJump outer,[{rack[1].ipv6}]:22\n"
        f"Host *\n User {rack.user}\n"
    )
    said = await asyncio.gather(sh(connect(2), CAME_FROM), sh(connect(3), CAME_FROM))
    assert said == [rack[1].ip] * 2
    assert [logins(host) for host in rack] == [1, 1, 1, 1]
    assert len((dot_ssh / "known_hosts").read_text().splitlines()) == 4


async def test_a_jump_host_that_jumps_through_itself_is_named(rack, connect, dot_ssh):
    (dot_ssh / "config").write_text(f"Host *\n ProxyJump {rack[1].ip}\n")
    with pytest.raises(ConfigError, match=r"jumphost loop|ProxyJump none"):
        await connect().open()


async def test_a_jump_carries_bulk_data_and_comes_back_after_a_drop(rack, connect):
    rack[1].configure_sshd("MaxSessions 0")
    # Only the jump host can resolve this name.
    runner = connect("host0", jump_host=rack[1].ip, ssh_user=rack.user)
    data = random.Random(5).randbytes(10_000_000)
    assert await execute(runner, "cat", stdin=data) == (0, data, b"")
    task, _ = await started(runner, "echo up; cat")
    rack[1].drop_ssh()
    with pytest.raises(UnreachableError, match="lost"):
        await task
    assert await sh(runner, CAME_FROM) == rack[1].ip


async def test_errors_say_which_hop_failed(rack, connect):
    jump = f"{rack.user}@{rack[1].ip}"
    with pytest.raises(UnreachableError, match=f"{rack[0].ip}: jump host nobody@.*refused"):
        await connect(jump_host=f"nobody@{rack[1].ip}").open()
    with pytest.raises(UnreachableError, match=r"jump host cannot connect .* Connection refused"):
        await connect(jump_host=jump, port=23).open()
    rack[2].cut()
    with pytest.raises(UnreachableError, match=f"{rack[2].ip} port 22: timed out"):
        await connect(2, jump_host=jump, connect_timeout_s=1.5).open()
    rack[3].configure_sshd("AllowTcpForwarding no")
    with pytest.raises(UnreachableError, match=r"jump host cannot connect .* forbids forwarding"):
        await connect(jump_host=f"{rack.user}@{rack[3].ip}").open()


async def test_a_proxy_command_runs_in_a_shell_and_ends_with_us(rack, connect, pool, tmp_path):
    ssh = f"ssh -F/dev/null -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -i{rack.key}"
    command = f"echo $$ 100%% >{tmp_path}/pid; echo noise >&2; exec {ssh} -W %h:%p %r@{rack[1].ip}"
    assert await sh(connect(ssh_proxy_command=command), CAME_FROM) == rack[1].ip
    pid, percent = (tmp_path / "pid").read_text().split()
    await pool.close()
    assert (percent, os.path.exists(f"/proc/{pid}")) == ("100%", False)


async def test_a_proxy_command_from_the_config_or_before_a_jump(rack, connect, dot_ssh):
    require(shutil.which("nc"), "nc is not installed")
    (dot_ssh / "config").write_text(f"Host box\n ProxyCommand=nc {rack[0].ip} %p\n")
    runner = connect("box")
    assert await sh(runner, "hostname") == "host0"
    await runner.open(fresh=True)
    assert await sh(runner, "hostname") == "host0"
    both = connect(2, jump_host="ops@gate", ssh_proxy_command=f"nc {rack[1].ip} %p")
    assert await sh(both, CAME_FROM) == rack[1].ip


async def test_a_failing_proxy_command_is_quoted(connect):
    with pytest.raises(UnreachableError, match=r"proxy command .*: token expired"):
        await connect(ssh_proxy_command="echo token expired >&2; exit 1").open()
    with pytest.raises(UnreachableError, match=r"proxy command .*: timed out"):
        await connect(ssh_proxy_command="sleep 600", connect_timeout_s=0.2).open()


@pytest.mark.sshd
@pytest.mark.slow
async def test_a_hundred_hosts_at_once_and_thirty_behind_a_default_jump_host(pool):
    with Rack(100) as rack:

        def runner(host, **route):
            login = Login(name=host.name, address=host.ip, user=rack.user, key=rack.key, **route)
            return pool.runner(login, AuthConfig(connect_timeout_s=60))

        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        before = len(os.listdir("/dev/fd"))
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        try:
            names = await asyncio.gather(*(sh(runner(host), "hostname") for host in rack))
            assert names == [host.name for host in rack]
            assert len(os.listdir("/dev/fd")) <= before + 100

            jump = f"{rack.user}@{rack[0].ip}"
            calls = (sh(runner(host, jump_host=jump), CAME_FROM) for host in rack[1:31])
            assert await asyncio.gather(*calls) == [rack[0].ip] * 30
            assert logins(rack[0]) == 2
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            await pool.close()
