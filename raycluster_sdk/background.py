"""The event loop for what must not depend on the caller's: blocking calls, and forwards.

There is one for each process, in a thread of its own, and it is started on first use.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

_WIND_DOWN_S = 10


class Loop(asyncio.SelectorEventLoop):
    """In a forked child it counts as closed, so that clusters there connect anew and leave the
    parent's connections alone."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        super().__init__()
        self._kept: set[asyncio.Task[Any]] = set()
        # In a forked child, what the parent had open. The dead thread's stack keeps it alive.
        self.inherited: list[object] = []
        self.set_default_executor(_ThreadPerCall())

    def is_closed(self) -> bool:
        return self._pid != os.getpid() or super().is_closed()

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # A child that drops its copy of a connection has not forgotten to close it.
        if self._pid == os.getpid():
            super().call_exception_handler(context)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that may outlive the interest in it."""
        task = self.create_task(work)
        self._kept.add(task)
        task.add_done_callback(self._kept.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    def tell(self, action: Callable[[], object]) -> None:
        """Have something done, without waiting. Safe in a finalizer."""
        if not self.is_closed():
            self.call_soon_threadsafe(action)

    def serve(self) -> None:
        while True:
            # A task that raises these hands them to its own caller; the others must go on.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.run_forever()
                break
        # What was closed last still has to let go of its descriptors.
        self.run_until_complete(self._wind_down())
        self.close()

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Have work done here, from another loop. It is finished even if the caller gives up."""
        done = asyncio.run_coroutine_threadsafe(work, self)
        return await asyncio.shield(asyncio.wrap_future(done))

    async def _wind_down(self) -> None:
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=_WIND_DOWN_S)
        await self.shutdown_asyncgens()


class _ThreadPerCall(concurrent.futures.ThreadPoolExecutor):
    """The standard pool refuses work once the main thread has ended, though others may run on."""

    def submit(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def work() -> None:
            fulfil(future, lambda: function(*args, **kwargs))

        try:
            start_thread("raycluster-work", work)
        except RuntimeError:
            # Python 3.12 starts no thread in an exit handler.
            work()
        return future


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def fulfil(future: concurrent.futures.Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except StopIteration as error:
            # An asyncio future cannot hold this one, and would never end.
            future.set_exception(RuntimeError(f"a function raised {error!r}"))
        except BaseException as error:
            future.set_exception(error)


class _Background:
    """Keeps the loop running for as long as anyone needs it.

    Attributes:
        loop: The loop, once a blocking call has asked for it. From then on it never stops.
        parents_loop: In a forked child, what `loop` was in the parent.
    """

    def __init__(self) -> None:
        self.loop: Loop | None = None
        self.reset()

    def reset(self) -> None:
        self.parents_loop, self.loop = self.loop, None
        self._running: tuple[Loop, threading.Thread] | None = None
        self._users = 0
        # The garbage collector may end a blocking iterator in the middle of a borrow.
        self._lock = threading.RLock()

    def get(self) -> Loop:
        with self._lock:
            self.loop = self.loop or self._take()
            return self.loop

    def borrow(self, stack: contextlib.AsyncExitStack) -> Loop:
        """The loop, until `stack` is closed. Its thread ends with its last user."""
        loop = self._take()
        stack.push_async_callback(self._give_back, loop)
        return loop

    def _take(self) -> Loop:
        with self._lock:
            if self._running is None:
                loop = Loop()
                self._running = loop, start_thread("raycluster-loop", loop.serve)
            self._users += 1
            return self._running[0]

    async def _give_back(self, loop: Loop) -> None:
        with self._lock:
            if self._running is None or self._running[0] is not loop:
                return
            self._users -= 1
            if self._users:
                return
            thread, self._running = self._running[1], None
        loop.tell(loop.stop)
        await asyncio.to_thread(thread.join)


background = _Background()
if os.name == "posix":
    os.register_at_fork(after_in_child=background.reset)
