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
from raycluster_sdk.interrupts import interruptible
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
    """The base of all events. Its `str` is one line for a log.

    Attributes:
        cluster: The cluster's name.
        node: The node's name. An event about the whole cluster names the head.
        time: When it happened, in seconds since the Unix epoch.
    """

    cluster: str
    node: str
    time: float = attrs.field(factory=time.time, kw_only=True, repr=False)

    def __str__(self) -> str:
        names = [field.name for field in attrs.fields(type(self)) if field.repr][2:]
        details = "".join(f" {name}={getattr(self, name)}" for name in names)
        return f"{self.cluster} {self.node}: {type(self).__name__}{details}"


@attrs.frozen
class ApplyStarted(Event):
    """A plan is about to be carried out.

    Attributes:
        plan: The plan.
    """

    plan: Plan = attrs.field(repr=False)


@attrs.frozen
class ApplyFinished(Event):
    """An apply has ended, whether it succeeded, failed or was cancelled.

    Attributes:
        ok: Whether it succeeded.
    """

    ok: bool


@attrs.frozen
class ActionStarted(Event):
    """Work on one node has begun.

    Attributes:
        kind: What is done to the node.
    """

    kind: ActionKind


@attrs.frozen
class ActionFinished(Event):
    """All steps on one node have succeeded.

    Attributes:
        kind: What is done to the node.
    """

    kind: ActionKind


@attrs.frozen
class ActionFailed(Event):
    """Work on one node has failed.

    Attributes:
        kind: What was being done to the node.
        error: The error's message, with secrets hidden.
    """

    kind: ActionKind
    error: str


@attrs.frozen
class StepStarted(Event):
    """One step of a node's action has begun.

    Attributes:
        step: The step.
    """

    step: Step


@attrs.frozen
class StepFinished(Event):
    """One step of a node's action has succeeded.

    Attributes:
        step: The step.
        seconds: How long it took.
    """

    step: Step
    seconds: float


@attrs.frozen
class Progress(Event):
    """A pull or a transfer has moved more bytes.

    Attributes:
        step: The step that moves them.
        done: Bytes so far.
        total: Bytes in all, or 0 if that is not known.
    """

    step: Step
    done: int
    total: int


@attrs.frozen
class Output(Event):
    """A step's command has printed a line.

    Attributes:
        step: The step that runs the command.
        line: The line, with secrets hidden.
    """

    step: Step
    line: str


@attrs.frozen
class Notice(Event):
    """Something went wrong, or takes long, and the work goes on.

    Attributes:
        message: What it is, in words for people.
    """

    message: str


@attrs.frozen
class Scaled(Event):
    """The autoscaler changed the size of a group.

    Attributes:
        group: The worker group's name.
        before: The number of its workers before.
        after: The number now.
    """

    group: str
    before: int
    after: int


@attrs.frozen
class UnmetDemand(Event):
    """Ray waits for resources that no worker within the config's bounds can give.

    Attributes:
        shapes: Each request that cannot be met, such as `{"GPU": 1.0}`.
    """

    shapes: tuple[dict[str, float], ...]


Listener = Callable[[Event], Awaitable[object] | object]


class _Subscription:
    """The queue between the hub and one stream. It is open for as long as it is in `active`."""

    def __init__(self, active: set[_Subscription]) -> None:
        self._backlog: collections.deque[Event] = collections.deque(maxlen=BACKLOG)
        self._arrived = asyncio.Event()
        self._active = active
        active.add(self)

    def put(self, event: Event) -> None:
        self._backlog.append(event)
        self._arrived.set()

    async def get(self) -> Event | None:
        """The next event, or None once it is closed and empty."""
        while not self._backlog:
            if self not in self._active:
                return None
            self._arrived.clear()
            await self._arrived.wait()
        return self._backlog.popleft()

    def close(self) -> None:
        self._active.discard(self)
        self._arrived.set()


@interruptible
class EventStream:
    """An async iterator over a cluster's events, from the call of `Cluster.events()` on.

    It ends when it or its cluster is closed. A reader that falls 100,000 events behind loses the
    oldest.

    Args:
        subscription: The library's own queue. Get a stream from `Cluster.events()`.
    """

    def __init__(self, subscription: _Subscription) -> None:
        self._subscription = subscription

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if (event := await self._subscription.get()) is None:
            raise StopAsyncIteration
        return event

    def close(self) -> None:
        """Take no more events; those that have arrived can still be read."""
        self._subscription.close()


class EventHub:
    """Hands each event to the log, the listeners and the streams. None of them can raise into
    the work, and an async listener cannot hold it up."""

    def __init__(self, *listeners: Listener | None) -> None:
        self._inline: list[Listener] = []
        self._deferred: list[Listener] = []
        for listener in filter(None, listeners):
            self.add(listener)
        self._subscriptions: set[_Subscription] = set()
        self._waiting: collections.deque[Callable[[], Awaitable[object]]] = collections.deque()
        self._delivery: asyncio.Task[None] | None = None

    def add(self, listener: Listener) -> None:
        if not callable(listener):
            raise ConfigError(f"on_event must be a function, not a {type(listener).__name__}")
        (self._deferred if inspect.iscoroutinefunction(listener) else self._inline).append(listener)

    def stream(self) -> EventStream:
        return EventStream(_Subscription(self._subscriptions))

    def emit(self, event: Event) -> None:
        _log.log(_LEVELS.get(type(event), logging.INFO), "%s", event)
        for subscription in self._subscriptions:
            subscription.put(event)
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
        for subscription in list(self._subscriptions):
            subscription.close()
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
