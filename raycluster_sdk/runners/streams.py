"""Small pieces for moving bytes, shared by the runners and their callers."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, Generic, Protocol, TypeVar

from raycluster_sdk.runners.protocol import Sink

T = TypeVar("T")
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


async def gather(*work: Coroutine[Any, Any, T]) -> list[T]:
    """Like `asyncio.gather`, but nothing is left running when one part fails."""
    tasks = [asyncio.create_task(part) for part in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def alongside(main: Coroutine[Any, Any, T], helper: Coroutine[Any, Any, object]) -> T:
    """Run both until `main` ends. An error of `helper` ends `main` too."""
    main_task, helper_task = asyncio.create_task(main), asyncio.create_task(helper)
    try:
        await asyncio.wait((main_task, helper_task), return_when=asyncio.FIRST_COMPLETED)
        if helper_task.done():
            helper_task.result()
        return await main_task
    finally:
        await cancel(main_task, helper_task)


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Cancel tasks and wait for their clean-up."""
    for task in tasks:
        if not task.done() and not task.cancelling():
            task.cancel()
        # Marks the exception as seen; the caller has its own reason to stop.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
    if running := [task for task in tasks if not task.done()]:
        await asyncio.wait(running)


class Shared(Generic[T]):
    """Work that concurrent callers do once. It carries on when one of them is cancelled."""

    def __init__(self) -> None:
        self._task: asyncio.Task[T] | None = None

    async def join(self, start: Callable[[], Coroutine[Any, Any, T]], stopped: Exception) -> T:
        """Wait for the run in progress, or start one. Raise `stopped` if `stop` ends it."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(start())
            self._task.add_done_callback(lambda done: done.cancelled() or done.exception())
        task = self._task
        await asyncio.wait([task])
        if task.cancelled():
            raise stopped
        return task.result()

    async def stop(self) -> None:
        if self._task is not None and not self._task.done():
            await cancel(self._task)
