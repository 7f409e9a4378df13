"""One change at a time to a cluster, across processes and machines."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from raycluster_sdk.concurrency import alongside, answering, cancel, gather, now
from raycluster_sdk.errors import (
    ClusterBusyError,
    CommandError,
    EngineError,
    LockLostError,
    NotRunningError,
    RayClusterError,
    UnreachableError,
)
from raycluster_sdk.events import Event, Notice
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.runners.platform import caller_name
from raycluster_sdk.updater.decide.intent import Intent, Teardown, is_background
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.nodes import try_observe

T = TypeVar("T")
Decision = TypeVar("Decision")
Look = Callable[[], Coroutine[Any, Any, Snapshot]]
Hold = Callable[[Callable[[], None]], Coroutine[Any, Any, None]]
# An early look has to be confirmed by a second one, which pays only on a slow link to a few hosts.
_QUICK_S, _FEW_HOSTS = 0.1, 32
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
        self._first_failure: BaseException | None = None

    async def run(
        self,
        intent: Intent,
        look: Look,
        decide: Callable[[Snapshot], Coroutine[Any, Any, Decision]],
        act: Callable[[Decision], Coroutine[Any, Any, T]],
        starts_or_stops: Callable[[Decision], bool] = lambda _: False,
    ) -> T:
        """Act on what the nodes show under the lock, and stop if the lock is lost.

        `decide` only reads, so it may begin on a look that was taken while the lock was on its way.
        """

        async def go_on(snapshot: Snapshot, *, is_early: bool) -> T:
            deciding = asyncio.create_task(decide(snapshot))
            try:
                if is_early and await self._has_moved(snapshot, snapshot.states):
                    await cancel(deciding)
                    return await go_on(await self._take_and_look(look, intent), is_early=False)
                decision = await deciding
            finally:
                await cancel(deciding)
            widened = await self._widen(snapshot, intent) if starts_or_stops(decision) else ()
            if await self._has_moved(snapshot, widened):
                return await go_on(await self._take_and_look(look, intent), is_early=False)
            return await act(decision)

        try:
            early = await self._look_while_taking(look)
            snapshot = early or await self._take_and_look(look, intent)
            return await alongside(go_on(snapshot, is_early=early is not None), self._watch())
        finally:
            await self._release()

    async def _look_while_taking(self, look: Look) -> Snapshot | None:
        """On a slow link this saves a round trip. None leaves it all to `_take_and_look`."""
        layout = self._layout
        if layout.counted or len(layout.logins) > _FEW_HOSTS:
            return None
        taking = asyncio.create_task(self._take(layout.spec(layout.head)))
        looking = None
        try:
            await asyncio.wait([taking], timeout=_QUICK_S)
            looking = None if taking.done() else asyncio.create_task(look())
            await asyncio.wait([taking])
            self._first_failure = taking.exception()
            snapshot = await looking if looking and not self._first_failure else None
        finally:
            await cancel(*filter(None, (taking, looking)))
        return snapshot if snapshot and self._covers(snapshot) else None

    async def _widen(self, snapshot: Snapshot, intent: Intent) -> list[str]:
        """Also take the lock where a caller would that has no head in common with us. Say where."""
        give_up = now() + self._patience(intent)
        names = [name for name in _stand_ins(snapshot) if name not in self._held]

        async def take(name: str) -> None:
            with contextlib.suppress(UnreachableError, CommandError):
                await self._take(snapshot.specs[name])

        while True:
            try:
                await gather(*map(take, names))
                return [name for name in names if name in self._held]
            except ClusterBusyError:
                await cancel(*(self._held.pop(name) for name in names if name in self._held))
                if now() >= give_up:
                    raise
                await asyncio.sleep(random.SystemRandom().uniform(0.1, 0.5))

    def _patience(self, intent: Intent) -> float:
        return 0 if is_background(intent) else self._layout.config.update.lock_timeout_s

    async def _has_moved(self, snapshot: Snapshot, names: Iterable[str]) -> bool:
        """Whether the lock's last holder changed a node after it was looked at."""

        async def differs(name: str) -> bool:
            was = snapshot.states[name]
            found = await try_observe(self._provider, snapshot.specs[name], was.lease)
            return isinstance(found, RayClusterError) or _essence(found) != _essence(was)

        return any(await gather(*map(differs, names)))

    def _covers(self, snapshot: Snapshot) -> bool:
        return all(spec.name in self._held for spec in _places(snapshot))

    async def _take_and_look(self, look: Look, intent: Intent) -> Snapshot:
        layout = self._layout
        give_up = now() + self._patience(intent)
        places, failures, announced = [layout.spec(layout.head)], 0, False
        supervised: Node | None = None
        shown: Node | None = None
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
                if supervised is not None:
                    shown = supervised
                    await self._try_showing(supervised)
            except ClusterBusyError as error:
                # Holding on to some while waiting for others could leave two callers stuck.
                await self._release()
                supervised = shown = None
                if now() >= give_up:
                    raise
                if not announced:
                    announced = True
                    self._emit(Notice(layout.config.cluster_name, layout.head, f"waiting: {error}"))
                await asyncio.sleep(random.SystemRandom().uniform(0.1, 0.5))
                continue
            snapshot = await look()
            places = list(_places(snapshot))
            supervised = None if shown else _supervised_head(snapshot)
            if self._covers(snapshot) and supervised is None:
                return snapshot

    async def show_supervisor(self, head: Node) -> None:
        """Before a supervisor starts on the head, so that it knows of the change under way."""
        give_up = now() + self._layout.config.update.lock_timeout_s
        while self._layout.counted:
            try:
                await self._show(head)
                break
            except ClusterBusyError:
                if now() >= give_up:
                    raise
                await asyncio.sleep(0.5)

    async def _try_showing(self, head: Node) -> None:
        """The head may just have ended, which the next look tells."""
        with contextlib.suppress(CommandError, EngineError, NotRunningError, UnreachableError):
            await self._show(head)

    async def _show(self, head: Node) -> None:
        """A supervisor can only see a lock on the head itself, and a provider's is elsewhere."""
        place = head.state.lease or head.state.container
        key = f"{head.name} on {place.id if place else 'its machine'}"
        if key in self._held and self._held[key].done():
            await cancel(self._held.pop(key))
        await self._hold(key, partial(self._provider.driver(head).hold, self._holder))

    async def _take(self, spec: NodeSpec) -> None:
        if spec.name in self._held:
            return
        if failure := self._first_failure:
            # That was this attempt, and a silent host need not be waited for twice.
            self._first_failure = None
            raise failure
        await self._hold(spec.name, partial(self._provider.hold, spec, self._holder))

    async def _hold(self, name: str, hold: Hold) -> None:
        if name in self._held:
            return
        acquired = asyncio.get_running_loop().create_future()
        task = self._held[name] = asyncio.create_task(hold(lambda: acquired.set_result(None)))
        try:
            async with answering(name, "taking the lock"):
                await asyncio.wait((acquired, task), return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not acquired.done():
                await cancel(self._held.pop(name))
        if not acquired.done():
            task.result()
            raise UnreachableError(name, "the lock could not be taken")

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
            heads.update(_stand_ins(snapshot))
    return [snapshot.specs[name] for name in sorted(heads) if name in snapshot.states]


def _stand_ins(snapshot: Snapshot) -> list[str]:
    members_first = sorted(snapshot.states, key=lambda x: (not snapshot.states[x].present, x))
    return [] if snapshot.layout.counted else members_first[:_STAND_INS]


def _supervised_head(snapshot: Snapshot) -> Node | None:
    """A listed head has the lock on it anyway."""
    name = snapshot.layout.head
    state = snapshot.states.get(name) if snapshot.layout.counted else None
    service = state.services.get(Supervisor.name) if state else None
    return snapshot.node(name) if service and service.running else None


def _essence(state: NodeState) -> object:
    return (
        state.record,
        state.raylet and state.raylet.node_id,
        state.container and state.container.id,
    )


def _describe(operation: str) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    return f"{caller_name()} (pid {os.getpid()}, {operation} since {since})"
