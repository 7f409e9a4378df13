"""A job's log, wherever its driver ran.

Ray's route for it asks the agent of the driver's node. That fails once the node has restarted, and
for a worker of Ray 2.40; where nodes share a machine, the agent reads another node's file. So a
worker's log is read as a file of its node, and its agent streams it only if the two agree.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator

import attrs

from raycluster_sdk.errors import JobError
from raycluster_sdk.model.names import split_address
from raycluster_sdk.model.ray_api import JobStatus
from raycluster_sdk.ray_http.http import Http, job_path, parse
from raycluster_sdk.ray_http.replies import Row, complaint

# Ray 2.40 sends this with status 200.
_OLDER_ERROR = b"[get_logs] Fetch log error"
_PAUSE_S = 0.3
# A file comes only whole, so a long one is asked for less often.
_CHARACTERS_PER_S = 2_000_000


@attrs.frozen
class JobLog:
    _http: Http
    _job_id: str

    async def read(self) -> str:
        job = await self._job()
        if node_id := job.get("driver_node_id"):
            nodes = await self._http.rows("nodes", state="ALIVE", node_id=node_id)
            if not nodes:
                return await self._left_behind(job)
            if not nodes[0]["is_head_node"] and (text := await self._file(node_id)) is not None:
                return text
        reply = await self._http.get(f"{job_path(self._job_id)}/logs")
        return str(reply["logs"]) if reply else ""

    async def tail(self) -> AsyncGenerator[str, None]:
        while not (node_id := (job := await self._job()).get("driver_node_id")):
            if _has_ended(job):
                return
            await asyncio.sleep(_PAUSE_S)
        if await self._agent_has_it(node_id):
            pieces = self._http.messages(f"{job_path(self._job_id)}/logs/tail")
        else:
            pieces = self._poll(node_id)
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                yield piece

    async def _agent_has_it(self, node_id: str) -> bool:
        nodes = await self._http.rows("nodes", state="ALIVE", node_id=node_id)
        if not nodes or nodes[0]["is_head_node"]:
            return bool(nodes)
        status, body = await self._http.request("GET", f"{job_path(self._job_id)}/logs", safe=False)
        said = (await parse(body))["logs"] if status == 200 else ""
        return bool(said) and (await self._file(node_id) or "").startswith(said)

    async def _poll(self, node_id: str) -> AsyncGenerator[str, None]:
        given = 0
        while not _has_ended(await self._job()) and (text := await self._file(node_id)) is not None:
            # The last line may end in the middle of a character.
            whole = text.rfind("\n") + 1
            if whole > given:
                yield text[given:whole]
                given = whole
            await asyncio.sleep(_PAUSE_S + len(text) / _CHARACTERS_PER_S)

    async def _left_behind(self, job: Row) -> str:
        host, _ = split_address(job.get("driver_agent_http_address") or "") or ("", 0)
        for node in await self._http.rows("nodes", state="ALIVE", node_ip=host):
            if (text := await self._file(node["node_id"])) is not None:
                return text
        raise JobError(
            f"the log of the job {self._job_id} went with the node that ran it, at {host}"
        )

    async def _file(self, node_id: str) -> str | None:
        name = f"job-driver-{self._job_id}.log"
        params = {"node_id": node_id, "filename": name, "lines": "-1", "format": "text"}
        status, body = await self._http.request(
            "GET", "api/v0/logs/file", params=params, safe=False
        )
        if status != 200 or body.startswith(_OLDER_ERROR):
            if b"file is not found" in body:
                return None
            raise self._http.unreachable(f"status {status} for {name}: {complaint(body)}")
        # The same line ends as from the agent.
        return re.sub(r"\r\n?", "\n", body.decode(errors="replace"))

    async def _job(self) -> Row:
        return await self._http.get(job_path(self._job_id)) or {}


def _has_ended(job: Row) -> bool:
    return not job or JobStatus(job["status"]).is_terminal
