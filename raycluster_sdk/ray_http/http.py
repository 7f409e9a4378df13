"""Requests to the dashboard, with their retries."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any
from urllib.parse import quote

import aiohttp

from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.ray_http import replies

# Ray's own default is 100 rows.
_MOST_ROWS = 10_000
_RETRY_PAUSES_S = (0.1, 0.3, 0.6, 1, 2, 3)
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=15, sock_read=40)
_HEARTBEAT_S = 20
_BIG_REPLY = 100_000


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=_TIMEOUT)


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
        params = [("limit", str(_MOST_ROWS))]
        for key, value in equal.items():
            if value is not None:
                params += [
                    ("filter_keys", key),
                    ("filter_predicates", "="),
                    ("filter_values", value),
                ]
        return (await self.get(f"api/v0/{kind}", params))["data"]["result"]["result"]

    async def get(self, path: str, params: Any = None) -> Any:
        status, body = await self.request("GET", path, params=params)
        if status == 404 and path.startswith("api/jobs/") and path != "api/jobs/":
            return None
        try:
            if status == 200:
                return await parse(body)
        except ValueError:
            raise self.unreachable("what answers there is not Ray") from None
        raise self.unreachable(f"status {status} for {path}: {replies.complaint(body)}")

    async def request(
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
                    raise self.unreachable(reason) from None
            else:
                if status in (401, 403):
                    raise self.unreachable("it refused the cluster's token")
                if not pauses or (status < 500 and status != 429):
                    return status, body
            await asyncio.sleep(pauses.pop(0))

    async def messages(self, path: str) -> AsyncGenerator[str, None]:
        try:
            async with self._session.ws_connect(
                f"{self._url}/{path}", headers=self._headers, heartbeat=_HEARTBEAT_S, max_msg_size=0
            ) as socket:
                async for message in socket:
                    if message.type is aiohttp.WSMsgType.TEXT:
                        yield message.data
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self.unreachable(type(error).__name__) from None

    def unreachable(self, reason: str) -> UnreachableError:
        return UnreachableError(self._node, f"Ray's dashboard gave no answer: {reason}")


def job_path(job_id: str) -> str:
    return f"api/jobs/{quote(job_id, safe='')}"


async def parse(body: bytes) -> Mapping[str, Any]:
    parsed: Mapping[str, Any] = (
        json.loads(body) if len(body) < _BIG_REPLY else await asyncio.to_thread(json.loads, body)
    )
    return parsed
