"""General asyncio helpers: running work side by side, cancelling it, deadlines and polling."""

from __future__ import annotations

import asyncio
import contextlib
import math
import numbers
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, Generic, ParamSpec, TypeVar, cast

from raycluster_sdk.errors import ConfigError, RayClusterError, UnreachableError

T = TypeVar("T")
P = ParamSpec("P")

AT_ONCE = 128
# Dead links are noticed sooner; this is for hung disks.
ANSWER_TIMEOUT_S = 120
_MANY_NODES = 200


def now() -> float:
    """The library's one clock: that of the running loop, which sleeps and deadlines follow too."""
    try:
        return asyncio.get_running_loop().time()
    except RuntimeError:
        return time.monotonic()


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


class Latest(Generic[T]):
    """The answer to a costly question, which concurrent callers share."""

    def __init__(self, ask: Callable[[], Awaitable[T]]) -> None:
        self._ask = ask
        self._turn = asyncio.Lock()
        self._answer: T | None = None
        self._error: UnreachableError | None = None
        self._began = self._ended = -math.inf
        self._expired = now()

    async def get(self, max_age: float = 0) -> T:
        """With no `max_age`, the question is put after this call began. A failure lasts 1 s."""
        asked = now()
        async with self._turn:
            age = min(max_age, 1) if self._error else max_age
            recent = self._ended >= asked - age if age else self._began >= asked
            if not recent or self._began < self._expired:
                began = now()
                try:
                    self._answer, self._error = await self._ask(), None
                except UnreachableError as error:
                    self._error = error
                self._began, self._ended = began, now()
            if self._error:
                raise self._error
            return cast("T", self._answer)

    def expire(self) -> None:
        self._expired = now()


async def for_each(items: Collection[T], work: Callable[[T], Awaitable[object]]) -> None:
    """Work on the items in their order, `AT_ONCE` at a time."""
    queue = iter(items)

    async def lane() -> None:
        for item in queue:
            await work(item)
            await asyncio.sleep(0)

    await gather(*(lane() for _ in range(min(AT_ONCE, len(items)))))


async def compute(nodes: int, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function whose cost grows with the cluster, without holding the event loop."""
    if nodes < _MANY_NODES:
        return function(*args, **kwargs)
    return await asyncio.to_thread(function, *args, **kwargs)


def deadline(
    seconds: float | None, error: Callable[[], RayClusterError]
) -> contextlib.AbstractAsyncContextManager[None]:
    """Like `asyncio.timeout`, but raises our own error."""
    return _Deadline(seconds, error)


class _Deadline:
    """Not a generator, which would double the cost of something that is done for every request."""

    def __init__(self, seconds: float | None, error: Callable[[], RayClusterError]) -> None:
        self._seconds, self._error = seconds, error

    async def __aenter__(self) -> None:
        self._timeout = await asyncio.timeout(self._seconds).__aenter__()

    async def __aexit__(self, kind: type[BaseException] | None, *rest: Any) -> None:
        try:
            await self._timeout.__aexit__(kind, *rest)
        except TimeoutError:
            raise self._error() from None
        if kind and issubclass(kind, TimeoutError) and self._timeout.expired():
            raise self._error() from None


def check_timeout(timeout: object) -> None:
    """For a caller's own time-out. One below 0 has run out already."""
    if timeout is not None and (not isinstance(timeout, numbers.Real) or math.isnan(timeout)):
        raise ConfigError(f"timeout must be a number of seconds, not {timeout!r}")


def answering(node: str, request: str) -> contextlib.AbstractAsyncContextManager[None]:
    """The deadline for a question or a small write to a node."""
    reason = f"{request} took over {ANSWER_TIMEOUT_S} s"
    return deadline(ANSWER_TIMEOUT_S, lambda: UnreachableError(node, reason))


class Ticks:
    """Yields at once, and then after ever longer pauses.

    Not a generator, since leaving one of those early costs a task that outlives the call.
    """

    def __init__(self, first: float = 0.05, longest: float = 1) -> None:
        self._first, self._longest, self._pause = first, longest, 0.0

    def __aiter__(self) -> Ticks:
        return self

    async def __anext__(self) -> None:
        if self._pause:
            await asyncio.sleep(self._pause)
        self._pause = min(self._pause * 1.3 or self._first, self._longest)
