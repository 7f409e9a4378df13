"""Keys, agents and passwords, and what is said when a login fails."""

import asyncio
import logging
import shutil
import socket
import subprocess
import traceback
from pathlib import Path

import pytest

from raycluster_sdk.errors import ConfigError, UnreachableError
from tests.runners.calls import sh
from tests.runners.ssh.security_key import SecurityKey

SECRET = "corr3ct hörse"
BY_PASSWORD = ("PasswordAuthentication yes",)
BY_CHALLENGE = ("UsePAM yes", "KbdInteractiveAuthentication yes")
# OpenSSH's built-in defaults: the method is offered, but nothing stands behind it.
WITHOUT_PAM = ("UsePAM no", "KbdInteractiveAuthentication yes", "PasswordAuthentication yes")


def allow_password(host, settings=BY_PASSWORD):
    host.run(f"echo 'ops:{SECRET}' | chpasswd", "root")
    host.configure_sshd(*settings)


def secret(form, asked):
    def plain(subject):
        asked.append(subject)
        return SECRET

    async def waiting(subject):
        await asyncio.sleep(0)
        return plain(subject)

    return {"value": SECRET, "callback": plain, "async": waiting}[form]


async def test_user_port_key_and_address_family_are_per_host(rack, connect, new_key):
    rack[1].configure_sshd("Port 2222")
    rack[2].run(f"mkdir .ssh; cp /home/{rack.user}/.ssh/authorized_keys .ssh", "root")
    rsa = new_key("rsa", rack[3], kind=("-t", "rsa", "-b", "2048", "-m", "PEM"))
    runners = (
        connect(rack[0].ipv6),
        connect(1, port=2222),
        connect(2, user="root"),
        connect(3, key=rsa),
    )
    said = await asyncio.gather(*(sh(runner, "echo $USER@$(hostname)") for runner in runners))
    assert said == ["ops@host0", "ops@host1", "root@host2", "ops@host3"]


async def test_default_keys_and_keys_under_the_home_are_found(rack, connect, dot_ssh, new_key):
    shutil.copy(new_key("locked", passphrase=SECRET), dot_ssh / "id_ed25519")
    shutil.copy(rack.key, dot_ssh / "id_rsa")
    assert await sh(connect(0, key=None), "hostname") == "host0"
    assert await sh(connect(1, key="~/.ssh/id_rsa"), "hostname") == "host1"


async def test_a_certificate_beside_the_key_or_in_the_config(rack, connect, new_key, dot_ssh):
    authority, key = new_key("authority"), new_key("signed")
    certify(key, authority, rack.user)
    trust_only(authority, *rack[:2])
    assert await sh(connect(0, key=key), "hostname") == "host0"
    (dot_ssh / "config").write_text("CertificateFile ~/.ssh/certificate\n")
    shutil.move(f"{key}-cert.pub", dot_ssh / "certificate")
    assert await sh(connect(1, key=shutil.copy(key, dot_ssh / "k")), "hostname") == "host1"


def certify(key, authority, user):
    subprocess.run(["ssh-keygen", "-qs", authority, "-I", "t", "-n", user, key], check=True)


def trust_only(authority, *hosts):
    for host in hosts:
        trusted = "cert-authority " + Path(f"{authority}.pub").read_text()
        host.path("~/.ssh/authorized_keys").write_text(trusted)


@pytest.mark.parametrize("kind", [("-t", "ed25519"), ("-t", "rsa", "-b", "2048")], ids=str)
async def test_an_agents_key_logs_in_with_its_certificate(
    rack, connect, new_key, agent, dot_ssh, kind
):
    authority, key = new_key("authority"), new_key("signed", kind=kind)
    trust_only(authority, *rack)
    agent(key)
    subprocess.run(["ssh-keygen", "-qp", "-N", SECRET, "-f", key], check=True, capture_output=True)
    certify(key, authority, rack.user)
    assert await sh(connect(0, key=key), "hostname") == "host0"
    for suffix in ("", "-cert.pub"):
        shutil.copy(key + suffix, dot_ssh / f"id_rsa{suffix}")
    assert await sh(connect(1, key=None), "hostname") == "host1"
    # Password managers keep the private half to themselves.
    Path(key).unlink()
    for host, name in ((2, key), (3, f"{key}.pub")):
        (dot_ssh / "config").write_text(f"IdentitiesOnly yes\nIdentityFile {name}")
        assert await sh(connect(host, key=None), "hostname") == f"host{host}"


