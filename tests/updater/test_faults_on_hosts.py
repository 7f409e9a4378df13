"""Faults on real hosts that strike before Ray starts."""

import asyncio
import json

import pytest

from raycluster_sdk import (
    ApplyError,
    Cluster,
    ClusterBusyError,
    ConfigError,
    ConflictError,
    FormatError,
    LockLostError,
    NotRunningError,
    RayClusterError,
    UnreachableError,
)
from tests.support.clusters import changed, eventually, kinds, reasons
from tests.support.real import caller, leftovers

STUCK = {"setup_commands": ["touch stuck; sleep 1000"], "update": {"lock_timeout_s": 0}}


def record_of(host):
    (path,) = host.path("~/.local/state/raycluster_sdk").glob("*/*/record.json")
    return path


async def failure(cluster, config=None):
    with pytest.raises(ApplyError) as raised:
        await cluster.up(config)
    return next(iter(raised.value.failed.values()))


async def test_a_failed_command_and_the_half_built_node(rack):
    host = rack[0]
    config = rack.config(workers=(), setup_commands=["mkdir once", "seq 9000; exit 4"])
    async with Cluster(config) as cluster:
        error = await failure(cluster)
        assert (error.node, error.step, error.exit_code) == (host.ip, "setup", 4)
        assert (error.command, error.output[-9:]) == ("seq 9000; exit 4", "8999\n9000")
        assert (await cluster.run("ls -d once")).stdout == "once\n"
        assert (await cluster.status()).nodes[0].state == "unfinished"
        error = await failure(cluster, changed(config, setup_commands=["mkdir once", "exit 5"]))
        assert error.exit_code == 5
        await cluster.down()
    assert leftovers(host) == []


async def test_start_commands_that_start_nothing(rack):
    async with Cluster(rack.config(workers=(1,), head_start_ray_commands=["true"])) as cluster:
        with pytest.raises(ApplyError) as raised:
            await cluster.up()
    assert isinstance(raised.value.failed[rack[0].ip], NotRunningError)
    assert raised.value.skipped == (rack[1].ip,)


async def test_a_new_group_applies_to_the_next_command(rack):
    host = rack[0]
    commands = ["touch waiting; until grep -q ^extra /etc/group; do sleep 0.1; done"]
    config = rack.config(workers=(), initialization_commands=commands, setup_commands=["id; false"])
    async with Cluster(config) as cluster:
        task = asyncio.create_task(failure(cluster))
        await eventually(host.path("~/waiting").exists)
        host.run(f"echo extra:x:4000:{rack.user} >>/etc/group", "root")
        assert "4000(extra)" in (await task).output


async def test_the_lock_names_its_holder_and_dies_with_it(rack):
    config = rack.config(workers=(), **STUCK)
    async with Cluster(config) as cluster:
        with caller(config) as other:
            await eventually(rack[0].path("~/stuck").exists)
            with pytest.raises(ClusterBusyError, match=f"pid {other.pid}, up"):
                await cluster.down()
            assert kinds(await cluster.plan()) == {rack[0].ip: "reinit"}
    async with Cluster(changed(config, update={"lock_timeout_s": 20})) as cluster:
        await cluster.down()
    assert leftovers(rack[0]) == []


async def test_a_holder_that_loses_the_lock_stops(rack):
    async with Cluster(
        rack.config(
            workers=(1,),
            worker_setup_commands=["touch stuck; sleep 1000"],
            head_setup_commands=["sleep 1000"],
        )
    ) as cluster:
        task = asyncio.create_task(cluster.up())
        await eventually(rack[1].path("~/stuck").exists)
        rack[0].drop_ssh()
        with pytest.raises(LockLostError):
            await task
    await eventually(lambda: not rack[1].processes())


@pytest.mark.slow
async def test_a_holder_that_blocks_its_loop_for_30_s_loses_the_lock(rack):
    async with Cluster(rack.config(workers=(), **STUCK)) as cluster:
        task = asyncio.create_task(cluster.up())
        await eventually(rack[0].path("~/stuck").exists)
        assert rack[0].run("ls /tmp/raycluster-*.lock")
        rack[0].run("timeout 45 sh -c 'while ls /tmp/raycluster-*.lock; do sleep 1; done'")
        with pytest.raises(LockLostError):
            await task


