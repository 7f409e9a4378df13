"""Keeps a file of Prometheus targets true while this client changes a cluster."""

import json
from pathlib import Path

from raycluster_sdk import Cluster
from raycluster_sdk.events import ApplyFinished


async def write_targets(cluster: Cluster, path: Path) -> None:
    (job,) = (await cluster.prometheus_config())["scrape_configs"]
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps(job["static_configs"]))
    draft.replace(path)


async def keep_targets(cluster: Cluster, path: Path) -> None:
    """Run it as a task, and cancel that before `down`."""
    events = cluster.events()
    await write_targets(cluster, path)
    async for event in events:
        if isinstance(event, ApplyFinished):
            await write_targets(cluster, path)
