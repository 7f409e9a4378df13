"""What Prometheus and Grafana need of a cluster."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raycluster_sdk.cluster.handle import ClusterHandle
from raycluster_sdk.concurrency import compute
from raycluster_sdk.errors import NotRunningError, UnreachableError
from raycluster_sdk.updater.decide.metrics import chose_own_port, targets
from raycluster_sdk.updater.observe.ray import api_of
from raycluster_sdk.updater.observe.sides import from_the_other_side


async def prometheus_config(handle: ClusterHandle) -> dict[str, Any]:
    snapshot, name = await handle.snapshot(), handle.config.cluster_name
    if not snapshot.members:
        raise snapshot.unreachable.get(snapshot.layout.head) or NotRunningError(
            f"cluster {name} is not running; call up()"
        )
    gcs = snapshot.gcs_node
    rays_ports: Mapping[str, int] = {}
    if any(map(chose_own_port, snapshot.states.values())):
        # Targets are wanted most when something is broken.
        with contextlib.suppress(UnreachableError):
            if api := await api_of(handle.provider, gcs):
                rays_ports = await api.metrics_ports()
    found = await compute(len(snapshot.specs), targets, snapshot, rays_ports)
    if snapshot.other and snapshot.handover:
        found += targets(from_the_other_side(snapshot), {})
    job: dict[str, Any] = {
        "job_name": f"ray-{name}",
        # Ray's own choice. Its dashboards show rates over a minute.
        "scrape_interval": "10s",
        "static_configs": found,
    }
    if token := gcs.head.token if gcs else snapshot.kept_token():
        job["authorization"] = {"type": "Bearer", "credentials": token}
    return {"scrape_configs": [job]}


async def download_dashboards(handle: ClusterHandle, target: Path) -> None:
    # Each start of the head has a folder of its own.
    handle.forget()
    head = await handle.head_with_dashboard()
    env, session = head.spec.settings.env, posixpath.dirname(head.state.logs)
    root = env.get("RAY_METRICS_OUTPUT_ROOT", f"{session}/metrics")
    folder = env.get("RAY_METRICS_GRAFANA_DASHBOARD_OUTPUT_DIR", f"{root}/grafana/dashboards")
    await handle.provider.driver(head).download(folder, target)
