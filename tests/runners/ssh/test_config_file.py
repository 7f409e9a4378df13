"""What `ssh -G` says of `~/.ssh/config` is read rightly, and real logins follow it."""

import asyncio
import importlib
import os
import pwd
import shutil
from pathlib import Path

import pytest

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import ConfigError, UnreachableError
from tests.runners.calls import eventually, sh
from tests.support.needs import require


@pytest.fixture
def resolver():
    require(shutil.which("ssh"), "ssh is not installed")
    importlib.import_module("raycluster_sdk.runners.ssh.loading")
    return importlib.import_module("raycluster_sdk.runners.ssh.config").Resolver


async def test_tokens_that_ssh_leaves_are_filled_in_as_it_would(resolver, dot_ssh, monkeypatch):
    monkeypatch.setenv("PLACE", "place")
    tokens = "/%k/%h-%n-%p-%r-%u-%i-%L-%l-%%/${PLACE}/%C"
    (dot_ssh / "config").write_text(
        f"HostName %h.Lan\nHostKeyAlias Pin\nIdentityFile {tokens}\nControlPath {tokens}"
    )
    target = await resolver().resolve("box", "me", 7)
    assert target.identity_files == [target.settings.value("controlpath")]
    assert target.identity_files[0].startswith("/pin/box.lan-box-7-me-")


async def test_paths_keep_their_spaces_and_follow_the_home(resolver, dot_ssh, home):
    (dot_ssh / "config").write_text(
        'UserKnownHostsFile "/my pins/a b" /c\nIdentityFile "~/a key"\nIdentityFile /d\n'
        'IdentityAgent "/Group Containers/agent"\nForwardAgent yes\nSetEnv A="b # c" D=e'
    )
    target = await resolver().resolve("box", None, None)
    assert target.user_known_hosts == [Path("/my pins/a b"), Path("/c")]
    assert target.identity_files == [f"{home}/a key", "/d"]
    assert target.agent == target.forwarded_agent == "/Group Containers/agent"
    assert list(target.options.env) == ["A=b # c", "D=e"]


async def test_an_empty_config_is_as_good_as_none(resolver, dot_ssh, monkeypatch):
    monkeypatch.setenv("LOGNAME", pwd.getpwuid(os.getuid()).pw_name)
    without = await resolver().resolve("Box", None, None)
    (dot_ssh / "config").touch()
    empty = await resolver().resolve("Box", None, None)
    assert (empty.settings.hostname, empty.settings.user) == ("box", without.settings.user)
    assert (empty.user_known_hosts, empty.identity_files) == (without.user_known_hosts, [])
    assert empty.options.encryption_algs == without.options.encryption_algs


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("\n\nPort many", r"config line 3: Bad port"),
        ("Prot 22", r"config: line 1: Bad configuration option: prot"),
        ("\ufeffPort 22", "without a byte order mark"),
    ],
)
async def test_a_bad_file_gets_the_words_of_ssh(resolver, dot_ssh, text, said):
    (dot_ssh / "config").write_text(text)
    with pytest.raises(ConfigError, match=said):
        await resolver().resolve("box", None, None)


async def test_only_a_config_file_needs_ssh(resolver, dot_ssh, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert str(await resolver().resolve("box", "me", None)) == "box port 22"
    (dot_ssh / "config").write_text("Port 7")
    with pytest.raises(ConfigError, match=r"\.ssh/config.*`ssh` program.*none on the PATH"):
        await resolver().resolve("box", "me", None)


async def test_match_commands_run_side_by_side(resolver, dot_ssh, monkeypatch):
    monkeypatch.setenv("SHELL", shutil.which("bash"))
    meet = "touch ~/at-%h; until [[ $(ls ~/at-* | wc -l) = 8 ]]; do sleep 0.02; done"
    (dot_ssh / "config").write_text(f'Match exec "{meet}"\n User met')
    shared = resolver()
    targets = await asyncio.gather(*(shared.resolve(f"h{n}", None, None) for n in range(8)))
    assert [target.options.username for target in targets] == ["met"] * 8


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


async def test_a_match_command_that_hangs_is_ended(resolver, dot_ssh, clock):
    pid = dot_ssh / "pid"
    (dot_ssh / "config").write_text(f'Match exec "echo $$ >{pid}; exec sleep 600"')
    task = asyncio.create_task(resolver().resolve("box", None, None))
    await eventually(lambda: pid.exists() and pid.read_text())
    await cancel(task)
    await eventually(lambda: has_ended(pid.read_text().strip()))
    with pytest.raises(ConfigError, match=r"ran for over 120 s.*Match exec"):
        await clock.hurry(resolver().resolve("box", None, None))


async def test_a_login_follows_all_of_it(rack, connect, dot_ssh):
    require(nc := shutil.which("nc"), "nc is not installed")
    shutil.copy(rack.key, dot_ssh / "pin")
    shutil.copy(rack.key, dot_ssh / f"for-{rack[1].ip}")
    (dot_ssh / "early").write_text("Host second\n IdentityFile ~/.ssh/for-%h\n")
    (dot_ssh / "config").write_text(
        "Include early\n"
        f"Host first\n HostName {rack[0].ip}\n HostKeyAlias pin\n IdentityFile ~/.ssh/%k\n"
        f" ProxyCommand {nc} %h ${{NOT_SET:-22}}\n"
        f"Host second\n HostName {rack[1].ip}\n"
        f'Match exec "test %h = {rack[0].ip} -o %n = second"\n User {rack.user}\n'
        "Host *\n ConnectTimeout 10s\n ServerAliveInterval 1m\n"
    )
    for name, host in (("first", "host0"), ("second", "host1")):
        assert await sh(connect(name, user=None, key=None), "hostname") == host


async def test_keys_pinned_in_a_file_with_tokens_are_held_to(rack, connect, dot_ssh):
    (dot_ssh / "config").write_text(
        f'Host box\n HostName {rack[0].ip}\n UserKnownHostsFile "%d/my pins/%k"'
    )
    await connect("box").open()
    pins = dot_ssh.parent / "my pins/box"
    await connect("box", host_key_policy="strict").open()
    pins.write_text(f"{rack[0].ip} {Path(f'{rack.key}.pub').read_text()}")
    with pytest.raises(UnreachableError, match=r"host key has changed.*my pins/box"):
        await connect("box").open(fresh=True)
