"""The scripts that run a service, with real bash. systemd, logind and cron are scripted."""

import os
import shlex
import shutil
import signal
import subprocess

import pytest

from raycluster_sdk.model.service import Launcher
from raycluster_sdk.node import services
from raycluster_sdk.node.processes import OUTLIVE_LOGIN
from raycluster_sdk.node.services import Program
from tests.support.host import wait_until
from tests.support.needs import require

SLEEPER = Program(run="exec sleep 100")
# Each notes its call. systemctl starts the unit's command, whose escapes are printf's too.
TOOLS = {
    "systemctl": r"""
        [[ $* == *'enable --now'* ]] || exit 0
        read -r shell flag path < <(sed -n 's/^ExecStart=//p' ~/.config/systemd/user/${!#}.service)
        path=$(printf %b "$path" | sed 's/%%/%/g; s/\$\$/$/g')
        setsid "$shell" "$flag" "$path" </dev/null &>/dev/null &""",
    "loginctl": """
        file=$TOP/linger/$(id -un)
        if [[ $2 == enable-linger ]]; then touch "$file"; else rm "$file"; fi""",
    "pkcheck": "[[ ! -e $TOP/forbidden ]]",
    "id": "echo ann",
    "busctl": """
        [[ $1 == get-property ]] && exec cat "$TOP/logind"
        echo "0::/$8" >"$TOP/cgroup\"""",
    "crontab": """
        case $1 in
        -l) cat "$TOP/crontab" ;;
        -r) rm "$TOP/crontab" ;;
        *) cat >"$TOP/crontab" ;;
        esac""",
}


class Host:
    """Stands for a `NodeShell`, with the system's own folders moved below `top`."""

    in_container = False

    def __init__(self, top, home):
        self.top, self.home = top, top / home
        self.state = self.home / ".local/state/raycluster_sdk/demo/a"
        self.folder = self.state / "services/door"
        for folder in (self.state, top / "bin", top / "linger"):
            folder.mkdir(parents=True)
        (top / "cgroup").write_text("0::/user.slice/session-3.scope\n")
        (top / "logind").write_text("b false\nas 0\nas 0\n")
        (top / "calls").touch()
        for name, text in TOOLS.items():
            (top / "bin" / name).write_text(f'#!/bin/bash\necho {name} "$*" >>"$TOP/calls"\n{text}')
            (top / "bin" / name).chmod(0o755)

    async def script(self, _purpose, text):
        moved = {
            "/run/systemd/system": '"$TOP"',
            "/var/lib/systemd/linger": "$TOP/linger",
            "/proc/$$/cgroup": '"$TOP/cgroup"',
            "((UID == 0))": "false",
        }
        for path, ours in moved.items():
            text = text.replace(path, ours)
        env = {"HOME": self.home, "TOP": self.top, "PATH": f"{self.top}/bin:/usr/bin:/bin"}
        (self.top / "script").write_text(f"state={shlex.quote(str(self.state))}\n{text}")
        argv = ["bash", "--norc", self.top / "script"]
        done = subprocess.run(argv, env=env, capture_output=True, text=True, start_new_session=True)
        if done.returncode:
            raise RuntimeError(done.stderr)

    @property
    def pid(self):
        return int((self.folder / "pid").read_text() or 0)

    @property
    def calls(self):
        return (self.top / "calls").read_text()

    @property
    def lingers(self):
        return (self.top / "linger/ann").exists()


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/cmdline") as file:
            return bool(file.read())
    except OSError:
        return False


@pytest.fixture(params=["ann"])
async def host(tmp_path, request):
    host = Host(tmp_path, request.param)
    yield host
    await host.script("", services.REMOVE_ALL)


any_home = pytest.mark.parametrize("host", ["ann", "it's 100% $HOME"], indirect=True)


async def test_it_is_started_again_left_alone_and_removed(host):
    await services.install(host, "door", SLEEPER, Launcher.PROCESS)
    first = host.pid
    await services.install(host, "door", SLEEPER, Launcher.PROCESS)
    assert host.pid == first
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: host.pid not in (0, first), "a second start", 10)
    second = host.pid
    await services.remove(host, "door")
    assert not is_alive(second)
    assert not list(host.state.iterdir())


