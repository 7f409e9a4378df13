"""Keep a cluster up until this program is stopped: `python keep_up.py cluster.yaml`."""

import asyncio
import signal
import sys

from raycluster_sdk import Cluster, ClusterConfig
from raycluster_sdk.events import ApplyFinished, ApplyStarted, Event, Notice


def report(event: Event) -> None:
    if isinstance(event, ApplyStarted):
        print(event.plan, flush=True)
    elif isinstance(event, ApplyFinished | Notice):
        print(event, flush=True)


async def main(path: str) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    # There is no `up` here: it would apply this file over a config that is newer.
    async with Cluster(ClusterConfig.from_yaml(path), on_event=report) as cluster, cluster.watch():
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
