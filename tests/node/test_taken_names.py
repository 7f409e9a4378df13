"""What another user has put in /tmp blocks no cluster, and is left alone."""

import asyncio
import re
from pathlib import Path

import pytest

from raycluster_sdk import Cluster, ClusterBusyError
from raycluster_sdk.concurrency import cancel
from raycluster_sdk.model.names import digest
from raycluster_sdk.node.lock import hold_lock
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.updater.decide.resolve import Layout
from tests.node.test_starting import FAILING_RAY
from tests.node.tools import failure
from tests.support.clusters import changed, counted, eventually
from tests.support.odd_hosts import lock_home

SQUATS = ["touch", "mkdir", "mkfifo", "ln -s /tmp/elsewhere"]


def usual_lock(host, config):
    key = digest([config.cluster_name, host.ip], 12)
    return f"/tmp/raycluster-{host.run('id -u').strip()}-{key}_home_ops.lock"


def squat(host, command, path):
    host.run(f"rm -rf {path}; {command} {path} && chown -h 4711 {path}", "root")


async def test_the_lock_holds_beside_another_users_file(rack):
    host = rack[0]
    setup = ["touch ~/in; until rm ~/go; do sleep 0.05; done; false"]
    config = rack.config(workers=(), initialization_commands=setup, update={"lock_timeout_s": 0})
    async with Cluster(config) as first, Cluster(config) as second:
        for command in SQUATS:
            squat(host, command, usual_lock(host, config))
            holding = asyncio.create_task(failure(first.up()))
            await eventually(host.path("~/in").exists, 10)
            if command == SQUATS[-1]:
                # The usual name is free again, and the cluster is not.
                host.run(f"rm {usual_lock(host, config)}", "root")
            with pytest.raises(ClusterBusyError, match="up"):
                await second.down()
            host.run("rm ~/in; touch ~/go")
            await holding
        await second.down()
    await eventually(lambda: not host.run("ls -d /tmp/raycluster* /tmp/else*", check=False), 5)


async def test_a_caller_of_an_earlier_release_and_a_new_one_exclude_each_other(rack):
    host = rack[0]
    config = rack.config(workers=(), update={"lock_timeout_s": 0})
    # All that 0.1 does to take the lock.
    old = f"exec 7>>{usual_lock(host, config)}; flock -n 7"
    asking = changed(config, setup_commands=[f"({old}) || echo refused; false"])
    async with Cluster(config) as cluster:
        assert (await failure(cluster.up(asking))).output == "refused"
        host.run(f"{old.replace('-n', '-w 5')}; echo old >&7; sleep 60 >/dev/null 2>&1 &")
        with pytest.raises(ClusterBusyError, match="old"):
            await cluster.down()


async def test_of_many_callers_without_the_usual_name_one_gets_the_lock(home):
    spec = Layout(counted(0)).spec("head")
    shell, holders = NodeShell(spec, ProcessRunner()), []
    first = asyncio.create_task(hold_lock(shell, "first", lambda: holders.append("first")))
    await eventually(lambda: holders, 5)
    tmp, ours = Path("/tmp"), f"raycluster-*{re.sub('[^A-Za-z0-9]', '_', str(home))[-100:]}"
    (usual,) = tmp.glob(f"{ours}.lock")
    await cancel(first)
    await eventually(lambda: not usual.exists(), 5)
    usual.mkdir()
    usual.with_suffix(".deadbeef.lock").write_text("one who was killed")
    tasks = [
        asyncio.create_task(hold_lock(shell, "rival", lambda: holders.append("rival")))
        for _ in range(5)
    ]
    try:
        await eventually(lambda: sum(task.done() for task in tasks) + len(holders) == 6, 10)
        assert holders == ["first", "rival"]
        assert {type(task.exception()) for task in tasks if task.done()} == {ClusterBusyError}
    finally:
        await cancel(*tasks)
        usual.rmdir()
    await eventually(lambda: not list(tmp.glob(f"{ours}*")), 5)


@pytest.mark.parametrize("base", ["/tmp", "/var/tmp"])
async def test_ray_gets_another_temp_folder_and_keeps_it(rack, base):
    host = rack[0]
    host.path("~/.bashrc").write_text(FAILING_RAY)

    async def temp():
        return re.search(r"(?m)^temp (\S+) in", (await failure(cluster.up())).output)[1]

    async with Cluster(rack.config(workers=(), env={"RAY_TMPDIR": base})) as cluster:
        taken = re.match(rf"{base}/ray-\w+", await temp())[0]
        await cluster.down()
        squat(host, "mkdir -m 777", taken)
        other = await temp()
        assert (other.startswith(f"{base}/ray-"), other.startswith(taken)) == (True, False)
        assert await temp() == other
        await cluster.down()
    assert host.run(f"ls -d {base}/ray-*").split() == [taken]


async def test_a_host_without_a_home_gets_another_place_for_its_record(rack):
    host = rack[0]
    lock_home(host)
    name = f"raycluster_sdk-{host.run('id -u').strip()}"
    for path in (f"/tmp/{name}", f"/var/tmp/{name}", f"/var/tmp/{name}.1"):
        squat(host, "mkdir", path)
    config = rack.config(workers=(), setup_commands=["echo >>/tmp/ran", "false"])
    async with Cluster(config) as cluster:
        await failure(cluster.up())
        host.run(f"rmdir /var/tmp/{name}", "root")
        await failure(cluster.up())
        assert host.run("wc -l </tmp/ran") == "1\n"
        await cluster.down()
    assert host.run("ls -d /var/tmp/raycluster*").split() == [f"/var/tmp/{name}.1"]
