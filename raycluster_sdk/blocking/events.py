"""Events as a plain iterator."""

from __future__ import annotations

from typing import Self

from raycluster_sdk import events
from raycluster_sdk.blocking.bridge import on_loop, wait
from raycluster_sdk.interrupts import interruptible


@interruptible
class EventStream:
    """An iterator over events from its creation on. A reader that falls far behind loses the
    oldest. It ends when it or its cluster is closed, from any thread."""

    def __init__(self, stream: events.EventStream, owner: object) -> None:
        self._stream = stream
        # A cluster that is collected disconnects.
        self._owner = owner

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> events.Event:
        event = wait(self._next())
        if event is None:
            raise StopIteration
        return event

    def close(self) -> None:
        """Take no more events; those that have arrived can still be read."""
        on_loop(self._stream.close)

    async def _next(self) -> events.Event | None:
        return await anext(self._stream, None)
