"""The event loop behind all blocking calls: one for each process, started on first use."""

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


def start_thread(name: str, work: Callable[[], object]) -> None:
    threading.Thread(target=work, name=name, daemon=True).start()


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
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.loop: Loop | None = None
        self._starting = threading.Lock()

    def get(self) -> Loop:
        with self._starting:
            if self.loop is None:
                loop = Loop()
                start_thread("raycluster-loop", loop.serve)
                self.loop = loop
            return self.loop


background = _Background()
