"""What runs on a cluster for its user: jobs, actors, tasks and objects."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.model.ray_api import Deployment, JobStatus, Work
from raycluster_sdk.model.secrets import Redactor, secret_values
from raycluster_sdk.ray_http import objects, replies, serve
from raycluster_sdk.ray_http.http import LIVE_WORKERS, Http, is_truncated
from raycluster_sdk.ray_http.replies import Row

_Kind = Literal["job", "actor", "task"]
# Data, Train and LLM leave these behind, and make them again when they need them.
HELPER_NAMESPACES = frozenset(
    {
        "ActorLocationTracker",
        "AutoscalingCoordinator",
        "AutoscalingRequester",
        "DataUsageCollectionActor",
        "_dataset_stats_actor",
        "_dataset_stats_summary_actor",
        "_train_state_actor",
        "llm_batch_telemetry",
        "llm_serve_telemetry",
    }
)
# An application has no deployments until its code has been imported.
_NOT_BUILT: Mapping[str, Row] = {"": {"replicas": [], "target_num_replicas": 0}}
_SERVE_REPLICA = re.compile(r"SERVE_REPLICA::([^#]+)#([^#]*)#")
# The GCS picks actors by one state. Asked for all but the dead, it would send any 10,000.
_LIVING = ("ALIVE", "PENDING_CREATION", "RESTARTING", "DEPENDENCIES_UNREADY")


async def list_work(http: Http, node_id: str | None) -> list[Work]:
    tables: list[Any] = await gather(
        http.get("api/jobs/"),
        http.table("tasks", {"state": "RUNNING", "node_id": node_id}),
        *(http.table("actors", {"state": state}, detail="true") for state in _LIVING),
        objects.references(http),
    )
    jobs, tasks, *living, references = tables
    # An actor that changed its state meanwhile is in two tables.
    by_id = {row["actor_id"]: row for table in reversed(living) for row in table["result"]}
    actors = [row for row in by_id.values() if row["state"] == "ALIVE"]
    waiting = [row for row in by_id.values() if row["state"] != "ALIVE"]
    # A job stands for its own actors that wait for a node, and an application for its replicas.
    unplaced = [
        {**row, "node_id": None}
        for row in waiting
        if row.get("is_detached") and row["ray_namespace"] != "serve"
    ]
    owners = {row["job_id"]: _job_id(row) for row in jobs if row.get("job_id")}
    running = [row for row in jobs if not JobStatus(row["status"]).is_terminal]
    # Serve's controller goes on holding the replies that it has read, wherever they were made.
    helpers = [row for row in actors if _is_helper(row) or _is_serve_controller(row)]
    if references.truncated:
        stores = await objects.summarize(http, node_id)
    else:
        stores = await objects.locate(http, references, actors, helpers)
    serves = any(_is_serve_controller(row) and node_id in (None, row["node_id"]) for row in actors)
    deployments = await _deployments(http, actors, waiting) if serves else ()
    drivers = await _driver_nodes(http) if any(map(_is_driver, running)) else {}
    truncated: dict[_Kind, bool] = {
        "job": drivers is None,
        "actor": any(map(is_truncated, living)),
        "task": is_truncated(tasks),
    }
    work = [
        *(_job(row, drivers or {}) for row in running),
        *(_actor(row, owners, deployments) for row in (*actors, *unplaced) if not _runs_a_job(row)),
        *(_task(row, owners) for row in await _live_tasks(http, tasks["result"], running)),
        *(_objects(each, store, owners) for each, store in sorted(stores.items())),
        *await _assumed(http, [kind for kind, is_so in truncated.items() if is_so]),
    ]
    return [each for each in work if node_id in (None, each.node)]


async def _assumed(http: Http, kinds: Sequence[_Kind]) -> list[Work]:
    """What a truncated table leaves out may be on any node."""
    nodes = [row["node_id"] for row in await http.rows("nodes", state="ALIVE")] if kinds else []
    return [
        Work(kind, node, f"{kind}s that Ray cannot list", node, driver=kind == "job", assumed=True)
        for kind in kinds
        for node in nodes
    ]


async def _live_tasks(http: Http, rows: Sequence[Row], running_jobs: Sequence[Row]) -> list[Row]:
    """Ray lists a task as running for 15 s after its job was killed, so ask about its process."""
    tasks = [row for row in rows if row.get("type") == "NORMAL_TASK"]
    job_ids = {row.get("job_id") for row in running_jobs}
    if all(row["job_id"] in job_ids for row in tasks):
        return tasks
    if is_truncated(workers := await http.table("workers", LIVE_WORKERS)):
        return tasks
    alive = {row["worker_id"] for row in workers["result"]}
    return [row for row in tasks if row["job_id"] in job_ids or row.get("worker_id") in alive]


async def _driver_nodes(http: Http) -> dict[tuple[str, str], str] | None:
    """Node ids by address and process id, or None if Ray has too many processes to list.

    Ray tells the node only of a job that was submitted.
    """
    table = await http.table("workers", {**LIVE_WORKERS, "worker_type": "DRIVER"})
    found = {(row["ip"], str(row["pid"])): row["node_id"] for row in table["result"]}
    return None if is_truncated(table) else found


def _deployments_of(actors: Sequence[Row], waiting: Sequence[Row]) -> tuple[Deployment, ...]:
    """As far as the replicas' actors tell."""

    def count(rows: Iterable[Row]) -> collections.Counter[tuple[str, str]]:
        names = (_SERVE_REPLICA.match(row.get("name") or "") for row in rows)
        return collections.Counter((name[1], name[2]) for name in names if name)

    running, starting = count(actors), count(row for row in waiting if row.get("node_id"))
    return tuple(
        Deployment(
            application=key[0], name=key[1], running=running[key], starting=starting[key], target=n
        )
        for key, n in (running + count(waiting)).items()
    )


