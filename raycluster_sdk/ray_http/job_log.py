"""A job's log, in pieces, wherever its driver ran and whatever bytes it holds.

Ray has four routes to it:

- `/api/jobs/ID/logs` holds the whole log in three processes, and fails on bytes that are not UTF-8.
- `/api/v0/logs/stream` never notices a reader that has left, and a hundred such streams use up
  the state API's limit on requests. Neither of these two is used.
- `/api/v0/logs/file` sends a node's file as it is, whole or its last lines, but from no offset.
- The websocket `/api/jobs/ID/logs/tail` follows the log until a byte is not UTF-8. It fails for a
  worker of Ray 2.40, and where nodes share an agent's port it reads another node's file.

So the log is read as a file. It is followed through the websocket for as long as that works, and
after that by reading the file again and again.
"""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import io
import re
from collections.abc import AsyncGenerator

import attrs

from raycluster_sdk.concurrency import now
from raycluster_sdk.errors import JobError, UnreachableError
from raycluster_sdk.model.names import split_address
from raycluster_sdk.model.ray_api import JobStatus
from raycluster_sdk.ray_http.http import Http, job_path
from raycluster_sdk.ray_http.replies import Row

_FILE_ROUTE = "api/v0/logs/file"
# Ray 2.40 to 2.44 end the body with an error, under status 200. gRPC's take several lines.
_OLDER_ERROR = re.compile(rb"\[get_logs\] Fetch log error: .*(?:\n\t.*)*(?:\n>)?\Z")
# Ray's limit for sending a whole file is 30 s unless we name another.
_TRANSFER_TIMEOUT_S = 86_400
_PAUSE_S = 0.3
_FIRST_MESSAGE_S = 3
_STATUS_INTERVAL_S = 2
# A file comes only from its start, so a long one is asked for less often.
_CHARACTERS_PER_S = 2_000_000


@attrs.frozen
class JobLog:
    _http: Http
    _job_id: str

    async def read(self, lines: int | None = None) -> AsyncGenerator[str, None]:
        """The log as it is now: all of it, or at least its last `lines`."""
        if node := await self._node(await self._job()):
            async with contextlib.aclosing(self._file(node["node_id"], lines)) as pieces:
                async for piece in pieces:
                    yield piece

    async def tail(self) -> AsyncGenerator[str, None]:
        """The log as it grows, until about when the job ends."""
        while not (job := await self._job()).get("driver_node_id"):
            if _has_ended(job):
                return
            await asyncio.sleep(_PAUSE_S)
        node = await self._node(job)
        assert node is not None
        given = 0
        with contextlib.suppress(UnreachableError):
            async with contextlib.aclosing(self._websocket(node)) as pieces:
                async for piece in pieces:
                    given += len(piece)
                    yield piece
        next_read = 0.0
        while not _has_ended(await self._job()):
            if now() >= next_read:
                seen = 0
                async with contextlib.aclosing(self._file(node["node_id"], final=False)) as pieces:
                    async for piece in pieces:
                        seen += len(piece)
                        if seen > given:
                            new, given = piece[given - seen :], seen
                            yield new
                next_read = now() + seen / _CHARACTERS_PER_S
            await asyncio.sleep(_PAUSE_S)

    async def _websocket(self, node: Row) -> AsyncGenerator[str, None]:
        path = f"{job_path(self._job_id)}/logs/tail"
        async with contextlib.aclosing(self._http.messages(path)) as messages:
            if not node["is_head_node"]:
                if not (first := await self._first_if_right(messages, node["node_id"])):
                    return
                yield first
            asked = now()
            async for message in messages:
                yield message
                # At ten lines a message it may be far behind; the file has the rest sooner.
                if now() - asked > _STATUS_INTERVAL_S:
                    if _has_ended(await self._job()):
                        return
                    asked = now()

    async def _first_if_right(self, messages: AsyncGenerator[str, None], node_id: str) -> str:
        """The first message, if it comes soon and the node's own file begins the same way."""
        try:
            async with asyncio.timeout(_FIRST_MESSAGE_S):
                first = await anext(messages, "")
        except TimeoutError:
            return ""
        async with contextlib.aclosing(self._file(node_id, final=False)) as pieces:
            start = await anext(pieces, "")
        return first if start and start[: len(first)] == first[: len(start)] else ""

    async def _node(self, job: Row) -> Row | None:
        """The node that holds the log, or None before the driver has one."""
        if not (node_id := job.get("driver_node_id")):
            return None
        for node in await self._http.rows("nodes", state="ALIVE", node_id=node_id):
            return dict(node)
        # A node that has restarted has a new id, but may still have the file.
        host, _ = split_address(job.get("driver_agent_http_address") or "") or ("", 0)
        for node in await self._http.rows("nodes", state="ALIVE", node_ip=host):
            async with contextlib.aclosing(self._file(node["node_id"], 1)) as pieces:
                if await anext(pieces, None) is not None:
                    return dict(node)
        raise JobError(
            f"the log of the job {self._job_id} went with the node that ran it, at {host}"
        )

    async def _file(
        self, node_id: str, lines: int | None = None, *, final: bool = True
    ) -> AsyncGenerator[str, None]:
        """Nothing if there is no such file. Unless `final`, a split character is held back."""
        params = {
            "node_id": node_id,
            "filename": f"job-driver-{self._job_id}.log",
            "lines": lines or -1,
            "format": "text",
            "timeout": _TRANSFER_TIMEOUT_S,
        }
        # The same line ends as through the websocket.
        decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder("utf-8")("replace"), True
        )
        async with (
            self._http.reply("GET", _FILE_ROUTE, params=params) as reply,
            contextlib.aclosing(self._http.blocks(reply)) as blocks,
        ):
            # Held back until more follows, which shows that it was the job's own text.
            complaint = b""
            async for block in blocks:
                if reply.status != 200:
                    complaint += block
                    continue
                error = _OLDER_ERROR.search(block)
                text = block[: error.start()] if error else block
                if piece := decoder.decode(complaint + text):
                    yield piece
                complaint = block[len(text) :]
            if reply.status == 200 and not complaint:
                yield decoder.decode(b"", final)
            elif b"file is not found" not in complaint:
                status = 500 if reply.status == 200 else reply.status
                raise self._http.failure(_FILE_ROUTE, status, complaint)

    async def _job(self) -> Row:
        return await self._http.get(job_path(self._job_id)) or {}


def _has_ended(job: Row) -> bool:
    return not job or JobStatus(job["status"]).is_terminal
