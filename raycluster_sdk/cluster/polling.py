"""The loop that `autoscale` and `watch` run for as long as their blocks last."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator

from raycluster_sdk.cluster.access import Access
from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import ConfigError, RayClusterError
from raycluster_sdk.events import Notice
from raycluster_sdk.model.secrets import Redactor

_log = logging.getLogger("raycluster_sdk")
# A worker shows in Ray a moment before its start is recorded, and the caller may leave just then.
_GRACE_S = 2
_REPEAT_NOTICE_S = 600


class Poller(abc.ABC):
    """Calls `poll` at an interval, and turns whatever goes wrong into notices."""

    # What it does, for messages.
    activity: str

    def __init__(self, access: Access, interval: float, head: str) -> None:
        self.access = access
        self.head = head
        # Held during a change to the cluster.
        self.changing = asyncio.Lock()
        self._interval = interval
        self._noticed: dict[str, float] = {}

    @abc.abstractmethod
    async def poll(self) -> None:
        """One round."""

    @abc.abstractmethod
    def forget(self) -> None:
        """Drop what was learnt, since a round has failed."""

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """At the block's end, a change that is under way gets a moment, and no other begins."""
        task = asyncio.create_task(self._run())
        try:
            yield
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GRACE_S):
                    await self.changing.acquire()
        finally:
            await cancel(task)

    def notice(self, message: str, node: str | None = None) -> None:
        """Emit a notice, unless the same one has come lately."""
        now, config = time.monotonic(), self.access.config
        self._noticed = {text: end for text, end in self._noticed.items() if end > now}
        if message not in self._noticed:
            self._noticed[message] = now + _REPEAT_NOTICE_S
            text = Redactor.of(config)(message)
            self.access.session.hub.emit(Notice(config.cluster_name, node or self.head, text))

    async def _run(self) -> None:
        while True:
            try:
                await self.poll()
            except Exception as error:
                if not isinstance(error, RayClusterError):
                    _log.debug("%s failed", self.activity, exc_info=True)
                self.access.forget()
                self.forget()
                self.notice(f"{self.activity} will try again: {describe(error)}")
            await asyncio.sleep(self._interval)


def check_interval(interval: object) -> None:
    if not isinstance(interval, int | float) or not 0 < interval < math.inf:
        raise ConfigError(f"interval must be a number of seconds above 0, not {interval!r}")


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, RayClusterError) else f"{type(error).__name__}: {error}"
