"""A huge log, and many waits at once, on a real head."""

import contextlib
import re

from raycluster_sdk import Cluster
from tests.benchmarks.figures import probe
from tests.support.rack import Rack

ROWS = ("log", "waits")


async def measure(figures, _folder):
    with Rack(1) as rack:
        config = rack.config_dict(workers=())
        async with Cluster(rack.config(workers=())) as cluster:
            await cluster.up()
            # The first job makes Ray load what it needs for jobs and logs.
            assert [line async for line in (await cluster.submit("echo; sleep 2")).follow()]
        if "log" in figures.chosen:
            before = _peaks(rack[0])
            found = await probe("log", config=config)
            growth = [peak - before[pid] for pid, peak in _peaks(rack[0]).items() if pid in before]
            figures.add("log", **found, head=max(growth))
        if "waits" in figures.chosen:
            figures.add("waits", **await probe("waits", config=config))


def _peaks(host):
    """The peak memory of each process, in MB."""
    found = {}
    for pid in host.processes():
        with contextlib.suppress(OSError):
            if peak := re.search(r"VmHWM:\s*(\d+)", host.path(f"/proc/{pid}/status").read_text()):
                found[pid] = int(peak[1]) * 1024 / 1e6
    return found
