"""Callers that are not Linux: Windows, the old bash of macOS, and no bash at all."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from raycluster_sdk import Cluster, ClusterConfig, ConfigError
from raycluster_sdk.runners.engine.options import expand_run_options
from raycluster_sdk.runners.engine.registry import CallerLogins
from tests.support.containers import write_program


def test_a_windows_caller_works_over_ssh_and_is_sent_to_wsl_for_the_rest(rack):
    """WINDOWS_PYTHON may give the command of a real one, such as `wine python.exe`."""
    python = shlex.split(os.environ.get("WINDOWS_PYTHON", "")) or [sys.executable]
    program = Path(__file__).with_name("windows_caller.py")
    argv = [*python, program, rack[0].ip, rack.user, rack.key]
    done = subprocess.run(argv, input="", capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "mounted 61 0d 0a 62 1a 0a",
        "jumped 1",
        f"pinned {rack[0].ip}",
        "containers True",
        "engine True",
        "local True",
    ], done.stdout + done.stderr


async def test_a_mac_is_told_that_it_cannot_be_a_node(monkeypatch):
    config = ClusterConfig.local(workers=0)
    monkeypatch.setattr("raycluster_sdk.node.connections.sys", SimpleNamespace(platform="darwin"))
    async with Cluster(config) as cluster:
        with pytest.raises(ConfigError, match="nodes must run Linux"):
            await cluster.up()


@pytest.fixture
def programs(home, monkeypatch):
    """The only folder on the PATH."""
    (home / "bin").mkdir()
    (home / "vars").write_text("FROM_FILE=1\n")
    monkeypatch.setenv("TOKEN", "t")
    monkeypatch.setenv("REAL_BASH", shutil.which("bash"))
    monkeypatch.setenv("PATH", str(home / "bin"))
    return home / "bin"


async def test_logins_and_run_options_need_no_shell(home, programs):
    (home / ".docker").mkdir()
    (home / ".docker/config.json").write_text('{"credsStore": "desktop"}')
    assert await CallerLogins().find("r.test") is None
    helper = programs / "docker-credential-desktop"
    answer = json.dumps({"Username": "me", "Secret": "for %s"})
    helper.write_text(f"#!{sys.executable}\nprint({answer!r} % input())")
    helper.chmod(0o755)
    assert (await CallerLogins().find("r.test"))["password"] == "for r.test"

    body = await expand_run_options(None, "head", ["--env-file vars -e TOKEN -v ./src:/src"])
    assert body == {
        "Env": ["FROM_FILE=1", "TOKEN=t"],
        "HostConfig": {"Binds": [f"{home}/src:/src"]},
    }
    with pytest.raises(ConfigError, match="no bash to expand them"):
        await expand_run_options(None, "head", ["-u $(id -u)"])


async def test_run_options_expand_without_the_read_of_bash_4(home, programs):
    refuse = 'case "$*" in *" -N "*) exit 2;; esac; BASH_COMPAT=3.2 exec "$REAL_BASH" "$@"'
    write_program(programs / "bash", refuse)
    # It inherits the pipe that the answer comes through, and lasts as long as the test.
    daemon = "while [ -e ~/vars ]; do /bin/sleep 0.1; done &"
    (home / ".bashrc").write_text(f"echo hello; export LOGIN=1; {daemon}")
    options = ["--env-file ~/vars -e LOGIN -e A=$(echo $TOKEN)"]
    try:
        body = await expand_run_options(None, "head", options)
    finally:
        (home / "vars").unlink()
    assert body == {"Env": ["FROM_FILE=1", "LOGIN=1", "A=t"]}