async def test_new_files_are_verified_first_and_then_reloaded(host):
    def program(text):
        verify = "grep -q good conf || ! echo 'conf is bad'"
        return Program(run=SLEEPER.run, files={"conf": text}, verify=verify, reload="cp conf seen")

    await services.install(host, "door", program("good"), Launcher.PROCESS)
    first = host.pid
    with pytest.raises(RuntimeError, match="conf is bad"):
        await services.install(host, "door", program("bad"), Launcher.PROCESS)
    assert (host.folder / "conf").read_text() == "good"
    await services.install(host, "door", program("good too"), Launcher.PROCESS)
    assert (host.pid, (host.folder / "seen").read_text()) == (first, "good too")
    assert (host.folder / "conf").stat().st_mode & 0o077 == 0


@any_home
async def test_the_users_own_cron_jobs_stay(host):
    table, own = host.top / "crontab", "MAILTO=ann\n0 3 * * * backup # nightly\n"
    table.write_text(own)
    await services.install(host, "door", SLEEPER, Launcher.CRON)
    at_boot, _ = table.read_text().removeprefix(own).splitlines()
    # cron would end the command at any other %.
    assert at_boot.count("%") == at_boot.count("\\%")
    words = shlex.split(at_boot.replace("\\%", "%"))
    assert (words[0], words[3]) == ("@reboot", f"{host.folder}/keep")
    await services.remove(host, "door")
    assert table.read_text() == own


@any_home
async def test_a_user_unit_is_valid_and_leaves_nothing(host):
    require(shutil.which("systemd-analyze"), "this needs systemd-analyze")
    await services.install(host, "door", SLEEPER, Launcher.SYSTEMD)
    pid, (unit,) = host.pid, host.home.glob(".config/systemd/user/*.service")
    assert is_alive(pid)
    assert host.lingers
    env = {"XDG_RUNTIME_DIR": host.top, "HOME": host.top, "PATH": os.environ["PATH"]}
    argv = ["systemd-analyze", "verify", "--user", "--man=no", unit]
    verdict = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert (verdict.returncode, unit.name in verdict.stderr) == (0, False), verdict.stderr
    await host.script("", services.REMOVE_ALL)
    assert not is_alive(pid)
    assert not host.lingers
    assert [each.name for each in host.home.iterdir()] == [".local"]


async def test_a_linger_that_was_on_stays_on(host):
    (host.top / "linger/ann").touch()
    await services.install(host, "door", SLEEPER, Launcher.SYSTEMD)
    await host.script("", services.REMOVE_ALL)
    assert host.lingers
    assert "loginctl" not in host.calls


@pytest.mark.parametrize(
    ("logind", "kills"),
    [
        ("b false\nas 0\nas 0", False),
        ("b true\nas 0\nas 0", True),
        ('b true\nas 0\nas 2 "root" "ann"', False),
        ('b true\nas 1 "anna"\nas 0', False),
        ('b false\nas 2 "bob" "ann"\nas 0', True),
    ],
)
async def test_a_start_leaves_a_login_that_logind_would_kill(host, logind, kills):
    (host.top / "logind").write_text(f"{logind}\n")
    await host.script("", OUTLIVE_LOGIN)
    assert ("raycluster-" in (host.top / "cgroup").read_text(), host.lingers) == (kills, kills)
    assert not (host.state / "dies_with_login").exists()
    await host.script("", services.REMOVE_ALL)
    assert not host.lingers


async def test_a_login_that_may_not_be_left_is_noted_until_it_may(host):
    (host.top / "logind").write_text("b true\nas 0\nas 0\n")
    (host.top / "forbidden").touch()
    await host.script("", OUTLIVE_LOGIN)
    assert (host.state / "dies_with_login").exists()
    (host.top / "linger/ann").touch()
    await host.script("", OUTLIVE_LOGIN)
    assert not (host.state / "dies_with_login").exists()
