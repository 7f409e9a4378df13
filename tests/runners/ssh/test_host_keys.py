"""The three host key policies, with known_hosts files that OpenSSH reads and writes too."""

import asyncio
import shlex
import subprocess
from pathlib import Path

import pytest

from raycluster_sdk.errors import UnreachableError
from tests.runners.calls import logins, sh


def host_key(host):
    return " ".join(host.run("ssh-keygen -yf /etc/ssh/host_key", "root").split()[:2])


def change_key(host, kind="ed25519"):
    host.run(f"cd /etc/ssh; rm host_key*; ssh-keygen -qt {kind} -N '' -f host_key", "root")
    host.configure_sshd()


async def test_new_keys_are_saved_once_in_a_form_that_ssh_accepts(rack, connect, home):
    rack[1].configure_sshd("Port 2222")
    runners = connect(0), connect(0, name="twin"), connect(1, port=2222), connect(rack[2].ipv6)
    await asyncio.gather(*(runner.open() for runner in runners))
    file = home / ".ssh/known_hosts"
    names = sorted(line.split()[0] for line in file.read_text().splitlines())
    assert names == [rack[0].ip, f"[{rack[1].ip}]:2222", rack[2].ipv6]
    assert file.parent.stat().st_mode & 0o777 == 0o700
    strict = ["-F/dev/null", "-oStrictHostKeyChecking=yes", f"-oUserKnownHostsFile={file}"]
    for address, port in ((rack[1].ip, 2222), (rack[2].ipv6, 22)):
        login = [f"-i{rack.key}", f"-p{port}", f"{rack.user}@{address}"]
        subprocess.run(["ssh", "-n", *strict, *login, "true"], check=True)


async def test_a_strict_ssh_config_holds_unless_a_policy_is_given(rack, connect, dot_ssh):
    (dot_ssh / "config").write_text(f"Host * !{rack[1].ip}\n StrictHostKeyChecking yes")
    for runner in (connect(), connect(1, jump_host=f"{rack.user}@{rack[0].ip}")):
        with pytest.raises(UnreachableError, match="has StrictHostKeyChecking yes"):
            await runner.open()
    assert (logins(rack[0]), (dot_ssh / "known_hosts").exists()) == (0, False)
    await connect(1).open()
    await connect(host_key_policy="accept-new").open()
    assert await sh(connect(), "hostname") == "host0"


@pytest.mark.parametrize("setting", ["no", "off"])
async def test_a_lax_ssh_config_lets_no_changed_key_pass(rack, connect, dot_ssh, setting):
    (dot_ssh / "config").write_text(f"StrictHostKeyChecking {setting}")
    await connect().open()
    change_key(rack[0])
    with pytest.raises(UnreachableError, match="host key has changed"):
        await connect().open(fresh=True)


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
async def test_a_changed_key_is_refused_and_the_remedy_works(rack, connect, kind):
    await connect().open()
    change_key(rack[0], kind)
    with pytest.raises(UnreachableError, match="host key has changed") as refused:
        await connect().open(fresh=True)
    assert logins(rack[0]) == 1
    remedy = shlex.split(refused.value.reason.partition("run: ")[2])
    subprocess.run(remedy, check=True, capture_output=True)
    await connect().open()
    await connect().open(fresh=True)
    assert await sh(connect(), "hostname") == "host0"


async def test_strict_needs_the_key_and_reads_an_untidy_hashed_file(rack, connect, dot_ssh):
    with pytest.raises(UnreachableError, match=r"SHA256:.* not in known_hosts.*strict"):
        await connect(0, host_key_policy="strict").open()
    file = dot_ssh / "known_hosts"
    assert not file.exists()
    file.write_text(f"{rack[0].ip} {host_key(rack[0])}\n")
    subprocess.run(["ssh-keygen", "-Hf", file], check=True, capture_output=True)
    junk = f"junk\n@odd a b c\n|1|x y z\n{rack[0].ip} ssh-rsa AAAA\n@revoked a b\n".encode()
    wildcard = f"{rack[1].ip[:-1]}?,!{rack[2].ip} {host_key(rack[1])} comment".encode()
    file.write_bytes(b"\xff\n" + junk + file.read_bytes() + wildcard)
    for host in (0, 1):
        assert await sh(connect(host, host_key_policy="strict"), "hostname") == f"host{host}"
    await connect(2).open()
    assert file.read_bytes().endswith(wildcard + f"\n{rack[2].ip} {host_key(rack[2])}\n".encode())


