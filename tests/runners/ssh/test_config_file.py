"""`~/.ssh/config` is read as `ssh -G` reads it, and real logins follow it."""

import asyncio
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import ConfigError, UnreachableError
from tests.runners.calls import eventually, sh
from tests.support.needs import require


@pytest.fixture
def resolver(tune):
    from raycluster_sdk.runners.ssh.config import Resolver

    return Resolver


def ssh_g(file, host, user=None, port=None):
    """What OpenSSH makes of the file, as lists of values by keyword."""
    require(shutil.which("ssh"), "ssh is not installed")
    given = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
    settings = {}
    for line in subprocess.check_output(["ssh", "-GTF", file, *given, host], text=True).split("\n"):
        keyword, _, value = line.partition(" ")
        settings.setdefault(keyword, []).append(value)
    return settings


async def assert_same_as_ssh(resolver, file, host, user=None, port=None):
    """ssh takes the home from the user database, so the configs give whole paths."""
    theirs = ssh_g(file, host, user, port)
    target = await resolver().resolve(host, user, port)
    jump, command = target.settings.proxy()
    ours = {
        "hostname": [target.options.host],
        "user": [target.options.username],
        "port": [str(target.options.port)],
        "identitiesonly": ["yes" if target.settings.is_on("identitiesonly") else "no"],
        "identityagent": target.agent and [target.agent],
        "proxyjump": jump and [jump],
        "proxycommand": command and [command],
        "setenv": target.options.env,
    }
    if target.identity_files:
        ours["identityfile"] = target.identity_files
    if target.settings.first("userknownhostsfile"):
        ours["userknownhostsfile"] = [" ".join(map(str, target.user_known_hosts))]
    assert ours == {key: theirs.get(key) for key in ours}, (host, file.read_text())


CONFIGS = {
    "tokens in Match exec": 'Host box\n HostName Real.lan\nMatch exec "test %h:%n = Real.lan:box"\n'
    ' User yes\nMatch !exec "test %p%r = 22yes"\n Port 1',
    "every token": "Host box\n HostName %h.lan\n HostKeyAlias Pin\n User me\n Port 7\n"
    "Host *\n UserKnownHostsFile /k/%k /%h-%n-%p-%r-%u-%i-%L-%l-%% /${PLACE}/%C",
    "tokens in an Include": "Include {folder}/part\nHost box\n HostName 10.0.0.9\n User me",
    "settings that we do not use": "ConnectTimeout 10s\nServerAliveInterval 1m\nControlPath /%C\n"
    "RemoteCommand echo ${UNSET:-x}\nIgnoreUnknown Use*\nUseKeychain yes\nRekeyLimit 1G 1h",
    "shell syntax": "ProxyCommand=aws --profile ${AWS_PROFILE:-default} 'a  b' # kept\nProxyJump j",
    "none comes first": "Host box\n ProxyJump none\nHost other\n ProxyCommand none\n"
    "Host *\n ProxyJump j",
    "quotes": 'IdentityFile "/a b" # c\nIdentityFile=/c\\ d\nIdentityFile = \'/e"f\'\n'
    'IdentityFile /g\\h#i\nSetEnv A="b # c" D=e\nuSeR\t"me"\nPort ssh',
    "a final pass": "Host box\n HostName Real.lan\nMatch final host real.lan\n User late\n"
    "Host real.lan\n Port 9\nMatch canonical\n IdentitiesOnly yes",
    "patterns": "Host b?x !other\n Port 1\nHost * !box\n User rest\nHost BOX\n User upper\n"
    "Match originalhost BOX,x localuser *\n IdentitiesOnly yes",
}


@pytest.mark.parametrize("name", CONFIGS)
async def test_a_config_means_what_it_means_to_ssh(resolver, dot_ssh, monkeypatch, name):
    monkeypatch.setenv("PLACE", "place")
    (dot_ssh / "part").write_text("IdentityAgent /%h-%r\nHost other\n Port 5\n")
    (dot_ssh / "config").write_text(CONFIGS[name].replace("{folder}", str(dot_ssh)))
    for host, user, port in (("box", None, None), ("other", None, None), ("box", "given", 2222)):
        await assert_same_as_ssh(resolver, dot_ssh / "config", host, user, port)


