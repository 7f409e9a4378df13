"""The shapes of the dashboard's JSON."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from raycluster_sdk.model.ray_api import JobInfo, JobRequest, JobStatus, Load, Resources

Row = Mapping[str, Any]

# Such as CPU_group_<id>. What asks for one waits for its placement group, not for a node.
_IN_PLACEMENT_GROUP = re.compile(r".+_group_(\d+_)?[0-9a-f]{36}")


def submission(request: JobRequest) -> dict[str, Any]:
    body = {
        "submission_id": request.id,
        "entrypoint": request.entrypoint,
        "runtime_env": request.runtime_env,
        "metadata": request.metadata,
        "entrypoint_num_cpus": request.num_cpus,
        "entrypoint_num_gpus": request.num_gpus,
        "entrypoint_memory": request.memory,
        "entrypoint_resources": request.resources,
    }
    return {key: value for key, value in body.items() if value is not None}


def job(row: Row) -> JobInfo:
    return JobInfo(
        id=row["submission_id"],
        entrypoint=row["entrypoint"],
        status=JobStatus(row["status"]),
        message=row.get("message") or "",
        exit_code=row.get("driver_exit_code"),
        metadata=row.get("metadata") or {},
        env=job_env(row),
        started=row.get("start_time") or 0,
    )


def job_env(row: Row) -> Mapping[str, str]:
    return (row.get("runtime_env") or {}).get("env_vars") or {}


def load(reply: Row, nodes: Iterable[Row]) -> Load | None:
    status = (reply.get("data") or {}).get("clusterStatus") or {}
    report = status.get("loadMetricsReport")
    if not report:
        return None
    by_node = report.get("usageByNode") or {}
    return Load(
        pending=_shapes(
            (shape, count)
            for shape, count in report.get("resourceDemand") or ()
            if not any(map(_IN_PLACEMENT_GROUP.fullmatch, shape))
        ),
        requested=_shapes(report.get("requestDemand")),
        placement_groups=tuple(
            (group["strategy"], _shapes(group["bundles"]))
            for group, count in report.get("pgDemand") or ()
            for _ in range(count)
        ),
        # Older Rays report by address.
        used={
            node["node_id"]: _used(node["resources_total"], usage)
            for node in nodes
            if (usage := by_node.get(node["node_id"]) or by_node.get(node["node_ip"]))
        },
        time=status.get("time") or 0,
    )


def complaint(body: bytes) -> str:
    """The last line of the traceback that Ray sends, as text or in JSON."""
    text = body.decode(errors="replace")
    with contextlib.suppress(ValueError, TypeError, KeyError):
        text = str(json.loads(text)["msg"])
    lines = [line.strip() for line in text.splitlines()]
    return next((line[:500] for line in reversed(lines) if line.strip(".")), "no reason given")


def _shapes(counted: Iterable[tuple[Resources, int]] | None) -> tuple[Resources, ...]:
    return tuple(shape for shape, count in counted or () for _ in range(count))


def _used(names: Iterable[str], usage: Mapping[str, tuple[float, float]]) -> Resources:
    amounts = {name: usage.get(_camel_case(name), (0, 0))[0] for name in names}
    return {name: amount for name, amount in amounts.items() if amount > 0}


def _camel_case(name: str) -> str:
    """How the report writes the names of resources in use, though not of those in demand."""
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)
