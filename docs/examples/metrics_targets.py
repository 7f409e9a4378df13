"""Keeps a file of Prometheus targets true while this client changes a cluster."""

import json
from pathlib import Path

from raycluster_sdk import Cluster, NotRunningError
from raycluster_sdk.events import ApplyFinished


async def write_targets(cluster: Cluster, path: Path) -> None:
    try:
        (job,) = (await cluster.prometheus_config())["scrape_configs"]
    except NotRunningError:
        job = {"static_configs": []}
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps(job["static_configs"]))
    draft.replace(path)


async def keep_targets(cluster: Cluster, path: Path) -> None:
    """Run it as a task. It ends when the cluster is closed."""
    events = cluster.events()
    await write_targets(cluster, path)
    async for event in events:
        if isinstance(event, ApplyFinished):
            await write_targets(cluster, path)
