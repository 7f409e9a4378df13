"""Requests to the dashboard, with their deadline and retries."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any
from urllib.parse import quote

import aiohttp

from raycluster_sdk.errors import RayApiError, UnreachableError
from raycluster_sdk.ray_http import replies

# For a reply to begin, however many tries that takes; and for each pause within it.
ANSWER_TIMEOUT_S = 15
# Ray's own default is 100 rows.
MOST_ROWS = 10_000
# Only this spelling reaches the GCS, whose table of workers keeps the dead ones too.
LIVE_WORKERS = {"is_alive": "True"}
_RETRY_PAUSES_S = (0.1, 0.3, 0.6, 1, 2, 3)
# A status 500 that outlives these tries is not going to pass.
_TRIES_FOR_500 = 4
# The dashboard also answers 500 when it cannot reach the GCS or a node's agent, which does pass.
_CANNOT_REACH = re.compile(
    rb"unavailable|deadline.exceeded|timed out|cannot connect|available agent|agent for node",
    re.IGNORECASE,
)
_HEARTBEAT_S = 20
_BIG_REPLY = 100_000


def new_session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


class Http:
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

    async def rows(self, kind: str, **equal: str | None) -> Any:
        """The rows of one of Ray's state tables whose columns have these values."""
        return (await self.table(kind, equal))["result"]

    async def table(self, kind: str, values: Mapping[str, str | None], **params: str) -> Any:
        """The rows, under `result`, with Ray's remarks on how complete they are."""
        query = [("limit", str(MOST_ROWS)), *params.items()]
        for key, value in values.items():
            if value is not None:
                query += [
                    ("filter_keys", key),
                    ("filter_predicates", "="),
                    ("filter_values", value),
                ]
        return (await self.get(f"api/v0/{kind}", query))["data"]["result"]

    async def get(self, path: str, params: Any = None) -> Any:
        status, body = await self.request("GET", path, params=params)
        if status == 404 and path.startswith("api/jobs/") and path != "api/jobs/":
            return None
        if status != 200:
            raise self.failure(path, status, body)
        return await self.parse(body)

    async def parse(self, body: bytes) -> Any:
        try:
            if len(body) < _BIG_REPLY:
                return json.loads(body)
            return await asyncio.to_thread(json.loads, body)
        except ValueError:
            raise self.unreachable("what answers there is not Ray") from None

    async def request(
        self,
        method: str,
        path: str,
        *,
        retry: bool = True,
        seconds: float = ANSWER_TIMEOUT_S,
        **options: Any,
    ) -> tuple[int, bytes]:
        """The status and the body. The reply must begin within `seconds`, retries included."""
        pauses = list(_RETRY_PAUSES_S if retry else ())
        clock, tries = asyncio.get_running_loop().time, 0
        give_up = clock() + seconds
        while True:
            stale, tries = self._link_error(), tries + 1
            try:
                async with self.reply(method, path, give_up - clock(), **options) as response:
                    body = b"".join([block async for block in self.blocks(response)])
            except RayApiError:
                raise
            except UnreachableError:
                # A failed link gets one more try, where a refused connection gets several.
                del pauses[: -1 if self._link_error() is not stale else 0]
                if not pauses or clock() + pauses[0] + 1 > give_up:
                    raise
            else:
                status = response.status
                if (
                    (status < 500 and status != 429)
                    or (status == 500 and tries >= _TRIES_FOR_500)
                    or not pauses
                    or clock() + pauses[0] + 1 > give_up
                ):
                    return status, body
            await asyncio.sleep(pauses.pop(0))

    @contextlib.asynccontextmanager
    async def reply(
        self, method: str, path: str, seconds: float = ANSWER_TIMEOUT_S, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One try. The body is still to be read, with `blocks`."""
        url, stale = f"{self._url}/{path}", self._link_error()
        try:
            async with asyncio.timeout(seconds):
                response = await self._session.request(
                    method, url, headers=self._headers, **options
                )
            async with response:
                if response.status in (401, 403):
                    reason = (
                        f"Ray's dashboard refused the cluster's token (status {response.status})."
                        " Was Ray restarted by hand, or does another Ray use the dashboard's port?"
                    )
                    raise RayApiError(self._node, reason, response.status)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            if (cause := self._link_error()) and cause is not stale:
                raise self.unreachable(str(cause)) from None
            late = "it timed out; the dashboard or the GCS is frozen or overloaded"
            reason = late if isinstance(error, TimeoutError) else type(error).__name__
            raise self.unreachable(reason) from None

    async def blocks(self, response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
        """A body may take any time, as long as it keeps coming."""
        while True:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                block = await response.content.readany()
            if not block:
                return
            yield block

    async def messages(self, path: str) -> AsyncGenerator[str, None]:
        """The text messages of a websocket."""
        url = f"{self._url}/{path}"
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                socket = await self._session.ws_connect(
                    url,
                    headers=self._headers,
                    heartbeat=_HEARTBEAT_S,
                    max_msg_size=0,
                    # Ray never reads from the socket, so it would not confirm our close.
                    timeout=aiohttp.ClientWSTimeout(ws_close=0.1),
                )
            async with socket:
                async for message in socket:
                    if message.type is aiohttp.WSMsgType.TEXT:
                        yield message.data
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self.unreachable(type(error).__name__) from None

    def failure(self, path: str, status: int, body: bytes) -> UnreachableError:
        """The error for a reply that is not the one asked for."""
        said = f"status {status} for {path}: {replies.complaint(body)}"
        if status == 500 and not _CANNOT_REACH.search(body):
            advice = "Its logs are dashboard*.log in download_logs()"
            return RayApiError(self._node, f"Ray's dashboard failed with {said}. {advice}", status)
        return self.unreachable(said)

    def unreachable(self, reason: str) -> UnreachableError:
        return UnreachableError(self._node, f"Ray's dashboard gave no answer: {reason}")


def is_truncated(table: Any) -> bool:
    """Ray cuts a table short at its source, before most filters, and `total` counts the dead."""
    return bool(table["num_after_truncation"] >= MOST_ROWS)


def job_path(job_id: str) -> str:
    return f"api/jobs/{quote(job_id, safe='')}"