async def test_a_command_that_outlived_its_caller_never_runs_beside_its_retry(rack):
    host = rack[1]
    alone = "flock -n busy -c '[ -e stuck ] && exit 7; touch stuck; sleep 1000'"
    config = rack.config(workers=(1,), head_setup_commands=["false"], worker_setup_commands=[alone])
    with caller(config):
        await eventually(host.path("~/stuck").exists)
        # The host never hears that the caller has gone.
        host.cut()
    host.run("pkill -STOP -u $USER sshd")
    host.mend()
    assert any("sleep 1000" in line for line in host.processes().values())
    async with Cluster(config) as cluster:
        with pytest.raises(ApplyError) as raised:
            await cluster.up()
    assert raised.value.failed[host.ip].exit_code == 7


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:100],
        lambda text: "\0\xff[" * 9,
        lambda text: "[]",
        lambda text: text.replace('"pending": [', '"pending": [1, '),
    ],
)
async def test_a_damaged_record_means_starting_over(rack, damage):
    async with Cluster(rack.config(workers=(), setup_commands=["echo >>runs", "false"])) as cluster:
        await failure(cluster)
        path = record_of(rack[0])
        path.write_text(damage(path.read_text()))
        plan = await cluster.plan()
        assert kinds(plan) == {rack[0].ip: "reinit"}
        assert reasons(plan, rack[0].ip) == ["record: missing or damaged -> written anew"]
        await failure(cluster)
    assert rack[0].path("~/runs").read_text() == "\n\n"


async def test_a_newer_record_is_refused_untouched(rack):
    async with Cluster(rack.config(workers=(), setup_commands=["false"])) as cluster:
        await failure(cluster)
        newer = json.dumps({"format_version": 2})
        record_of(rack[0]).write_text(newer)
        for call in (cluster.plan, cluster.up, cluster.down):
            with pytest.raises(FormatError, match="format 2"):
                await call()
    assert record_of(rack[0]).read_text() == newer


async def test_a_full_disk_is_named_and_does_not_stop_down(rack):
    host = rack[0]
    host.run("mkdir .local")
    host.run(f"mount -t tmpfs -o size=64k,mode=777 none /home/{rack.user}/.local", "root")
    async with Cluster(rack.config(workers=(), setup_commands=["false"])) as cluster:
        await failure(cluster)
        host.run("cat /dev/zero >.local/filler", check=False)
        with pytest.raises(RayClusterError, match="No space left on device"):
            await cluster.up()
        await cluster.down()
    assert host.run("ls .local") == "filler\n"


async def test_one_host_under_two_names(rack):
    async with Cluster(rack.config(workers=(1, rack[1].ipv6))) as cluster:
        with pytest.raises(ConfigError, match="are the same host"):
            await cluster.up()
    assert leftovers(rack[0]) == []


async def test_a_busy_port_is_reported_before_anything_changes(rack):
    rack[0].run("python -m http.server 8265 >/dev/null 2>&1 &")
    await eventually(lambda: ":8265" in rack[0].run("ss -ltn"))
    async with Cluster(rack.config()) as cluster:
        with pytest.raises(ConflictError, match=r"port 8265 is in use; set ray\.dashboard_port"):
            await cluster.up(force=True)
    assert not rack[0].path("~/.local").exists()


async def test_a_silent_host_and_a_refused_login_are_named(rack):
    rack[1].cut()
    rack[2].run("rm .ssh/authorized_keys")
    config = rack.config(auth={"connect_timeout_s": 3})
    async with Cluster(config) as cluster:
        assert [name for name, _ in (await cluster.plan()).unreachable] == [rack[1].ip, rack[2].ip]
    async with Cluster(rack.config(head=2, workers=())) as cluster:
        with pytest.raises(UnreachableError, match=rack[2].ip):
            await cluster.up()


async def test_down_ends_what_commands_left_but_not_what_the_login_started(rack):
    host = rack[0]
    host.path("~/.bash_profile").write_text("mkdir once && setsid -f sleep 777 >/dev/null 2>&1")
    commands = ["setsid sleep 888 &", "false"]
    async with Cluster(rack.config(workers=(), setup_commands=commands)) as cluster:
        await failure(cluster)
        assert "sleep 888" in host.processes().values()
        await cluster.down()
    await eventually(lambda: leftovers(host) == ["sleep 777"], 5)
