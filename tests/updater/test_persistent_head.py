"""Jobs and workers across restarts of a head that keeps its state."""

import pytest

from raycluster_sdk import Cluster, JobError, JobStatus
from tests.support.clusters import changed, eventually, kinds, node_ids

pytestmark = pytest.mark.ray


@pytest.mark.slow
async def test_jobs_their_logs_and_a_port_that_moves(rack):
    head, worker = rack[0].ip, rack[1].ip
    start = "$RAY_START_COMMAND --num-cpus=1 --object-store-memory=80000000"
    config = rack.config(0, (1,), ray={"persist_head": True}, head_start_ray_commands=[start])
    on_worker = {f"node:{worker}": 0.01}
    async with Cluster(config) as cluster:
        await cluster.up()
        doomed = await cluster.submit("echo é; sleep 1000")
        elsewhere = await cluster.submit("echo elsewhere", resources=on_worker)
        assert (await elsewhere.wait()).ok

        async def has_printed():
            return "é\n" in await doomed.logs()

        await eventually(has_printed)
        log, before = await doomed.logs(), await node_ids(cluster)

        config = changed(config, head_setup_commands=["true"])
        assert kinds((await cluster.up(config, force=True)).plan) == {head: "reinit"}
        assert await doomed.status() is JobStatus.FAILED
        # The job's shell may live just long enough to report that its command was killed.
        assert (await doomed.logs()).removesuffix("Killed\n") == log
        log = await doomed.logs()
        assert "".join([line async for line in doomed.follow()]) == log
        assert {job.id for job in await cluster.jobs()} == {doomed.id, elsewhere.id}
        assert (await node_ids(cluster))[worker] == before[worker]

        await cluster.up(changed(config, provider={"worker_ips": []}))
        with pytest.raises(JobError, match=f"went with the node that ran it, at {worker}"):
            await elsewhere.logs()
        await cluster.up(config)
        with pytest.raises(JobError, match="went with the node"):
            await elsewhere.logs()

        moved = changed(config, head_start_ray_commands=[f"{start} --port=6380"])
        plan = (await cluster.up(moved)).plan
        assert kinds(plan) == {head: "restart", worker: "restart"}
        assert "gcs port: 6379 -> 6380" in str(plan)
        assert (await (await cluster.submit("true", resources=on_worker)).wait(60)).ok
        assert not await cluster.plan()
        await cluster.down()
