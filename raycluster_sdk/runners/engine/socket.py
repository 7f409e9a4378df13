"""A connection to an engine whose two directions end separately.

asyncio's streams cannot half-close TLS, and drop what is still unread when a write fails.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl

from raycluster_sdk.runners.engine.address import Endpoint
from raycluster_sdk.runners.streams import CHUNK


class EngineSocket:
    """For one reader and one writer at a time. Failures are `OSError`s."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._loop = asyncio.get_running_loop()
        self._tls: ssl.SSLObject | None = None
        self._received, self._unsent = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._buffer = bytearray()

    @classmethod
    async def connect(cls, endpoint: Endpoint) -> EngineSocket:
        link = cls(await _connect(endpoint))
        try:
            if endpoint.tls is not None:
                await link._shake_hands(endpoint.tls, endpoint.address[0])
        except BaseException:
            link.close()
            raise
        return link

    async def read(self, count: int) -> bytes:
        """Exactly `count` bytes."""
        while len(self._buffer) < count:
            await self._fill()
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data

    async def read_until(self, end: bytes) -> bytes:
        """Up to and including `end`."""
        while end not in self._buffer and len(self._buffer) < CHUNK:
            await self._fill()
        return await self.read(self._buffer.find(end) + len(end))

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK):
            piece = data[start : start + CHUNK]
            if self._tls is not None:
                self._tls.write(piece)
                piece = self._unsent.read()
            await self._loop.sock_sendall(self._socket, piece)
            # A socket that is always ready would never give other tasks a turn.
            await asyncio.sleep(0)

    async def write_eof(self) -> None:
        """End our direction only."""
        if self._tls is None:
            self._socket.shutdown(socket.SHUT_WR)
            return
        with contextlib.suppress(ssl.SSLWantReadError):
            self._tls.unwrap()
        await self._loop.sock_sendall(self._socket, self._unsent.read())

    def close(self) -> None:
        self._socket.close()

    async def _receive(self) -> bytes:
        await asyncio.sleep(0)
        if data := await self._loop.sock_recv(self._socket, CHUNK):
            return data
        raise ConnectionError("the connection was closed")

    async def _fill(self) -> None:
        data = await self._receive()
        if self._tls is None:
            self._buffer += data
        else:
            self._received.write(data)
            self._decrypt(self._tls)

    def _decrypt(self, tls: ssl.SSLObject) -> None:
        # All of it, because `unwrap` fails on a record that it finds waiting.
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while data := tls.read(CHUNK):
                self._buffer += data

    async def _shake_hands(self, context: ssl.SSLContext, host: str) -> None:
        tls = context.wrap_bio(self._received, self._unsent, server_hostname=host)
        while self._tls is None:
            with contextlib.suppress(ssl.SSLWantReadError):
                tls.do_handshake()
                self._tls = tls
            await self._loop.sock_sendall(self._socket, self._unsent.read())
            if self._tls is None:
                self._received.write(await self._receive())


async def _connect(endpoint: Endpoint) -> socket.socket:
    loop = asyncio.get_running_loop()
    if isinstance(endpoint.address, str):
        return await _connect_to(socket.AF_UNIX, endpoint.address)
    *others, last = await loop.getaddrinfo(*endpoint.address, type=socket.SOCK_STREAM)
    for family, *_, address in others:
        with contextlib.suppress(OSError):
            return await _connect_to(family, address)
    return await _connect_to(last[0], last[4])


async def _connect_to(family: int, address: str | tuple[object, ...]) -> socket.socket:
    connection = socket.socket(family)
    try:
        connection.setblocking(False)
        if not isinstance(address, str):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        await asyncio.get_running_loop().sock_connect(connection, address)
    except BaseException:
        connection.close()
        raise
    return connection
