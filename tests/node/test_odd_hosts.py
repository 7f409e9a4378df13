"""Hosts with a read-only home, no home, or a long TMPDIR."""

import pytest

from raycluster_sdk import Cluster
from tests.node.tools import failure
from tests.support.odd_hosts import LONG, lock_home, remove_home, stored
from tests.support.real import taken_down


@pytest.mark.parametrize("spoil", [lock_home, remove_home])
async def test_a_record_is_kept_without_a_home_and_found_when_one_appears(rack, spoil):
    host = rack[0]
    spoil(host)
    config = rack.config(workers=(), setup_commands=["echo >>/tmp/ran", "false"])
    async with Cluster(config) as cluster:
        for _ in range(2):
            await failure(cluster.up())
            assert host.run("wc -l </tmp/ran") == "1\n"
            assert host.run("find /var/tmp/raycluster_sdk-* -name record.json")
            host.run("umount --lazy /home/ops; mkdir -p /home/ops; chown ops /home/ops", "root")
        await cluster.down()
    assert stored(host) == []


@pytest.mark.ray
@pytest.mark.slow
async def test_a_users_start_command_with_a_long_tmpdir_and_a_hook_of_their_own(rack):
    head = rack[0]
    head.run(f'mkdir {LONG}; echo \'def mine(*_): open("/tmp/hooked", "w")\' >/tmp/theirs.py')
    config = rack.config(
        workers=(),
        env={"TMPDIR": LONG, "RAY_START_HOOK": "theirs.mine", "PYTHONPATH": "/tmp"},
        head_start_ray_commands=["ray start --head --object-store-memory=80000000 --num-cpus=1"],
    )
    async with taken_down(config) as cluster:
        await cluster.up()
        job = await cluster.submit("realpath $TMPDIR; echo $RAY_START_HOOK $PYTHONPATH")
        await job.wait()
        assert (await job.logs()).splitlines()[-2:] == [LONG, "theirs.mine /tmp"]
        assert head.run(f"ls /tmp/hooked {LONG}/ray/session_latest/logs/raylet.out")
        assert not await cluster.plan()
    assert stored(head) == []
