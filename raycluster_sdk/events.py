"""What the library reports while it works, and the delivery of that to listeners."""

from __future__ import annotations

import asyncio
import collections
import inspect
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Self

import attrs

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.steps import Step

if TYPE_CHECKING:
    from raycluster_sdk.model.plan import ActionKind, Plan

__all__ = [
    "ActionFailed",
    "ActionFinished",
    "ActionStarted",
    "ApplyFinished",
    "ApplyStarted",
    "Event",
    "EventStream",
    "Notice",
    "Output",
    "Progress",
    "Scaled",
    "StepFinished",
    "StepStarted",
    "UnmetDemand",
]

_log = logging.getLogger("raycluster_sdk")
_log.addHandler(logging.NullHandler())
BACKLOG = 100_000
_FLUSH_S = 1


@attrs.frozen
class Event:
    """The base of all events. One about the whole cluster names the head as its node."""

    cluster: str
    node: str
    time: float = attrs.field(factory=time.time, kw_only=True, repr=False)

    def __str__(self) -> str:
        names = [field.name for field in attrs.fields(type(self)) if field.repr][2:]
        details = "".join(f" {name}={getattr(self, name)}" for name in names)
        return f"{self.cluster} {self.node}: {type(self).__name__}{details}"


@attrs.frozen
class ApplyStarted(Event):
    plan: Plan = attrs.field(repr=False)


@attrs.frozen
class ApplyFinished(Event):
    ok: bool


@attrs.frozen
class ActionStarted(Event):
    kind: ActionKind


@attrs.frozen
class ActionFinished(Event):
    kind: ActionKind


@attrs.frozen
class ActionFailed(Event):
    kind: ActionKind
    error: str


@attrs.frozen
class StepStarted(Event):
    step: Step


@attrs.frozen
class StepFinished(Event):
    step: Step
    seconds: float


@attrs.frozen
class Progress(Event):
    """Bytes of a pull or a transfer."""

    step: Step
    done: int
    total: int


@attrs.frozen
class Output(Event):
    """A line that a step's command printed."""

    step: Step
    line: str


@attrs.frozen
class Notice(Event):
    """Something went wrong, or takes long, and the work goes on."""

    message: str


@attrs.frozen
class Scaled(Event):
    """The autoscaler changed the size of a group."""

    group: str
    before: int
    after: int


@attrs.frozen
class UnmetDemand(Event):
    """Ray waits for resources that no worker within the config's bounds can give."""

    shapes: tuple[dict[str, float], ...]


Listener = Callable[[Event], Awaitable[object] | object]


class EventStream:
    """An async iterator over events from its creation on. A reader that falls far behind loses
    the oldest. It ends when it or its cluster is closed."""

    def __init__(self, streams: set[EventStream]) -> None:
        self._backlog: collections.deque[Event] = collections.deque(maxlen=BACKLOG)
        self._arrived = asyncio.Event()
        self._streams = streams
        streams.add(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._backlog:
            if self not in self._streams:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        return self._backlog.popleft()

    def close(self) -> None:
        """Take no more events; those that have arrived can still be read."""
        self._streams.discard(self)
        self._arrived.set()

    def _put(self, event: Event) -> None:
        self._backlog.append(event)
        self._arrived.set()


class EventHub:
    """Hands each event to the log, the listeners and the streams. None of them can raise into
    the work, and an async listener cannot hold it up."""

    def __init__(self, *listeners: Listener | None) -> None:
        self._inline: list[Listener] = []
        self._deferred: list[Listener] = []
        for listener in filter(None, listeners):
            self.add(listener)
        self._streams: set[EventStream] = set()
        self._waiting: collections.deque[Callable[[], Awaitable[object]]] = collections.deque()
        self._delivery: asyncio.Task[None] | None = None

    def add(self, listener: Listener) -> None:
        if not callable(listener):
            raise ConfigError(f"on_event must be a function, not a {type(listener).__name__}")
        (self._deferred if inspect.iscoroutinefunction(listener) else self._inline).append(listener)

    def stream(self) -> EventStream:
        return EventStream(self._streams)

    def emit(self, event: Event) -> None:
        _log.log(_LEVELS.get(type(event), logging.INFO), "%s", event)
        for stream in self._streams:
            stream._put(event)
        for listener in self._inline:
            try:
                outcome = listener(event)
            except Exception:
                _log.exception("an event listener failed")
            else:
                if inspect.isawaitable(outcome):
                    self._defer(lambda outcome=outcome: outcome)  # type: ignore[misc]
        for listener in self._deferred:
            if len(self._waiting) < BACKLOG:
                self._defer(lambda listener=listener: listener(event))  # type: ignore[misc]

    async def flush(self) -> None:
        """Give async listeners a moment to catch up."""
        if self._delivery is not None and not self._delivery.done():
            await asyncio.wait([self._delivery], timeout=_FLUSH_S)

    async def close(self) -> None:
        for stream in list(self._streams):
            stream.close()
        await self.flush()
        self._waiting.clear()
        if self._delivery is not None and self._delivery is not asyncio.current_task():
            self._delivery.cancel()
            await self.flush()
        self._delivery = None

    def _defer(self, call: Callable[[], Awaitable[object]]) -> None:
        self._waiting.append(call)
        if self._delivery is None or self._delivery.done():
            self._delivery = asyncio.create_task(self._deliver())

    async def _deliver(self) -> None:
        while self._waiting:
            try:
                await self._waiting.popleft()()
            except Exception:
                _log.exception("an event listener failed")


_LEVELS: dict[type[Event], int] = {
    Output: logging.DEBUG,
    Progress: logging.DEBUG,
    Notice: logging.WARNING,
    UnmetDemand: logging.WARNING,
    ActionFailed: logging.ERROR,
}
