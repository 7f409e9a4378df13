"""What surrounds a start command: limits, temp folders, old sessions and Ray's logs."""

import re

import pytest

from raycluster_sdk import Cluster
from tests.node.tools import failure, install_standin
from tests.support.clusters import eventually
from tests.support.real import leftovers

# Stands in for `ray`: prints what it was given, makes a session, logs an error and fails.
FAILING_RAY = r"""
ray() {
    for word; do [[ $word == --temp-dir=* ]] && temp=${word#*=}; done
    session=$temp/session_$(date +%s%N)
    mkdir -p $session/logs && ln -sfn $session $temp/session_latest && sleep 0.02
    echo "temp $temp in $(realpath $temp), files $(ulimit -Sn)"
    printf '[2026-01-01 00:00:00,000 %s 7 7] (raylet) main.cc:1: %s\n' I Chatter C 'No room' \
        >$session/logs/raylet.out
    eval "$THEN"; return 1
}
"""


@pytest.fixture
def host(rack):
    rack[0].path("~/.bashrc").write_text("[[ $- == *i* ]] || ulimit -Sn 1024\n" + FAILING_RAY)
    return rack[0]


async def test_a_failed_start_shows_rays_logs_and_old_sessions_go(rack, host):
    async with Cluster(rack.config(workers=())) as cluster:
        made = []
        for _ in range(5):
            said = (await failure(cluster.up())).output
            made.append(host.run("readlink /tmp/ray-*/*/session_latest").strip())
        assert said.endswith("raylet.out: No room")
        assert "Chatter" not in said
        assert f"files {min(int(host.run('ulimit -Hn')), 2**20)}\n" in said
        assert host.run("ls -d /tmp/ray-*/*/session_[0-9]*").split() == made[-3:]
        await cluster.down()
    await eventually(lambda: leftovers(host) == [], 5)


@pytest.mark.parametrize(
    ("said", "commands", "tries"),
    [
        ("Timed out waiting for file", [], 3),
        ("Timed out waiting for file", ["$RAY_START_COMMAND"], 1),
        ("Something else", [], 1),
    ],
)
async def test_only_our_own_command_is_repeated_when_ray_loses_patience(
    rack, host, said, commands, tries
):
    env = {"THEN": f"echo >>tries; sed -i 's/No room/{said}/' $session/logs/raylet.out"}
    config = rack.config(workers=(), env=env, head_start_ray_commands=commands)
    async with Cluster(config) as cluster:
        assert (await failure(cluster.up())).output.endswith(said)
    assert host.path("~/tries").read_text() == "\n" * tries


@pytest.mark.parametrize(("params", "times"), [({}, 1), ({"include-dashboard": True}, 3)])
async def test_a_late_dashboard_is_not_insisted_on_unless_the_config_does(
    rack, host, params, times
):
    env = {"THEN": 'echo "$*" >>tries; echo "Failed to start the dashboard "'}
    async with Cluster(
        rack.config(workers=(), env=env, ray={"head_start_params": params})
    ) as cluster:
        await failure(cluster.up())
    tries = host.path("~/tries").read_text()
    assert (tries.count("\n"), tries.count("--include-dashboard")) == (3, times)


async def test_a_start_that_is_cut_off_shows_rays_logs(rack, host):
    config = rack.config(workers=(), env={"THEN": "sleep 1000"}, update={"ready_timeout_s": 3})
    async with Cluster(config) as cluster:
        error = await failure(cluster.up())
    assert isinstance(error, TimeoutError)
    assert "raylet.out: No room" in error.output
    await eventually(lambda: not host.processes(), 5)


@pytest.mark.parametrize(
    ("settings", "base", "linked"),
    [
        ({"env": {"RAY_TMPDIR": "/var/tmp/a/", "TMPDIR": "/nowhere"}}, "/var/tmp/a", False),
        ({"activate": "set -euC; export TMPDIR=/var/tmp/a"}, "/var/tmp/a", False),
        (
            {"env": {"TMPDIR": "/var/tmp/far-too-long-for-a-socket"}},
            "/var/tmp/far-too-long-for-a-socket",
            True,
        ),
        ({"activate": "export SLURM_JOB_ID=7 TMPDIR=/var/tmp/7"}, "/var/tmp/7", True),
        ({"env": {"RAY_TMPDIR": "/var/tmp/a $b"}}, "/var/tmp/a $b", True),
    ],
)
async def test_the_temp_folder_follows_the_variables(rack, host, settings, base, linked):
    host.run(f"mkdir -p '{base}/ray'")
    async with Cluster(rack.config(workers=(), **settings)) as cluster:
        said = (await failure(cluster.up())).output
        given, real = re.search(r"(?m)^temp (.*) in (.*), files", said).groups()
        assert real.startswith(f"{base}/ray-")
        assert (len(given) <= 36, given != real) == (True, linked)
        assert said.endswith("raylet.out: No room")
        await cluster.down()
    assert host.run(f"ls '{base}'") == "ray\n"
    await eventually(lambda: leftovers(host) == [], 5)


@pytest.mark.parametrize("base", ["/proc/none", "relative"])
async def test_an_unusable_temp_folder_is_named(rack, host, base):
    async with Cluster(rack.config(workers=(), env={"RAY_TMPDIR": base})) as cluster:
        assert f"RAY_TMPDIR is {base}, but" in str(await failure(cluster.up()))


async def test_in_the_users_temp_folder_only_our_old_sessions_go(rack, host):
    install_standin(host)
    host.run("mkdir -p /tmp/ray/session_0")
    for n in range(1, 6):
        commands = [f"~/standin /tmp/ray/session_{n}; false"]
        config = rack.config(workers=(), head_start_ray_commands=commands)
        async with Cluster(config) as cluster:
            await failure(cluster.up())
    assert host.run("ls /tmp/ray").split() == [f"session_{n}" for n in (0, 3, 4, 5)]
