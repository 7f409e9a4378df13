"""`RayApi` over the dashboard's HTTP routes."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.errors import JobError
from raycluster_sdk.model.ray_api import JobInfo, JobRequest, Load, RayNode, Work
from raycluster_sdk.model.serve import Application, ServeState
from raycluster_sdk.ray_http import replies, serve
from raycluster_sdk.ray_http.http import Http, job_path
from raycluster_sdk.ray_http.job_log import JobLog
from raycluster_sdk.ray_http.work import list_work

_UPLOAD_TIMEOUT_S = 1800
# The first job makes the head's agent connect to Ray, which is slow on a busy host.
_SUBMIT_TIMEOUT_S = 40


class Dashboard:
    def __init__(self, http: Http) -> None:
        self._http = http

    async def nodes(self, node_id: str | None = None) -> Sequence[RayNode]:
        rows = await self._http.rows("nodes", state="ALIVE", node_id=node_id)
        return [RayNode(row["node_id"], row["resources_total"]) for row in rows]

    async def accepts_jobs(self, head_id: str) -> bool:
        # Logs come from the node's agent, which also starts the jobs.
        params = {"node_id": head_id, "glob": "raylet.out", "timeout": "5"}
        status, _ = await self._http.request("GET", "api/v0/logs", params=params, retry=False)
        return status == 200

    async def work(self, node_id: str | None = None) -> Sequence[Work]:
        return await list_work(self._http, node_id)

    async def placement_groups(self) -> Sequence[Collection[str]]:
        rows = (await self._http.table("placement_groups", {}, detail="true"))["result"]
        return [
            {bundle["node_id"] for bundle in row["bundles"] if bundle.get("node_id")}
            for row in rows
            if row["state"] in ("CREATED", "RESCHEDULING")
        ]

    async def metrics_ports(self) -> Mapping[str, int]:
        rows = (await self._http.get("nodes", {"view": "summary"}))["data"]["summary"]
        raylets = (row.get("raylet", {}) for row in rows)
        return {x["nodeId"]: x["metricsExportPort"] for x in raylets if x.get("metricsExportPort")}

    async def load(self) -> Load | None:
        replied: list[Any] = await gather(
            self._http.request("GET", "api/cluster_status", retry=False),
            self._http.rows("nodes", state="ALIVE"),
        )
        (status, body), nodes = replied
        return replies.load(await self._http.parse(body), nodes) if status == 200 else None

    async def applications(self) -> Sequence[Application]:
        return await serve.read_applications(self._http)

    async def serve(self) -> ServeState:
        return await serve.read_state(self._http)

    async def deploy(self, document: Mapping[str, Any]) -> None:
        await serve.deploy(self._http, document)

    async def set_capacity(self, percent: float | None) -> None:
        await serve.set_capacity(self._http, percent)

    async def has_package(self, name: str) -> bool:
        path = f"api/packages/gcs/{name}"
        status, body = await self._http.request("GET", path)
        if status not in (200, 404):
            raise self._http.failure(path, status, body)
        return status == 200

    async def put_package(self, name: str, archive: bytes) -> None:
        async def blocks() -> AsyncGenerator[bytes, None]:
            for start in range(0, len(archive), 2**18):
                yield archive[start : start + 2**18]

        status, body = await self._http.request(
            "PUT", f"api/packages/gcs/{name}", data=blocks(), seconds=_UPLOAD_TIMEOUT_S, retry=False
        )
        if status != 200:
            raise JobError(f"Ray refused the package {name}: {replies.complaint(body)}")

    async def submit(self, request: JobRequest) -> None:
        status, body = await self._http.request(
            "POST",
            "api/jobs/",
            json=replies.submission(request),
            retry=False,
            seconds=_SUBMIT_TIMEOUT_S,
        )
        # The dashboard passes on its agent's refusals, such as of a taken id, with status 500.
        if status >= 500 and b"status code 400" not in body and b"already exists" not in body:
            raise self._http.failure("api/jobs/", status, body)
        if status != 200:
            raise JobError(f"Ray refused the job {request.id}: {replies.complaint(body)}")

    async def job(self, job_id: str) -> JobInfo | None:
        row = await self._http.get(job_path(str(job_id)))
        # An id such as "" leads to the list of all jobs.
        found = isinstance(row, dict) and row.get("submission_id") == str(job_id)
        return self._info(row) if found else None

    async def jobs(self) -> Sequence[JobInfo]:
        rows = [row for row in await self._http.get("api/jobs/") if row.get("submission_id")]
        return [self._info(row) for row in sorted(rows, key=lambda row: row["start_time"] or 0)]

    async def logs(self, job_id: str) -> str:
        return "".join([piece async for piece in JobLog(self._http, job_id).read()])

    def tail(self, job_id: str) -> AsyncGenerator[str, None]:
        return JobLog(self._http, job_id).tail()

    async def stop(self, job_id: str) -> None:
        status, body = await self._http.request("POST", f"{job_path(job_id)}/stop")
        if status != 200:
            raise JobError(f"Ray did not stop the job {job_id}: {replies.complaint(body)}")

    def _info(self, row: replies.Row) -> JobInfo:
        info = replies.job(row)
        return attrs.evolve(info, read_log=JobLog(self._http, info.id).read)
