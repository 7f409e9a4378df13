"""One change at a time to a cluster, across processes and machines."""

from __future__ import annotations

import asyncio
import os
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from raycluster_sdk.concurrency import alongside, answering, cancel
from raycluster_sdk.errors import ClusterBusyError, EngineError, LockLostError, UnreachableError
from raycluster_sdk.events import Event, Notice
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.runners.platform import caller_name
from raycluster_sdk.updater.decide.intent import Intent, Teardown, is_background
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.snapshot import Snapshot

T = TypeVar("T")
# Where a head is missing, the lock is taken on so many other nodes in its place.
_STAND_INS = 8


class ClusterLock:
    """The lock lives on the head. While the head moves, it is held on the old and the new one."""

    def __init__(
        self, provider: Provider, layout: Layout, operation: str, emit: Callable[[Event], None]
    ) -> None:
        self._provider = provider
        self._layout = layout
        self._emit = emit
        self._holder = _describe(operation)
        self._held: dict[str, asyncio.Task[None]] = {}

    async def run(
        self,
        look: Callable[[], Awaitable[Snapshot]],
        act: Callable[[Snapshot], Coroutine[Any, Any, T]],
        intent: Intent,
    ) -> T:
        """Act on a snapshot that was taken under the lock, and stop if the lock is lost."""
        try:
            snapshot = await self._take_and_look(look, intent)
            return await alongside(act(snapshot), self._watch())
        finally:
            await self._release()

    async def _take_and_look(
        self, look: Callable[[], Awaitable[Snapshot]], intent: Intent
    ) -> Snapshot:
        layout = self._layout
        give_up = time.monotonic() + (
            0 if is_background(intent) else layout.config.update.lock_timeout_s
        )
        places, failures, announced = [layout.spec(layout.head)], 0, False
        while True:
            try:
                for spec in places:
                    try:
                        await self._take(spec)
                    except (UnreachableError, EngineError):
                        # It is asked for again if the look below reaches its host.
                        failures += 1
                        if failures > _STAND_INS or (
                            spec.name == layout.head and not isinstance(intent, Teardown)
                        ):
                            raise
            except ClusterBusyError as error:
                # Holding on to some while waiting for others could leave two callers stuck.
                await self._release()
                if time.monotonic() >= give_up:
                    raise
                if not announced:
                    announced = True
                    self._emit(Notice(layout.config.cluster_name, layout.head, f"waiting: {error}"))
                await asyncio.sleep(random.SystemRandom().uniform(0.1, 0.5))
                continue
            snapshot = await look()
            places = list(_places(snapshot))
            if all(spec.name in self._held for spec in places):
                return snapshot

    async def _take(self, spec: NodeSpec) -> None:
        if spec.name in self._held:
            return
        acquired = asyncio.get_running_loop().create_future()
        hold = self._provider.hold(spec, self._holder, lambda: acquired.set_result(None))
        task = self._held[spec.name] = asyncio.create_task(hold)
        try:
            async with answering(spec.name, "taking the lock"):
                await asyncio.wait((acquired, task), return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not acquired.done():
                await cancel(self._held.pop(spec.name))
        if not acquired.done():
            task.result()
            raise UnreachableError(spec.name, "the lock could not be taken")

    async def _watch(self) -> None:
        """An old head may go away while it is cleaned, so only the first lock counts."""
        if not self._held:
            return
        name = self._layout.head if self._layout.head in self._held else next(iter(self._held))
        task = self._held[name]
        await asyncio.wait([task])
        why = f" ({task.exception()})" if not task.cancelled() and task.exception() else ""
        raise LockLostError(
            f"the lock on {name} was lost{why}, so the change was stopped; run it again"
        )

    async def _release(self) -> None:
        held, self._held = self._held, {}
        await cancel(*held.values())


def _places(snapshot: Snapshot) -> Sequence[NodeSpec]:
    layout = snapshot.layout
    heads = {layout.head}
    if not layout.counted:
        heads.update(name for name, state in snapshot.states.items() if state.head)
        if snapshot.roster:
            heads.add(snapshot.roster.head)
        if not heads <= snapshot.states.keys():
            members = [name for name, state in snapshot.states.items() if state.present]
            heads.update(sorted(members)[:_STAND_INS])
    return [snapshot.specs[name] for name in sorted(heads) if name in snapshot.states]


def _describe(operation: str) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    return f"{caller_name()} (pid {os.getpid()}, {operation} since {since})"
