"""A local listener whose connections come out at an address on a runner's machine."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterable
from typing import Protocol

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import ConflictError, RayClusterError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.runners.protocol import Address
from raycluster_sdk.runners.streams import CHUNK, hang_up, read_chunks

_log = logging.getLogger("raycluster_sdk")


class Carrier(Protocol):
    """What a tunnel needs of a `CommandRunner`."""

    async def relay(
        self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink
    ) -> None: ...


class Tunnel:
    """Forwards local connections to `target`, through a runner.

    It outlives a dropped link, because each connection asks the runner anew.

    Attributes:
        runner: Carries the connections. Setting it leads new ones to another machine.
        last_error: Why a connection last failed; a local client only sees its socket close.
    """

    def __init__(self, runner: Carrier, target: Address) -> None:
        self.runner = runner
        self._target = target
        self._server: asyncio.Server | None = None
        self._folder: str | None = None
        self._relays: set[asyncio.Task[None]] = set()
        self._closed = False
        self.last_error: RayClusterError | None = None

    async def listen_tcp(self, port: int = 0) -> int:
        """Listen on loopback, and return the port."""
        try:
            self._server = await asyncio.start_server(self._accept, "127.0.0.1", port, limit=CHUNK)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            raise ConflictError(
                f"cannot listen on local port {port}: {reason}; choose another port"
            ) from None
        port = int(self._server.sockets[0].getsockname()[1])
        # Another loop's caller may have given up, and closed this meanwhile.
        if self._closed:
            self._server.close()
        return port

    async def listen_unix(self) -> str:
        """Listen on a socket that only this user can open, and return its path."""
        # Socket paths are short, and TMPDIR may not be.
        parent = None if len(tempfile.gettempdir()) < 60 else "/tmp"
        self._folder = tempfile.mkdtemp(prefix="raycluster-", dir=parent)
        path = f"{self._folder}/socket"
        self._server = await asyncio.start_unix_server(self._accept, path, limit=CHUNK)
        return path

    async def close(self) -> None:
        """Stop listening, and end the open connections. Safe to repeat."""
        self._closed = True
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        if self._server is not None:
            await _stop_listening(self._server)
        await cancel(*self._relays)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._closed:
            writer.transport.abort()
            return
        task = asyncio.create_task(self._relay(reader, writer))
        self._relays.add(task)
        task.add_done_callback(self._relays.discard)
        task.add_done_callback(lambda _: hang_up(writer))

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def write(chunk: bytes) -> None:
            writer.write(chunk)
            await writer.drain()

        try:
            with contextlib.suppress(OSError):
                await self.runner.relay(self._target, read_chunks(reader), write)
                # Wait until the client has taken everything.
                writer.transport.set_write_buffer_limits(0)
                await writer.drain()
        except RayClusterError as error:
            self.last_error = error
            _log.debug("tunnel to %s: %s", self._target, error)


async def _stop_listening(server: asyncio.Server) -> None:
    """asyncio would leave a client that it accepted in the last turn connected to nothing."""
    try:
        with contextlib.suppress(NotImplementedError):
            for listener in server.sockets:
                server.get_loop().remove_reader(listener.fileno())
        await asyncio.sleep(0)
    finally:
        server.close()
