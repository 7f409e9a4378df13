"""Each kind of work that guards the head, as real Ray reports it."""

import asyncio

import pytest

from raycluster_sdk import Cluster, DisruptionError
from raycluster_sdk.events import Notice
from tests.support.clusters import changed, eventually, node_ids

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]

DETACH = """
import ray
ray.init(namespace="mine")
Cache = ray.remote(type("Cache", (), {}))
ray.get(Cache.options(name="cache", lifetime="detached").remote().__ray_ready__.remote())
Cache.options(name="queued", lifetime="detached", num_cpus=1000).remote()
"""
KILL = """
import ray
ray.init(namespace="mine")
for name in ("cache", "queued"):
    ray.kill(ray.get_actor(name))
"""
DRIVER = """
import os, sys, time, ray
ray.init(*sys.argv[1:])
open(os.path.expanduser("~/connected"), "w").close()
while os.path.exists(os.path.expanduser("~/connected")):
    time.sleep(0.1)
"""
SERVE = """
from ray import serve
Model = serve.deployment(type("Model", (), {"__call__": lambda self, request: "ok"}))
serve.run(Model.bind(), name="shop")
"""
UNSERVE = "from ray import serve; serve.delete('shop')"


async def test_actors_drivers_serve_and_jobs_guard_the_head_until_they_end(rack):
    head, worker, events = rack[0], rack[1], []
    config = rack.config(0, (1,))
    new = changed(config, env={"VERSION": "2"})
    async with Cluster(config, on_event=events.append) as cluster:

        async def guarded_by(pattern):
            for call in (lambda: cluster.up(new), lambda: cluster.down(if_idle=True)):
                with pytest.raises(DisruptionError, match=pattern) as refusal:
                    await call()
                print(refusal.value)
            assert await node_ids(cluster) == before

        async def is_idle():
            return not (await cluster.plan(new)).killed_jobs

        await cluster.up()
        before = await node_ids(cluster)
        await cluster.run(["python", "-c", DETACH])
        await guarded_by("2 Cache detached actors")
        await cluster.run(["python", "-c", KILL])
        await eventually(is_idle)

        for host, address in ((worker, ()), (head, (f"ray://{head.ip}:10001",))):
            driver = asyncio.create_task(cluster.run(["python", "-c", DRIVER, *address], host.ip))
            await eventually(host.path("~/connected").exists, 120)
            await guarded_by(rf"job \d+.* on {host.ip}")
            host.path("~/connected").unlink()
            await driver
            await eventually(is_idle, 90)

        await cluster.run(["python", "-c", SERVE], timeout=300)
        await guarded_by("Serve application shop: 1 Model replica")
        job = await cluster.submit("until [ -e ~/enough ]; do sleep 0.1; done; touch ~/finished")
        change = asyncio.create_task(cluster.up(new, wait_for_idle=300))

        def waits():
            return [x.message for x in events if isinstance(x, Notice) and "waiting" in x.message]

        await eventually(waits)
        assert job.id in waits()[0] and "Serve application shop" in waits()[0]
        await cluster.run(["python", "-c", UNSERVE])
        await eventually(lambda: "shop" not in waits()[-1])
        assert not change.done()
        head.path("~/enough").touch()
        assert (await change).interrupted == ()
        print(*waits(), sep="\n")
        assert head.path("~/finished").exists()
        assert (await cluster.run("echo $VERSION")).stdout == "2\n"
        await cluster.down(if_idle=True)
