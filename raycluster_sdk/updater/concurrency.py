"""Doing the same for many nodes, and waiting with a deadline."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import ParamSpec, TypeVar

from raycluster_sdk.errors import RayClusterError, UnreachableError
from raycluster_sdk.runners.streams import gather

T = TypeVar("T")
P = ParamSpec("P")

AT_ONCE = 128
# Dead links are noticed sooner; this is for hung disks.
ANSWER_TIMEOUT_S = 120
_MANY_NODES = 200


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


@contextlib.asynccontextmanager
async def deadline(
    seconds: float | None, error: Callable[[], RayClusterError]
) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but raises our own error."""
    timeout = asyncio.timeout(seconds)
    try:
        async with timeout:
            yield
    except TimeoutError:
        if not timeout.expired():
            raise
        raise error() from None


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
