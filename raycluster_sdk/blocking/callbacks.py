"""Running the caller's functions off the event loop, where they may make blocking calls."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextvars
import inspect
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from raycluster_sdk.background import fulfil, start_thread
from raycluster_sdk.blocking.bridge import wait
from raycluster_sdk.cluster.commands import OutputHandler, Stream
from raycluster_sdk.events import BACKLOG, Event, Listener

T = TypeVar("T")

_log = logging.getLogger("raycluster_sdk")
_THREAD = "raycluster-callback"
# A listener that spends longer on one event may be waiting for the very call that waits for it.
_STUCK_S = 5


class Listening:
    """Delivers events in order. The work never waits for the listener, but its caller does."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener
        self._lane = _Lane()

    @property
    def listener(self) -> Listener | None:
        """What to give to the async API."""
        return self._queue if callable(self._listener) else self._listener

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for the work, and then until the listener has had its events."""
        try:
            result = wait(work)
        except Exception:
            self.catch_up()
            raise
        self.catch_up()
        return result

    def catch_up(self) -> None:
        if self._lane.backlog and threading.current_thread().name != _THREAD:
            wait(self._lane.catch_up())

    def _queue(self, event: Event) -> None:
        if self._lane.backlog < BACKLOG:
            self._lane.submit(lambda: self._deliver(event))

    def _deliver(self, event: Event) -> None:
        assert self._listener is not None
        try:
            _finish(self._listener(event))
        except Exception:
            _log.exception("an event listener failed")


def off_loop_output(handler: OutputHandler | None) -> OutputHandler | None:
    """As in the async API, the command waits for the handler and fails with it."""
    if not callable(handler):
        return handler
    lane = _Lane()

    async def hand_over(node: str, stream: Stream, text: str) -> None:
        await asyncio.wrap_future(lane.submit(lambda: _finish(handler(node, stream, text))))

    return hand_over


def _finish(outcome: object) -> None:
    async def result_of(awaitable: Awaitable[object]) -> None:
        await awaitable

    if inspect.isawaitable(outcome):
        asyncio.run(result_of(outcome))


class _Lane:
    """Calls functions one after another, in a thread that exists only while there are any."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        # The first is the one that is running.
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._finished = 0

    @property
    def backlog(self) -> int:
        return len(self._calls) if self._pid == os.getpid() else 0

    def submit(self, function: Callable[[], None]) -> concurrent.futures.Future[None]:
        if self._pid != os.getpid():
            self._reset()
        future: concurrent.futures.Future[None] = concurrent.futures.Future()
        # A notebook finds the cell for a print in the context.
        context = contextvars.copy_context()
        with self._lock:
            if not self._calls:
                start_thread(_THREAD, self._work)
            self._calls.append(lambda: fulfil(future, lambda: context.run(function)))
        return future

    async def catch_up(self) -> None:
        """Wait for the functions submitted so far, unless one is stuck."""
        last = asyncio.wrap_future(self.submit(lambda: None))
        finished = None
        while not last.done() and finished != self._finished:
            finished = self._finished
            await asyncio.wait([last], timeout=_STUCK_S)

    def _work(self) -> None:
        while True:
            with self._lock:
                call = self._calls[0]
            call()
            with self._lock:
                self._calls.popleft()
                self._finished += 1
                if not self._calls:
                    return
