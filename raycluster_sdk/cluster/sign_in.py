"""Links that sign a browser in to Ray's dashboard.

Whoever has the token can run code on the cluster, and a link may be saved in a notebook. So a link
holds a ticket in its place, which is soon worthless. The ticket buys the cookie that Ray's own
dialog would set; the way to the dashboard itself never adds a token.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import sys
from pathlib import Path

import attrs
from aiohttp import web

from raycluster_sdk.background import Loop, background
from raycluster_sdk.concurrency import now
from raycluster_sdk.model.names import join_address

_GOOD_FOR_S = 120
_COOKIE = "ray-authentication-token"
_PRIVATE = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}


@attrs.frozen
class _Ticket:
    dashboard: str
    token: str = attrs.field(repr=False)
    expires: float


class SignIn:
    """Serves the links on the background loop, so that they work during a long cell."""

    def __init__(self, until_closed: contextlib.AsyncExitStack) -> None:
        self._loop: Loop = background.borrow(until_closed)
        self._server: web.ServerRunner | None = None
        self._ports: dict[str, int] = {}
        self._tickets: dict[str, _Ticket] = {}
        self._turn = asyncio.Lock()
        self._closed = False
        until_closed.push_async_callback(self._close)

    @property
    def usable(self) -> bool:
        """False once it is closed, and in a forked child."""
        return not (self._closed or self._loop.is_closed())

    async def link(self, host: str, dashboard: str, token: str) -> str:
        """`host` is the dashboard's, since a cookie is for all the ports of one host."""
        ticket, key = (
            _Ticket(dashboard, token, now() + _GOOD_FOR_S),
            secrets.token_hex(16),
        )
        self._tickets[key] = ticket
        return f"http://{join_address(host, await self._loop.run(self._listen(host)))}/{key}"

    async def _listen(self, host: str) -> int:
        async with self._turn:
            if self._server is None:
                self._server = web.ServerRunner(web.Server(self._answer, access_log=None))
                await self._server.setup()
            if host not in self._ports:
                await web.TCPSite(self._server, host, 0).start()
                self._ports[host] = self._server.addresses[-1][1]
            return self._ports[host]

    async def _close(self) -> None:
        async def close() -> None:
            async with self._turn:
                if self._server is not None:
                    await self._server.cleanup()

        if self.usable:
            self._closed = True
            await self._loop.run(close())

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        key = request.path.removeprefix("/")
        if key in self._tickets and request.method == "GET" and request.transport:
            ends = (request.transport.get_extra_info(end)[1] for end in ("peername", "sockname"))
            if await asyncio.to_thread(_is_another_user, *ends):
                return _refusal("This link was made for another user of this machine.")
            ticket = self._tickets.pop(key, None)
            if ticket and now() < ticket.expires:
                reply = web.Response(status=303, headers={"Location": ticket.dashboard, **_PRIVATE})
                reply.set_cookie(_COOKIE, ticket.token, httponly=True, samesite="Strict")
                return reply
        return _refusal(
            "This link has been used, or has expired. For a new one, call"
            " cluster.dashboard_url(sign_in=True)."
        )


def _refusal(text: str) -> web.Response:
    return web.Response(status=403, text=text, headers=_PRIVATE)


def _is_another_user(their_port: int, our_port: int) -> bool:
    """Only Linux tells whose a connection is. Root could read the token anyway."""
    if sys.platform != "linux":
        return False
    ends = f":{their_port:04X}", f":{our_port:04X}"
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                if (row[1][-5:], row[2][-5:]) == ends and int(row[7]) not in (0, os.geteuid()):
                    return True
    return False
