"""Callers that disagree about the hosts, and the check that there is never a second head."""

import asyncio
import contextlib

from raycluster_sdk import Cluster, RayClusterError
from tests.support.clusters import changed
from tests.support.pool import heads


@contextlib.asynccontextmanager
async def at_most_one_head(rack):
    seen = set()

    async def sample():
        while True:
            seen.add(tuple(await asyncio.to_thread(heads, rack)))
            await asyncio.sleep(0.5)

    task = asyncio.create_task(sample())
    try:
        yield
        assert not task.done(), task
    finally:
        task.cancel()
        await asyncio.wait([task])
    assert max(map(len, seen), default=0) <= 1, seen


@contextlib.contextmanager
def hidden(hosts):
    for host in hosts:
        host.hide()
    try:
        yield
    finally:
        for host in hosts:
            host.show()


def impatient(config, through=None):
    """A caller that comes `through` a host reaches those that are hidden from the test."""
    auth = {"connect_timeout_s": 5, **({"jump_host": through.ip} if through else {})}
    return changed(config, auth=auth)


async def meddle(config, on_event, seconds):
    """Call `up` without force, and then watch. Either may well be refused."""
    async with Cluster(config, on_event=on_event) as cluster:
        with contextlib.suppress(RayClusterError):
            await cluster.up()
        async with cluster.watch(0.5):
            await asyncio.sleep(seconds)
