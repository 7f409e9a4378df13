"""A ProxyCommand, run as ssh runs it: by a shell, with its messages kept out of the stream."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket

import attrs

_STDERR_KEPT = 1000


@attrs.frozen
class ProxyCommand:
    """A command with its tokens filled in, and the shell for it; None stands for `sh`."""

    text: str
    shell: str | None = None


class Proxy(asyncio.SubprocessProtocol):
    """A running proxy command. Not for Windows, where a socket cannot be a program's input."""

    _transport: asyncio.SubprocessTransport

    def __init__(self) -> None:
        self._said = b""
        self._stopping = False
        self._exited = asyncio.Event()
        self._quiet = asyncio.Event()

    @classmethod
    async def start(cls, command: ProxyCommand) -> tuple[Proxy, socket.socket]:
        """Start the command, and return it with the socket that leads through it."""
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                transport, proxy = await asyncio.get_running_loop().subprocess_shell(
                    cls,
                    command.text,
                    executable=command.shell,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    start_new_session=True,
                )
        except BaseException:
            ours.close()
            raise
        proxy._transport = transport
        return proxy, ours

    @property
    def finished(self) -> bool:
        return self._exited.is_set()

    async def error_output(self) -> str:
        """The end of its standard error, after a short wait for the rest."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                await self._quiet.wait()
        return self._said.decode(errors="replace").strip()

    def stop(self) -> None:
        if self.finished:
            self._transport.close()
        else:
            with contextlib.suppress(OSError):
                os.killpg(self._transport.get_pid(), signal.SIGKILL)
            self._stopping = True

    async def close(self) -> None:
        self.stop()
        await self._exited.wait()
        self._transport.close()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._said = (self._said + data)[-_STDERR_KEPT:]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._quiet.set()

    def process_exited(self) -> None:
        self._exited.set()
        if self._stopping:
            self._transport.close()
