"""`down` stops what can be stopped, and never succeeds over a Ray of ours that still runs."""

import asyncio
import shutil

import pytest

from raycluster_sdk import Cluster, NotRunningError
from tests.node.tools import allow_sudo, failure, install_standin
from tests.support.clusters import eventually
from tests.support.needs import require
from tests.support.real import leftovers, raylets

STANDIN = "/home/ops/standin /var/tmp/session_1"


@pytest.fixture
def host(rack):
    require(shutil.which("sudo"), "needs sudo")
    install_standin(rack[0])
    return rack[0]


def starting_with(rack, command):
    return Cluster(rack.config(workers=(), head_start_ray_commands=[command]))


async def test_a_read_only_home_does_not_keep_processes_alive(rack, host):
    config = rack.config(workers=(), setup_commands=["setsid sleep 888 &", "false"])
    async with Cluster(config) as cluster:
        await failure(cluster.up())
        host.run("mount -o remount,bind,ro /home", "root")
        assert "Read-only file system" in str(await failure(cluster.down()))
        assert "sleep 888" not in host.processes().values()
        host.run("mount -o remount,bind,rw /home", "root")
        await cluster.down()
    await eventually(lambda: leftovers(host) == [], 5)


@pytest.mark.parametrize(
    ("prefix", "rule"),
    [
        ("sudo", "ALL=(ALL) NOPASSWD: ALL"),
        ("sudo -u nobody", "ALL=(nobody) NOPASSWD: ALL"),
        ("env -i", "ALL=(nobody) /bin/false"),
    ],
)
async def test_a_ray_without_our_markers_is_stopped(rack, host, prefix, rule):
    allow_sudo(host, rule)
    async with starting_with(rack, f"{prefix} {STANDIN}") as cluster:
        error = await failure(cluster.up())
        assert isinstance(error, NotRunningError)
        assert "was stopped" in str(error)
        assert raylets(host) == []
        await cluster.down()
    await eventually(lambda: leftovers(host) == [], 5)


async def test_down_stops_a_ray_that_sudo_started_late_and_no_other(rack, host):
    allow_sudo(host)
    late = f"sudo sh -c '(until [ -e go ]; do sleep 0.1; done; {STANDIN}) >/dev/null 2>&1 &'"
    async with starting_with(rack, late) as cluster:
        await failure(cluster.up())
        host.run("/home/ops/standin /var/tmp/theirs", "root")
        theirs = raylets(host)
        host.run("touch go")
        await eventually(lambda: len(raylets(host)) == 2)
        await cluster.down()
    assert raylets(host) == theirs


@pytest.mark.parametrize(
    ("prefix", "rule", "cause"),
    [
        ("sudo", "ALL=(ALL) NOPASSWD: /home/ops/standin", "`sudo -n kill` is not allowed"),
        ("sudo setsid -w", "ALL=(ALL) NOPASSWD: ALL", "session or service of its own"),
    ],
)
async def test_down_fails_while_a_ray_that_it_cannot_stop_runs(rack, host, prefix, rule, cause):
    allow_sudo(host, rule)
    async with starting_with(rack, f"{prefix} {STANDIN}") as cluster:
        await failure(cluster.up())
        (raylet,) = raylets(host)
        said = str(await failure(cluster.down()))
        assert cause in said
        assert f" {raylet})" in said
        host.run(f"kill {raylet}", "root")
        await eventually(lambda: not raylets(host))
        await cluster.down()
    await eventually(lambda: leftovers(host) == [], 5)


async def test_a_time_out_ends_what_sudo_started(rack, host):
    allow_sudo(host)
    async with Cluster(rack.config(workers=())) as cluster:
        task = asyncio.create_task(cluster.run("sudo sleep 1000"))
        await eventually(lambda: "sleep 1000" in host.processes().values())
        task.cancel()
        await asyncio.wait([task])
    await eventually(lambda: not host.processes(), 5)


async def test_down_stops_a_ray_that_a_setup_command_started_through_sudo(rack, host):
    allow_sudo(host)
    config = rack.config(workers=(), setup_commands=[f"sudo {STANDIN}", "false"])
    async with Cluster(config) as cluster:
        await failure(cluster.up())
        assert raylets(host)
        await cluster.down()
    await eventually(lambda: leftovers(host) == [], 5)
