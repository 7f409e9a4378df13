"""A cluster's lock in a pool: a copy on every host that answers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection

import attrs

from raycluster_sdk.concurrency import answering, cancel, for_each
from raycluster_sdk.config.hosts import Login
from raycluster_sdk.errors import ClusterBusyError, CommandError, RayClusterError, UnreachableError
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.providers.pool.claims import HostState, PoolHost
from raycluster_sdk.providers.pool.survey import LOCK_NAME


class PoolLock:
    """Two callers exclude each other if they reach any one host in common, whatever they list."""

    def __init__(self, reach: Callable[[Login], PoolHost], head: NodeSpec, holder: str) -> None:
        self._reach, self._holder = reach, holder
        self._spec = attrs.evolve(head, name=LOCK_NAME)
        # By machine: the task that holds a copy, and whether it has got it yet.
        self._copies: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._lost = asyncio.Event()
        self._is_released = False
        # By name, the hosts that have answered since the lock was asked for.
        self.reached: dict[str, Login] = {}
        # Why a copy was last not to be had.
        self.failure = ""
        # The machine of the cluster's head. The lock is lost with the copy there.
        self.anchor: str | None = None

    @property
    def is_held(self) -> bool:
        return any(held.is_set() for _, held in self._copies.values())

    def covers(self, host: HostState) -> bool:
        return host.machine in self._copies and self._copies[host.machine][1].is_set()

    async def take(self, hosts: Collection[HostState]) -> dict[str, RayClusterError]:
        """Extend it to these hosts. Return, by machine, why one of them must not be used."""
        refused: dict[str, RayClusterError] = {}

        async def take(host: HostState) -> None:
            self.reached[host.name] = host.login
            try:
                await self._take(host)
            except (ClusterBusyError, UnreachableError, CommandError) as error:
                self.failure = str(error)
                # A full host has no room for anybody's lock, and `down` must still clean it.
                if not isinstance(error, CommandError):
                    refused[host.machine] = error

        await for_each(hosts, take)
        return refused

    async def until_lost(self) -> None:
        await self._lost.wait()

    async def release(self) -> None:
        self._is_released = True
        await cancel(*(task for task, _ in self._copies.values()))

    async def _take(self, host: HostState) -> None:
        if self._is_released:
            return
        if host.machine not in self._copies or self._copies[host.machine][0].done():
            held = asyncio.Event()
            task = asyncio.create_task(self._hold(host, held))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._copies[host.machine] = task, held
        task, held = self._copies[host.machine]
        if held.is_set():
            return
        waiting = asyncio.create_task(held.wait())
        try:
            async with answering(host.name, "taking the lock"):
                await asyncio.wait((waiting, task), return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(waiting)
        if task.done() and not task.cancelled():
            task.result()
            raise UnreachableError(host.name, "the lock could not be taken")

    async def _hold(self, host: HostState, held: asyncio.Event) -> None:
        try:
            await self._reach(host.login).hold(self._spec, self._holder, held.set)
        finally:
            was_held = held.is_set()
            held.clear()
            if was_held and (host.machine == self.anchor or not self.is_held):
                self._lost.set()