async def test_a_renewed_certificate_is_used_at_the_next_login(rack, connect, new_key):
    authority, key = new_key("authority"), new_key("signed")
    trust_only(authority, rack[0])
    certify(key, authority, "someone-else")
    with pytest.raises(UnreachableError, match="refused"):
        await connect(key=key).open()
    certify(key, authority, rack.user)
    assert await sh(connect(key=key), "hostname") == "host0"


async def test_a_security_key_signs_through_the_agent(
    rack, connect, dot_ssh, new_key, tmp_path_factory, monkeypatch
):
    key, file, path = SecurityKey(), dot_ssh / "token", tmp_path_factory.mktemp("agent") / "s"
    key.write(file)
    rack[0].path("~/.ssh/authorized_keys").write_text(key.public_line)
    (dot_ssh / "config").write_text(f"IdentitiesOnly yes\nIdentityFile {file}")
    with pytest.raises(UnreachableError, match=r"refused.*security key.*ssh-add"):
        await connect(0, key=None).open()
    monkeypatch.setenv("SSH_AUTH_SOCK", str(path))
    async with await asyncio.start_unix_server(key.serve_agent, path):
        assert await sh(connect(0, key=None), "hostname") == "host0"
        assert "ED25519-SK" in rack[0].sshd_log()
        trust_only(authority := new_key("authority"), rack[1])
        certify(file, authority, rack.user)
        assert await sh(connect(1, key=None), "hostname") == "host1"
        assert "ED25519-SK-CERT" in rack[1].sshd_log()


async def test_unusable_key_files_are_config_errors(rack, connect, new_key, tmp_path):
    locked = new_key("locked", rack[0], passphrase=SECRET)
    for settings, message in [
        ({"key": str(tmp_path / "missing")}, "missing does not exist"),
        ({"key": str(tmp_path)}, "cannot read"),
        ({"key": f"{rack.key}.pub"}, "not a private key"),
        ({"key": locked}, "set auth.ssh_passphrase, or add the key to your agent"),
        ({"key": locked, "ssh_passphrase": "wrong"}, "does not open"),
        ({"key": locked, "ssh_passphrase": lambda _: None}, "must return a string"),
        ({"key": locked, "ssh_passphrase": lambda _: 1 / 0}, "raised ZeroDivisionError"),
    ]:
        with pytest.raises(ConfigError, match=message):
            await connect(**settings).open()
    assert "Connection" not in rack[0].sshd_log()


@pytest.mark.parametrize("form", ["value", "callback", "async"])
async def test_a_passphrase_is_asked_for_once_for_all_hosts(rack, connect, new_key, form):
    key, asked = new_key("locked", *rack, passphrase=SECRET), []
    passphrase = secret(form, asked)
    calls = (sh(connect(n, key=key, ssh_passphrase=passphrase), "hostname") for n in range(4))
    assert await asyncio.gather(*calls) == [host.name for host in rack]
    assert asked == ([] if form == "value" else [key])


async def test_the_agent_serves_alone_and_for_a_locked_key(rack, connect, new_key, agent):
    key = new_key("key", *rack)
    agent(key)
    assert await sh(connect(0, key=None), "hostname") == "host0"
    agent("-D")
    agent(*(new_key(f"other{n}") for n in range(8)), key)
    subprocess.run(["ssh-keygen", "-qp", "-N", SECRET, "-f", key], check=True, capture_output=True)
    # A named key goes first, or the agent's others would use up sshd's tries.
    assert await sh(connect(1, key=key), "hostname") == "host1"
    assert await sh(connect(2), "hostname") == "host2"
    with pytest.raises(UnreachableError, match="name the right key"):
        await connect(3, key=None).open()
    allow_password(rack[3])
    assert await sh(connect(3, key=None, ssh_password=SECRET), "hostname") == "host3"


