"""`RayApi` over the dashboard's HTTP routes."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import aiohttp

from raycluster_sdk.dashboard import replies
from raycluster_sdk.errors import JobError, UnreachableError
from raycluster_sdk.model.ray_api import JobInfo, JobRequest, Load, RayNode, Work
from raycluster_sdk.runners.streams import gather

# Ray's own default is 100 rows.
_MOST_ROWS = 10_000
_RETRY_PAUSES_S = (0.1, 0.3, 0.6, 1, 2, 3)
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=15, sock_read=40)
_UPLOAD_TIMEOUT = aiohttp.ClientTimeout(sock_connect=15, total=1800)
_HEARTBEAT_S = 20
_BIG_REPLY = 100_000


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=_TIMEOUT)


class Dashboard:
    """`link_error` tells why the tunnel to the head last failed, if it did."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        node: str,
        url: str,
        token: str | None,
        link_error: Callable[[], Exception | None],
    ) -> None:
        self._session = session
        self._node = node
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._link_error = link_error

    async def nodes(self, node_id: str | None = None) -> Sequence[RayNode]:
        rows = await self._rows("nodes", state="ALIVE", node_id=node_id)
        return [RayNode(row["node_id"], row["resources_total"]) for row in rows]

    async def accepts_jobs(self, head_id: str) -> bool:
        # Logs come from the node's agent, which also starts the jobs.
        params = {"node_id": head_id, "glob": "raylet.out", "timeout": "5"}
        status, _ = await self._request("GET", "api/v0/logs", params=params, safe=False)
        return status == 200

    async def work(self) -> Sequence[Work]:
        jobs, actors = await gather(self._get("api/jobs/"), self._rows("actors", state="ALIVE"))
        found = replies.running_jobs(jobs) + replies.actors(actors)
        return found and found + replies.tasks(await self._rows("tasks", state="RUNNING"))

    async def load(self) -> Load | None:
        status, body = await self._request("GET", "api/cluster_status", safe=False)
        if status != 200:
            return None
        return replies.load(await _parse(body), await self._rows("nodes", state="ALIVE"))

    async def has_package(self, name: str) -> bool:
        status, _ = await self._request("GET", f"api/packages/gcs/{name}")
        return status == 200

    async def put_package(self, name: str, archive: bytes) -> None:
        async def blocks() -> AsyncGenerator[bytes, None]:
            for start in range(0, len(archive), 2**18):
                yield archive[start : start + 2**18]

        path, timeout = f"api/packages/gcs/{name}", _UPLOAD_TIMEOUT
        status, body = await self._request("PUT", path, data=blocks(), timeout=timeout, safe=False)
        if status != 200:
            raise JobError(f"Ray refused the working directory: {replies.complaint(body)}")

    async def submit(self, request: JobRequest) -> None:
        status, body = await self._request(
            "POST", "api/jobs/", json=replies.submission(request), safe=False
        )
        if status >= 500 and b"already exists" not in body:
            raise self._unreachable(replies.complaint(body))
        if status != 200:
            raise JobError(f"Ray refused the job {request.id}: {replies.complaint(body)}")

    async def job(self, job_id: str) -> JobInfo | None:
        row = await self._get(_job_path(job_id))
        return replies.job(row) if row and row.get("submission_id") == job_id else None

    async def jobs(self) -> Sequence[JobInfo]:
        rows = [row for row in await self._get("api/jobs/") if row.get("submission_id")]
        return [replies.job(row) for row in sorted(rows, key=lambda row: row["start_time"] or 0)]

    async def logs(self, job_id: str) -> str:
        reply = await self._get(f"{_job_path(job_id)}/logs")
        return str(reply["logs"]) if reply else ""

    async def tail(self, job_id: str) -> AsyncGenerator[str, None]:
        url = f"{self._url}/{_job_path(job_id)}/logs/tail"
        try:
            async with self._session.ws_connect(
                url, headers=self._headers, heartbeat=_HEARTBEAT_S, max_msg_size=0
            ) as socket:
                async for message in socket:
                    if message.type is aiohttp.WSMsgType.TEXT:
                        yield message.data
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(type(error).__name__) from None

    async def stop(self, job_id: str) -> None:
        status, body = await self._request("POST", f"{_job_path(job_id)}/stop")
        if status != 200:
            raise JobError(f"Ray did not stop the job {job_id}: {replies.complaint(body)}")

    async def _rows(self, kind: str, **equal: str | None) -> Any:
        params = [("limit", str(_MOST_ROWS))]
        for key, value in equal.items():
            if value is not None:
                params += [
                    ("filter_keys", key),
                    ("filter_predicates", "="),
                    ("filter_values", value),
                ]
        return (await self._get(f"api/v0/{kind}", params))["data"]["result"]["result"]

    async def _get(self, path: str, params: Any = None) -> Any:
        status, body = await self._request("GET", path, params=params)
        if status == 404 and path.startswith("api/jobs/") and path != "api/jobs/":
            return None
        try:
            if status == 200:
                return await _parse(body)
        except ValueError:
            raise self._unreachable("what answers there is not Ray") from None
        raise self._unreachable(f"status {status} for {path}: {replies.complaint(body)}")

    async def _request(
        self, method: str, path: str, *, safe: bool = True, **options: Any
    ) -> tuple[int, bytes]:
        """A request that is `safe` to repeat is tried for some seconds."""
        pauses = list(_RETRY_PAUSES_S if safe else ())
        while True:
            stale = self._link_error()
            try:
                async with self._session.request(
                    method, f"{self._url}/{path}", headers=self._headers, **options
                ) as response:
                    status, body = response.status, await response.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = self._link_error()
                reason = str(cause) if cause and cause is not stale else type(error).__name__
                # Slow failures get one more try, where quick ones get several.
                del pauses[: -1 if cause is not stale or isinstance(error, TimeoutError) else 0]
                if not pauses:
                    raise self._unreachable(reason) from None
            else:
                if status in (401, 403):
                    raise self._unreachable("it refused the cluster's token")
                if not pauses or (status < 500 and status != 429):
                    return status, body
            await asyncio.sleep(pauses.pop(0))

    def _unreachable(self, reason: str) -> UnreachableError:
        return UnreachableError(self._node, f"Ray's dashboard gave no answer: {reason}")


def _job_path(job_id: str) -> str:
    return f"api/jobs/{quote(job_id, safe='')}"


async def _parse(body: bytes) -> Mapping[str, Any]:
    parsed: Mapping[str, Any] = (
        json.loads(body) if len(body) < _BIG_REPLY else await asyncio.to_thread(json.loads, body)
    )
    return parsed