async def test_random_configs_mean_what_they_mean_to_ssh(resolver, dot_ssh):
    dice = random.Random(1)
    patterns = ["a", "b", "*", "?", "*.lan", "a.lan", "!a", "!*.lan"]
    makers = [
        lambda: "Host " + " ".join(dice.sample(patterns, 2)),
        lambda: f"Match {dice.choice(['host', '!host', 'originalhost'])} {dice.choice(patterns)},c",
        lambda: "Match " + dice.choice(["all", "final", "user u1", "final !user u2", "canonical"]),
        lambda: f'Match exec "test %h = {dice.choice(["a", "a.lan"])}"',
        lambda: "HostName " + dice.choice(["%h.lan", "b", "10.0.0.1"]),
        lambda: f"User u{dice.randrange(3)}",
        lambda: f"Port={dice.randrange(1, 99)}",
        lambda: f"IdentityFile /key{dice.randrange(3)}",
        lambda: "UserKnownHostsFile /%h-%p-%r-%k",
        lambda: dice.choice(["ProxyJump j:7", "ProxyCommand nc j 7", "ProxyCommand none"]),
    ]
    for _ in range(int(os.environ.get("SSH_CONFIG_ROUNDS", 40))):
        part, main = ([dice.choice(makers)() for _ in range(size)] for size in (4, 12))
        main.insert(dice.randrange(12), f"Include {dot_ssh}/part")
        (dot_ssh / "part").write_text("\n".join(part))
        (dot_ssh / "config").write_text("\n".join(main))
        await assert_same_as_ssh(resolver, dot_ssh / "config", dice.choice("ab"))


async def test_conditions_that_only_newer_versions_of_ssh_know(resolver, dot_ssh):
    (dot_ssh / "config").write_text(
        "Match host other unheard-of x\n Port many\n"
        "Match localnetwork 203.0.113.0/24\n User away\n"
        "Match localnetwork 203.0.113.0/24,127.0.0.0/8\n User home\n Tag lab\n"
        "Match tagged=lab sessiontype exec\n Port 7\n"
    )
    options = (await resolver().resolve("box", None, None)).options
    assert (options.username, options.port) == ("home", 7)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("Match unheard-of x", "unheard-of is not a known condition"),
        ("Match host", "needs an argument"),
        ("Match localnetwork lan", "'lan' does not appear to be"),
        ('ProxyJump "me', "a quote is never closed"),
        ("Port 70000", "70000 is not a port"),
        ("Compression maybe", "Invalid Compression"),
        ("UserKnownHostsFile ${NOT_SET}/pins", "'NOT_SET' is not set"),
    ],
)
async def test_a_bad_line_is_named(resolver, dot_ssh, text, said):
    (dot_ssh / "config").write_text("Include part")
    (dot_ssh / "part").write_text(f"\n# comment\n{text}")
    with pytest.raises(ConfigError, match=rf"\.ssh/part line 3: .*{said}"):
        await resolver().resolve("box", None, None)


async def test_match_commands_run_side_by_side_and_once(resolver, dot_ssh, monkeypatch):
    monkeypatch.setenv("SHELL", shutil.which("bash"))
    meet = "touch ~/at-%h; until [[ $(ls ~/at-* | wc -l) = 8 ]]; do sleep 0.02; done"
    (dot_ssh / "config").write_text(f'Match exec "echo >>~/once" exec "{meet}"\n User met')
    shared = resolver()
    targets = await asyncio.gather(*(shared.resolve(f"h{n}", None, None) for n in range(8)))
    assert [target.options.username for target in targets] == ["met"] * 8
    assert (Path.home() / "once").read_text() == "\n"


async def test_a_match_command_that_hangs_is_ended(resolver, dot_ssh, tune):
    pid = dot_ssh / "pid"
    (dot_ssh / "config").write_text(f'Match exec "echo $$ >{pid}; exec sleep 600"')
    task = asyncio.create_task(resolver().resolve("box", None, None))
    await eventually(lambda: pid.exists() and pid.read_text())
    await cancel(task)
    await eventually(lambda: not os.path.exists(f"/proc/{pid.read_text().strip()}"))
    tune("ssh.config._COMMAND_TIMEOUT_S", 0.05)
    with pytest.raises(ConfigError, match="Match exec command ran for over"):
        await resolver().resolve("box", None, None)


async def test_a_login_follows_all_of_it_with_no_ssh_installed(rack, connect, dot_ssh, monkeypatch):
    require(nc := shutil.which("nc"), "nc is not installed")
    monkeypatch.setenv("PATH", "/nowhere")
    shutil.copy(rack.key, dot_ssh / "pin")
    shutil.copy(rack.key, dot_ssh / f"for-{rack[1].ip}")
    (dot_ssh / "early").write_text("Host second\n IdentityFile ~/.ssh/for-%h\n")
    (dot_ssh / "config").write_text(
        "Include early\n"
        "Match host other localnetwork 203.0.113.0/24\n Port 1\n"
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
