import asyncio
import os

import pytest

from raycluster_sdk import Cluster, ClusterConfig
from raycluster_sdk.events import ApplyFinished
from tests.autoscale.leaks import holdings
from tests.autoscale.tools import NO_CPU_ON_HEAD, NODE, moves, of_type, workers
from tests.support.clusters import counted, eventually

WHO = "import os; print('I am', os.environ['WHO'])"


@pytest.mark.ray
@pytest.mark.slow
async def test_fifty_fake_clusters_and_three_real_ones_keep_to_themselves(fake):
    environment, all_up = dict(os.environ), asyncio.Barrier(53)
    first_is_down = asyncio.Event()
    ray = {**NO_CPU_ON_HEAD, "worker_start_params": {"num-cpus": 4}}

    async def live(config, use, **options):
        heard = []
        async with Cluster(config, on_event=heard.append, **options) as cluster:
            try:
                await cluster.up()
                await all_up.wait()
                outcome = await use(cluster, heard)
            finally:
                await cluster.down()
        assert {event.cluster for event in heard} == {config.cluster_name}
        assert all(event.ok for event in of_type(ApplyFinished, heard))
        return outcome

    async def pretend(cluster, heard):
        name, count = cluster.config.cluster_name, int(cluster.config.env["WORKERS"])
        fake.on_job(name, logs=name)
        fake.set_demand(requested=[NODE] * count, cluster=name)
        async with cluster.autoscale(interval=0.1):
            job = await cluster.submit(name, job_id="same")
            await eventually(lambda: moves(heard))
        assert (moves(heard), await job.logs()) == ([("worker", 0, count)], name)
        assert len(await workers(cluster)) == count

    async def work(cluster, heard):
        name = cluster.config.cluster_name
        job = await cluster.submit(["python", "-c", WHO], job_id="same")
        assert (await job.wait()).ok
        assert f"I am {name}\n" in await job.logs()
        if name == "real-0":
            await cluster.down()
            first_is_down.set()
            return None
        await first_is_down.wait()
        status = await cluster.status()
        assert (status.ready, len(status.nodes), len(await cluster.jobs())) == (True, 1, 1)
        assert {key for key in status.resources if key.startswith("real")} == {name}
        return status.dashboard_url, await cluster.auth_token()

    def real(name):
        own = {"head_start_params": {"num-cpus": 0, "resources": {name: 1}}}
        return live(ClusterConfig.local(name, env={"WHO": name}, ray=own), work)

    def model(number):
        keys = {"cluster_name": f"fake-{number}", "env": {"WORKERS": str(1 + number % 5)}}
        return live(counted(0, max_workers=5, ray=ray, **keys), pretend, provider=fake)

    async with asyncio.TaskGroup() as group:
        _, one, two = (group.create_task(real(f"real-{number}")) for number in range(3))
        for number in range(50):
            group.create_task(model(number))
    assert len({*one.result(), *two.result()}) == 4
    assert dict(os.environ) == environment


@pytest.mark.slow
async def test_two_hundred_connections_leak_nothing(rack):
    config = rack.config(workers=())

    async def cycle(number):
        async with Cluster(config) as cluster:
            cluster.events()
            (head,) = (await cluster.status()).nodes
            assert head.state == "absent"
            if number % 10 == 0:
                assert (await cluster.run("echo $SSH_CONNECTION")).stdout.split()[2] == rack[0].ip
                await cluster.forward(22)

    async def lane():
        for number in range(50):
            await cycle(number)

    await cycle(0)
    before = await holdings()
    await asyncio.gather(*(lane() for _ in range(4)))
    assert await holdings() == before