async def test_off_neither_checks_nor_saves(rack, connect, dot_ssh):
    line = f"{rack[0].ip} {host_key(rack[1])}\n"
    (dot_ssh / "known_hosts").write_text(line)
    assert await sh(connect(host_key_policy="off"), "hostname") == "host0"
    assert (dot_ssh / "known_hosts").read_text() == line


async def test_another_port_is_another_host(rack, connect, dot_ssh):
    (dot_ssh / "known_hosts").write_text(f"{rack[0].ip} {host_key(rack[1])}\n")
    change_key(rack[0], "ecdsa")
    for host in rack[:2]:
        host.configure_sshd("Port 2222")
    assert await sh(connect(port=2222), "hostname") == "host0"
    # As for ssh, a key that is listed without the port is good on any port.
    (dot_ssh / "known_hosts").write_text(f"{rack[1].ip} {host_key(rack[1])}\n")
    assert await sh(connect(1, port=2222, host_key_policy="strict"), "hostname") == "host1"


async def test_a_host_with_only_sha1_rsa_needs_to_be_allowed(rack, connect, dot_ssh):
    change_key(rack[0], "rsa -b 2048")
    rack[0].configure_sshd("HostKeyAlgorithms ssh-rsa")
    for pinned in ("", f"{rack[0].ip} {host_key(rack[0])}\n"):
        (dot_ssh / "known_hosts").write_text(pinned)
        with pytest.raises(UnreachableError, match=r"HostKeyAlgorithms \+ssh-rsa"):
            await connect().open()
    (dot_ssh / "config").write_text("HostKeyAlgorithms +ssh-rsa")
    assert await sh(connect(), "hostname") == "host0"


async def test_a_revoked_key_is_refused(rack, connect, dot_ssh):
    (dot_ssh / "known_hosts").write_text(f"@revoked * {host_key(rack[0])}\n")
    with pytest.raises(UnreachableError, match="revoked"):
        await connect().open()


async def test_host_certificates(rack, connect, dot_ssh, new_key):
    authority = new_key("authority")
    for host in rack[:2]:
        public = host.path("/tmp/key.pub")
        public.write_text(host_key(host))
        subprocess.run(["ssh-keygen", "-qhs", authority, "-It", "-n", host.ip, public], check=True)
        host.configure_sshd("HostCertificate /tmp/key-cert.pub")
    # Without the authority, the plain key serves.
    assert await sh(connect(0), "hostname") == "host0"
    (dot_ssh / "known_hosts").write_text(
        "@cert-authority * " + Path(f"{authority}.pub").read_text()
    )
    assert await sh(connect(1, host_key_policy="strict"), "hostname") == "host1"
    with pytest.raises(UnreachableError, match="not signed by the authority"):
        await connect(2).open()


async def test_the_config_chooses_the_file_and_the_name(rack, connect, dot_ssh):
    (dot_ssh / "config").write_text("UserKnownHostsFile ~/keys/lan\nHostKeyAlias box\n")
    await connect().open()
    assert (dot_ssh.parent / "keys/lan").read_text() == f"box {host_key(rack[0])}\n"


async def test_a_key_that_cannot_be_saved_is_still_held_to(rack, connect, dot_ssh):
    (dot_ssh / "known_hosts").mkdir()
    await connect().open()
    change_key(rack[0])
    with pytest.raises(UnreachableError, match="changed since the last connection"):
        await connect().open(fresh=True)
