"""What a supervisor costs its node, on an idle cluster that uses every key of `supervise`."""

import asyncio
import os
import re

from raycluster_sdk import Cluster
from tests.support.rack import Rack

_WATCHED_S = 90


async def measure(figures, _folder):
    with Rack(2) as rack:
        for host in rack:
            host.install_cron()
        supervise = {"restart": True, "idle_minutes": 30, "max_hours": 12}
        async with Cluster(rack.config(workers=[1], supervise=supervise)) as cluster:
            await cluster.up()
        before = [_use(host)[1] for host in rack]
        await asyncio.sleep(_WATCHED_S)
        for host, earlier in zip(rack, before, strict=True):
            memory, seconds = _use(host)
            figures.add("supervisor", memory=memory, cpu=100 * (seconds - earlier) / _WATCHED_S)


def _use(host):
    """Peak memory in MB, and CPU seconds with those of children, of the program and its keeper."""
    memory = ticks = 0
    for pid, command in host.processes().items():
        if "raycluster_sdk.supervisor" in command or "/services/supervisor/keep" in command:
            folder = host.path(f"/proc/{pid}")
            memory += int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1])
            ticks += sum(map(int, (folder / "stat").read_text().rpartition(")")[2].split()[11:15]))
    assert memory, f"no supervisor runs on {host}"
    return memory * 1024 / 1e6, ticks / os.sysconf("SC_CLK_TCK")
