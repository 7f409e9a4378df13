"""Waiting in a thread for a coroutine, an async generator or an async context manager."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from typing import Any, Generic, TypeVar

from raycluster_sdk.background import Loop, background
from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import RayClusterError

T = TypeVar("T")

# Not every kind of interrupt wakes a thread that waits for a lock.
_LOOK_UP_S = 0.1
_READ_AHEAD = 1000


def wait(work: Coroutine[Any, Any, T]) -> T:
    """An interrupt cancels the work and waits for its clean-up; a second one stops waiting."""
    try:
        call = _Call(usable_loop(), work)
    except BaseException:
        work.close()
        raise
    caller = _current_task()
    cancellations = caller.cancelling() if caller else 0
    try:
        call.loop.tell(call.start)
        while not call.join():
            # `asyncio.run` answers Ctrl-C by cancelling its task, which is stuck in here.
            if caller and caller.cancelling() > cancellations:
                raise asyncio.CancelledError
    except BaseException:
        try:
            call.loop.tell(call.cancel)
            while not call.join():
                continue
        except BaseException:
            call.loop.tell(call.cancel)
            raise
        raise
    assert call.task is not None
    return call.task.result()


def on_loop(function: Callable[[], T]) -> T:
    async def call() -> T:
        return function()

    return wait(call())


def iterate(source: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """One task reads ahead, since changing threads for each item would be slow."""
    loop = usable_loop()
    items: asyncio.Queue[T] = asyncio.Queue(_READ_AHEAD)
    news = asyncio.Event()

    async def read() -> None:
        try:
            async with contextlib.aclosing(source):
                async for item in source:
                    await items.put(item)
                    news.set()
        finally:
            news.set()

    async def take(reader: asyncio.Task[None]) -> list[T]:
        if loop.is_closed():
            raise RayClusterError("this iterator belongs to the parent process; make a new one")
        while items.empty() and not reader.done():
            news.clear()
            await news.wait()
        if items.empty():
            reader.result()
        return [items.get_nowait() for _ in range(items.qsize())]

    with _beside(loop, read) as reader:
        while batch := wait(take(reader)):
            yield from batch


@contextlib.contextmanager
def inside(make: Callable[[], contextlib.AbstractAsyncContextManager[None]]) -> Iterator[None]:
    """One task enters and leaves the context, as task groups and time-outs require."""
    loop = usable_loop()
    entered, leave = asyncio.Event(), asyncio.Event()

    async def stay() -> None:
        try:
            async with make():
                entered.set()
                await leave.wait()
        finally:
            entered.set()

    async def enter(task: asyncio.Task[None]) -> None:
        await entered.wait()
        if task.done():
            task.result()

    async def finish(task: asyncio.Task[None]) -> None:
        leave.set()
        await task

    with _beside(loop, stay) as task:
        wait(enter(task))
        yield
        if not loop.is_closed():
            wait(finish(task))


@contextlib.contextmanager
def _beside(
    loop: Loop, work: Callable[[], Coroutine[Any, Any, None]]
) -> Iterator[asyncio.Task[None]]:
    """A task that is cancelled if the block fails."""
    tasks: list[asyncio.Task[None]] = []
    try:
        on_loop(lambda: tasks.append(loop.spawn(work())))
        yield tasks[0]
    except GeneratorExit:
        # The garbage collector may be the caller, in any thread, so this cannot wait.
        loop.tell(tasks[0].cancel)
        raise
    except BaseException:
        if not loop.is_closed():
            wait(cancel(*tasks))
        raise


def usable_loop() -> Loop:
    if sys.is_finalizing():
        raise RayClusterError("Python is shutting down; make this call before the program ends")
    loop = background.get()
    with contextlib.suppress(RuntimeError):
        if asyncio.get_running_loop() is loop:
            raise RayClusterError(
                "a blocking call was made on the library's own event loop, where it could never"
                " end; make it from another thread, or from on_event"
            )
    return loop


def _current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


class _Call(Generic[T]):
    """`start` and `cancel` run on the loop, `join` in the caller's thread."""

    def __init__(self, loop: Loop, work: Coroutine[Any, Any, T]) -> None:
        self.loop = loop
        self.task: asyncio.Task[T] | None = None
        self._work = work
        self._ended = False
        # A bare lock, since an interrupt can leave an Event's own lock in any state.
        self._running = threading.Lock()
        self._running.acquire()

    def start(self) -> None:
        self.task = self.loop.spawn(self._work)
        self.task.add_done_callback(self._end)

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()
        elif not self._ended:
            self._work.close()
            self._end()

    def join(self) -> bool:
        return self._ended or self._running.acquire(timeout=_LOOK_UP_S)

    def _end(self, *_: object) -> None:
        self._ended = True
        self._running.release()
