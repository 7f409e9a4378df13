"""The shapes of the dashboard's JSON."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from raycluster_sdk.model.ray_api import JobInfo, JobRequest, JobStatus, Load, Resources, Work

Row = Mapping[str, Any]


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
    )


def running_jobs(rows: Iterable[Row]) -> list[Work]:
    """Drivers that were started by hand count too."""
    return [
        Work(
            "job",
            row.get("submission_id") or row["job_id"],
            row.get("entrypoint") or "",
            row.get("driver_node_id"),
        )
        for row in rows
        if not JobStatus(row["status"]).is_terminal
    ]


def actors(rows: Iterable[Row]) -> list[Work]:
    return [
        Work("actor", row["actor_id"], row.get("name") or row["class_name"], row.get("node_id"))
        for row in rows
        if not (row.get("name") or "").startswith("_ray_internal")
    ]


def tasks(rows: Iterable[Row]) -> list[Work]:
    return [
        Work("task", row["task_id"], row.get("name") or "", row.get("node_id"))
        for row in rows
        if row.get("type") == "NORMAL_TASK"
    ]


def load(reply: Row, nodes: Iterable[Row]) -> Load | None:
    status = (reply.get("data") or {}).get("clusterStatus") or {}
    report = status.get("loadMetricsReport")
    if not report:
        return None
    by_node = report.get("usageByNode") or {}
    return Load(
        pending=_shapes(report.get("resourceDemand")),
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
    """The last line of the traceback that Ray sends."""
    lines = [line.strip() for line in body.decode(errors="replace").splitlines()]
    return next((line[:500] for line in reversed(lines) if line.strip(".")), "no reason given")


def _shapes(counted: Iterable[tuple[Resources, int]] | None) -> tuple[Resources, ...]:
    return tuple(shape for shape, count in counted or () for _ in range(count))


def _used(names: Iterable[str], usage: Mapping[str, tuple[float, float]]) -> Resources:
    """The report writes resource names in camel case."""
    by_letters = {_letters(name): used for name, (used, _) in usage.items()}
    return {name: used for name in names if (used := by_letters.get(_letters(name)))}


def _letters(name: str) -> str:
    return name.replace("_", "").lower()
