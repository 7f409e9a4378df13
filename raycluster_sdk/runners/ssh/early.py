"""A session that is opened before its command is known, which saves that command a round trip.

Until it has its command, it is only an entry in sshd's table: no process runs for it.
"""

from __future__ import annotations

import asyncio
from typing import Any

import asyncssh
from asyncssh.packet import String

from raycluster_sdk.runners.ssh.channel import CommandChannel


class EarlyChannel(CommandChannel):
    """asyncssh opens a session and starts its command in one call, so this holds up the latter."""

    def __init__(self, ssh: asyncssh.SSHClientConnection, timeout_s: float) -> None:
        super().__init__(ssh, timeout_s)
        self._line: str | None = None
        self._decided = asyncio.Event()

    @property
    def is_waiting(self) -> bool:
        return not self._decided.is_set()

    def start(self, line: str) -> None:
        self._line = line
        self._decided.set()

    def close(self) -> None:
        super().close()
        self._decided.set()

    def connection_made(self, chan: Any) -> None:
        super().connection_made(chan)
        request = chan._make_request

        async def request_later(kind: bytes, *_: bytes) -> object:
            del chan._make_request
            await self._decided.wait()
            if self._line is None or self._abandoned:
                return False
            return await request(kind, String(self._line))

        chan._make_request = request_later

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._decided.set()
