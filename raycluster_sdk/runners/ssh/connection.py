"""One SSH connection: its answers during the login, and its state afterwards."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence

import asyncssh

from raycluster_sdk.runners.ssh.proxy import Proxy

# Below sshd's default MaxSessions of 10, since it frees a closed session a moment late.
_SESSIONS = 8


class Connection(asyncssh.SSHClient):
    ssh: asyncssh.SSHClientConnection

    def __init__(
        self,
        trust: Callable[[asyncssh.SSHKey], bool],
        answer: Callable[[str, str], Awaitable[str | None]] | None,
    ) -> None:
        self._trust = trust
        self._answer = answer
        self._preface = ""
        self.offers_prompts = False
        self._timer: asyncio.TimerHandle | None = None
        self.proxy: Proxy | None = None
        self.reached = False
        self.began_login = False
        self.alive = True
        self.keepalive_failed = False
        self.max_sessions = _SESSIONS
        self.sessions = 0
        self.users = 0
        self.generation = 0

    @property
    def finished(self) -> bool:
        """Whether nothing is left to wait for."""
        return self.ssh.is_closed() and (self.proxy is None or self.proxy.finished)

    def close_after(self, seconds: float | None) -> None:
        """Set or, with None, withdraw the time at which the connection closes."""
        if self._timer is not None:
            self._timer.cancel()
        if seconds is not None and self.alive:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._disconnect)

    async def close(self) -> None:
        if self.reached:
            self._disconnect()
            await self.ssh.wait_closed()
        if self.proxy is not None:
            await self.proxy.close()

    def _disconnect(self) -> None:
        self.alive = False
        self.ssh.close()

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self.ssh, self.reached = conn, True
        _acknowledge_at_once(conn)
        # A hundred busy connections are decrypted in one turn of the event loop; keep it short.
        with contextlib.suppress(AttributeError):
            conn._transport.max_size = 32 * 1024  # type: ignore[union-attr]

    def connection_lost(self, exc: Exception | None) -> None:
        self.alive = False
        self.keepalive_failed = "keepalive" in str(exc)
        self.close_after(None)
        if self.proxy is not None:
            self.proxy.stop()

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        return self._trust(key)

    def begin_auth(self, username: str) -> None:
        self.began_login = True

    async def password_auth_requested(self) -> str | None:
        return await self._answer("Password: ", "") if self._answer else None

    def kbdint_auth_requested(self) -> str | None:
        # Once only: without PAM, sshd offers this method but fails it without asking anything,
        # and asking again would use up the tries before the password method has its turn.
        first, self.offers_prompts = not self.offers_prompts, True
        return "" if first and self._answer else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        assert self._answer is not None
        # A menu or a notice may come by itself, before the prompt that it explains.
        self._preface = "\n".join(filter(None, (self._preface, name, instructions))).strip()
        answers = []
        for prompt, _ in prompts:
            preface, self._preface = self._preface, ""
            if (answer := await self._answer(prompt, preface)) is None:
                return None
            answers.append(answer)
        return answers


def _acknowledge_at_once(ssh: asyncssh.SSHClientConnection) -> None:
    """Until a command has run, sshd holds small packets back until the last is acknowledged.

    With delayed acknowledgements that costs 40 ms a time: in each login, and for ever on a jump.
    """
    sock = ssh.get_extra_info("socket")
    if sys.platform != "linux" or sock is None or sock.family == socket.AF_UNIX:
        return
    receive = ssh.data_received

    def acknowledge(data: bytes, datatype: int | None = None) -> None:
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        receive(data, datatype)

    ssh.data_received = acknowledge  # type: ignore[method-assign]