async def _deployments(
    http: Http, actors: Sequence[Row], waiting: Sequence[Row]
) -> tuple[Deployment, ...] | None:
    try:
        status, body = await http.request("GET", serve.PATH, retry=False)
        if status == serve.NOT_IMPLEMENTED:
            return _deployments_of(actors, waiting)
        if status != 200:
            return None
        applications = (await http.parse(body))["applications"]
    except UnreachableError:
        return None
    # Serve goes on calling a dead replica running until its next health check.
    alive = {row["actor_id"] for row in actors}
    return tuple(
        Deployment(
            application=application,
            name=name,
            running=sum(
                each["state"] in serve.TAKES_REQUESTS and each.get("actor_id") in alive
                for each in row["replicas"]
            ),
            starting=sum(
                each["state"] == "STARTING" and bool(each.get("node_id"))
                for each in row["replicas"]
            ),
            target=row["target_num_replicas"],
        )
        for application, details in applications.items()
        for name, row in (details["deployments"] or _NOT_BUILT).items()
    )


def _is_serve_controller(actor: Row) -> bool:
    return bool(actor["class_name"] == "ServeController" and actor["ray_namespace"] == "serve")


def _runs_a_job(actor: Row) -> bool:
    """The supervisor of a submitted job, which is listed as that job."""
    return (actor.get("name") or "").startswith("_ray_internal")


def _is_helper(actor: Row) -> bool:
    name, namespace = actor.get("name") or "", actor.get("ray_namespace")
    return (
        _runs_a_job(actor)
        or namespace in HELPER_NAMESPACES
        # Train detaches one for each run, so that it can clean up after it. It has no name.
        or actor["class_name"] == "PlacementGroupCleaner"
        or (namespace == "serve" and "SERVE_PROXY_ACTOR" in name)
    )


def _job_id(job: Row) -> str:
    """A driver that was started by hand has no submission id."""
    return str(job.get("submission_id") or job["job_id"])


def _is_driver(job: Row) -> bool:
    return not job.get("submission_id")


def _job(row: Row, drivers: Mapping[tuple[str, str], str]) -> Work:
    entrypoint = Redactor(secret_values(replies.job_env(row)))(row.get("entrypoint") or "")
    node = row.get("driver_node_id")
    if not node and (process := row.get("driver_info")):
        node = drivers.get((process["node_ip_address"], str(process["pid"])))
    return Work("job", _job_id(row), entrypoint, node, job=_job_id(row), driver=_is_driver(row))


def _actor(row: Row, owners: Mapping[str, str], deployments: tuple[Deployment, ...] | None) -> Work:
    replica = _SERVE_REPLICA.match(row.get("name") or "")
    return Work(
        "actor",
        row["actor_id"],
        row.get("name") or row["class_name"],
        row.get("node_id"),
        job=owners.get(row["job_id"], row["job_id"]),
        application=replica[1] if replica else None,
        class_name=row["class_name"],
        internal=_is_helper(row) or (_is_serve_controller(row) and deployments == ()),
        deployments=deployments if _is_serve_controller(row) else (),
        # Data detaches the servers of a shuffle, and ends them with it.
        detached=bool(row.get("is_detached")) and row["class_name"] != "ShuffleFileServer",
    )


def _task(row: Row, owners: Mapping[str, str]) -> Work:
    job = owners.get(row["job_id"], row["job_id"])
    return Work("task", row["task_id"], row.get("name") or "", row.get("node_id"), job=job)


def _objects(node_id: str, store: objects.Store, owners: Mapping[str, str]) -> Work:
    jobs = {owners.get(job_id) for job_id in store.job_ids}
    job = jobs.pop() if len(jobs) == 1 else None
    work = Work("objects", node_id, str(store), node_id, job=job)
    return attrs.evolve(work, internal=store.internal, assumed=store.assumed)
