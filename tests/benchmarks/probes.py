"""Work that needs a process of its own, for its peak memory or its limits."""

import asyncio
import importlib
import json
import os
import resource
import sys
import time

from raycluster_sdk import Cluster, ClusterConfig, FakeProvider
from tests.benchmarks.figures import loop_watch, peak_megabytes


async def _measured(work):
    """The work's result, and its figures. The peak is that of the process so far."""
    async with loop_watch() as watch:
        began = time.perf_counter()
        result = await work
        seconds = time.perf_counter() - began
    return result, {"ours": seconds, "memory": peak_megabytes(), **watch}


async def copy(config, way, paths):
    # Imports have a row of their own.
    for module in ("loading", "dialer"):
        importlib.import_module(f"raycluster_sdk.runners.ssh.{module}")
    async with Cluster(ClusterConfig.from_dict(config)) as cluster:
        return (await _measured(getattr(cluster, way)(*paths)))[1]


async def fake(size):
    counts = {"min_workers": size - 1, "max_workers": size - 1}
    config = ClusterConfig.from_dict({"cluster_name": "big", "provider": {"type": "fake"}} | counts)
    provider, found = FakeProvider(), {}
    async with Cluster(config, provider=provider) as cluster:
        plan, found["plan, empty"] = await _measured(cluster.plan())
        provider.calls.clear()
        result, found["apply"] = await _measured(cluster.apply(plan))
        assert len(result.succeeded) == size
        del plan, result
        provider.calls.clear()
        plan, found["plan, running"] = await _measured(cluster.plan())
        assert not plan
    return found


async def hosts(config, limit):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    size, found = len(config["provider"]["worker_ips"]) + 1, {}
    async with Cluster(ClusterConfig.from_dict(config)) as cluster:
        for work in ("hosts anew", "hosts connected"):
            plan, found[work] = await _measured(cluster.plan())
            assert (len(plan.actions), plan.unreachable) == (size, ()), plan
            found[work]["descriptors"] = len(os.listdir("/proc/self/fd"))
    return found


async def log(config):
    """A log of 200 MB."""
    lines = 2_000_000
    async with Cluster(ClusterConfig.from_dict(config)) as cluster:
        job, count = await cluster.submit(f"seq -f '%099.0f' {lines}; sleep 5"), 0
        before = peak_megabytes()
        async for line in job.follow():
            count += line[0] == "0"
        assert (count, int((await job.logs(tail=3)).split()[0])) == (lines, lines - 2)
    return {"memory": peak_megabytes(), "growth": peak_megabytes() - before}


async def waits(config):
    """What 100 handles that wait for a job hold open, beyond what one does."""
    async with Cluster(ClusterConfig.from_dict(config)) as cluster:
        job = await cluster.submit("sleep 600")
        handles = [await cluster.job(job.id) for _ in range(100)]
        tasks, held = [], []
        for batch in (handles[:1], handles[1:]):
            tasks += [asyncio.create_task(each.wait()) for each in batch]
            samples = []
            for _ in range(50):
                await asyncio.sleep(0.1)
                samples.append(len(os.listdir("/proc/self/fd")))
            held.append(max(samples))
        await job.stop()
        await asyncio.gather(*tasks)
    return {"descriptors": held[1], "growth": held[1] - held[0]}


if __name__ == "__main__":
    _, name, arguments = sys.argv
    function = {"copy": copy, "fake": fake, "hosts": hosts, "log": log, "waits": waits}[name]
    print(json.dumps(asyncio.run(function(**json.loads(arguments)))))
