"""Small pieces for moving bytes, shared by the runners and their callers."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Protocol

from raycluster_sdk.model.requests import Sink

CHUNK = 256 * 1024


class Readable(Protocol):
    def read(self, n: int, /) -> Awaitable[bytes]: ...


class Buffer:
    """A sink that keeps what it is given; with a limit, only the last `limit` bytes."""

    def __init__(self, limit: int | None = None) -> None:
        self.data = bytearray()
        self.truncated = False
        self._limit = limit

    async def __call__(self, chunk: bytes) -> None:
        self.data += chunk
        if self._limit is not None and len(self.data) > self._limit:
            del self.data[: len(self.data) - self._limit]
            self.truncated = True

    def text(self) -> str:
        return self.data.decode(errors="replace")


async def chunks(*parts: bytes) -> AsyncIterator[bytes]:
    for part in parts:
        yield part


async def read_chunks(reader: Readable) -> AsyncIterator[bytes]:
    while chunk := await reader.read(CHUNK):
        yield chunk


async def pump(reader: Readable, sink: Sink) -> None:
    while chunk := await reader.read(CHUNK):
        await sink(chunk)


async def feed(source: AsyncIterable[bytes], write: Sink, write_eof: Callable[[], object]) -> None:
    """Copy `source` to a peer that is free to stop reading. Errors of `source` do come out."""
    async for chunk in source:
        try:
            await write(chunk)
        except OSError:
            return
        # Neither side has to wait when the peer keeps up, and the loop must still turn.
        await asyncio.sleep(0)
    try:
        write_eof()
    except OSError:
        return


def hang_up(writer: asyncio.StreamWriter) -> None:
    """Close now. A plain close stays open for as long as the peer leaves something unread."""
    if writer.transport.get_write_buffer_size():
        writer.transport.abort()
    else:
        writer.close()
