"""One request for the many nodes that share an engine and ask it the same thing."""

from __future__ import annotations

import asyncio
import collections
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Batcher:
    """Runs one call at a time for each key, and gives its result to all who were waiting.

    It is not a cache: a caller only gets a result of a call that began after it asked. So any
    number of concurrent callers cost two calls, and none of them sees the past.
    """

    def __init__(self) -> None:
        self._locks: dict[Hashable, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._latest: dict[Hashable, tuple[float, Any]] = {}

    async def run(
        self, key: Hashable, call: Callable[[], Awaitable[T]], *, since: float | None = None
    ) -> T:
        """The result of `call`, or of another with this key that began after `since`.

        `since` is a reading of `time.perf_counter`, by default the present. Callers must not
        change the result. An error is not shared, so the next caller tries for itself.
        """
        since = time.perf_counter() if since is None else since
        async with self._locks[key]:
            if key not in self._latest or self._latest[key][0] <= since:
                self._latest[key] = time.perf_counter(), await call()
            return cast(T, self._latest[key][1])