async def test_the_agent_is_forwarded_only_on_request(rack, connect, agent, dot_ssh):
    agent(rack.key)
    (dot_ssh / "config").write_text(f"Host {rack[0].ip}\n ForwardAgent yes\n")
    assert await sh(connect(0), "ssh-add -l | grep -c ED25519") == "1"
    assert await sh(connect(1), "echo ${SSH_AUTH_SOCK-none}") == "none"


async def test_a_dead_agent_is_passed_over(connect, monkeypatch, tmp_path):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(tmp_path / "gone"))
    assert await sh(connect(), "hostname") == "host0"


@pytest.mark.parametrize(
    ("form", "settings"),
    [("value", BY_PASSWORD), ("callback", BY_CHALLENGE), ("async", WITHOUT_PAM)],
)
async def test_a_password_is_asked_for_only_where_needed(rack, connect, form, settings, caplog):
    caplog.set_level(logging.DEBUG)
    allow_password(rack[0], settings)
    asked = []
    password = secret(form, asked)
    await connect(ssh_password=password).open()
    runner = connect(key=None, ssh_password=password)
    await runner.open()
    await runner.open(fresh=True)
    assert await sh(runner, "hostname") == "host0"
    assert asked == ([] if form == "value" else [rack[0].ip])
    assert SECRET not in caplog.text


async def test_a_slow_callback_does_not_count_against_the_timeout(rack, connect, clock):
    async def slow(_):
        clock.skip(600)
        await asyncio.sleep(0.01)
        return SECRET

    allow_password(rack[0])
    assert await sh(connect(key=None, ssh_password=slow), "echo in") == "in"


async def test_a_wrong_password_is_sent_once_and_never_shown(rack, connect):
    allow_password(rack[0], WITHOUT_PAM)
    runner = connect(key=None, ssh_password=SECRET.upper())
    for _ in range(3):
        errors = await asyncio.gather(*(sh(runner, "id") for _ in range(5)), return_exceptions=True)
        assert all("login as ops was refused" in error.reason for error in errors)
        assert SECRET.upper() not in "".join(traceback.format_exception(errors[0]))
    assert rack[0].sshd_log().count("Failed password") == 1


async def test_a_refused_key_is_not_hammered_but_can_be_let_in(rack, connect, new_key, clock):
    rack[0].configure_sshd("LogLevel VERBOSE")
    key = new_key("stranger")
    for _ in range(10):
        with pytest.raises(UnreachableError, match=r"refused .*check ssh_user and ssh_private_key"):
            await connect(key=key).open()
    assert rack[0].sshd_log().count("Failed publickey") == 2
    clock.skip(5)
    rack[0].path("~/.ssh/authorized_keys").write_text(Path(f"{key}.pub").read_text())
    assert await sh(connect(key=key), "hostname") == "host0"


async def test_a_refused_login_names_an_identity_file_that_is_missing(connect, new_key, dot_ssh):
    (dot_ssh / "config").write_text(f"IdentityFile {new_key('stranger')}\nIdentityFile /gone")
    with pytest.raises(UnreachableError, match="The IdentityFile /gone of the SSH config does not"):
        await connect(key=None).open()


async def test_unreachable_hosts_are_named_with_the_cause(rack, connect):
    with pytest.raises(UnreachableError, match=r"port 23: connection refused; check that sshd"):
        await connect(0, port=23).open()
    rack[1].cut()
    with pytest.raises(UnreachableError, match=r"cannot reach gpu: .*timed out.*connect_timeout_s"):
        await connect(1, name="gpu", connect_timeout_s=0.3).open()
    rack[2].run("kill -STOP $(cat /run/sshd.pid)", "root")
    with pytest.raises(UnreachableError, match="timed out"):
        await connect(2, connect_timeout_s=0.3).open()


async def test_a_name_that_does_not_resolve(connect, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(UnreachableError, match="does not resolve"):
        await connect("typo.invalid").open()


async def test_connections_dropped_by_max_startups_are_tried_again(rack, connect):
    rack[0].configure_sshd("MaxStartups 3")
    calls = (sh(connect(name=f"name{n}"), "echo in") for n in range(6))
    assert await asyncio.gather(*calls) == ["in"] * 6
    assert "MaxStartups" in rack[0].sshd_log()
