"""Whether Ray has work, from its dashboard. It must agree with `guarding` on the caller's side."""

from __future__ import annotations

from typing import Any, Callable, Collection

# From a path to the reply's JSON. It gives None for a route that this Ray does not implement.
Get = Callable[[str], Any]
_MOST_ROWS = 10_000
_LIVING = ("ALIVE", "PENDING_CREATION", "RESTARTING", "DEPENDENCIES_UNREADY")


def has_work(get: Get, helper_namespaces: Collection[str], lost: str = "") -> tuple[bool, str]:
    """As `Place.work`."""
    jobs = get("api/jobs/")
    latest = max((job.get("end_time") or 0 for job in jobs), default=0)
    signs = f"{len(jobs)} {latest}"
    # Without the head's raylet no job starts, and nobody notes that those which ran there are gone.
    left = [x for x in jobs if not lost or x.get("driver_node_id") != lost]
    if any(job["status"] == "RUNNING" or (job["status"] == "PENDING" and not lost) for job in left):
        return True, signs
    return _has_actors(get, helper_namespaces) or _has_demand(get), signs


def _has_actors(get: Get, helper_namespaces: Collection[str]) -> bool:
    """With no job left, only a detached actor lasts."""
    serves = False
    for state in _LIVING:
        query = f"filter_keys=state&filter_predicates=%3D&filter_values={state}"
        table = get(f"api/v0/actors?limit={_MOST_ROWS}&detail=true&{query}")["data"]["result"]
        if len(table["result"]) >= _MOST_ROWS:
            return True
        for actor in table["result"]:
            name, namespace = actor.get("name") or "", actor.get("ray_namespace")
            if name.startswith("_ray_internal") or namespace in helper_namespaces:
                continue
            if namespace == "serve" and actor["class_name"] == "ServeController":
                serves = True
            elif actor.get("is_detached") and not (namespace == "serve" and "SERVE_PROXY" in name):
                return True
    # An application need not have a replica.
    return serves and bool((get("api/serve/applications/") or {}).get("applications"))


def _has_demand(get: Get) -> bool:
    status = (get("api/cluster_status").get("data") or {}).get("clusterStatus") or {}
    report = status.get("loadMetricsReport") or {}
    return bool(report.get("resourceDemand") or report.get("pgDemand"))
