"""One caller's connection to a provider."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from raycluster_sdk.concurrency import compute, gather
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.mounts import all_mounts
from raycluster_sdk.config.python_env import python_envs
from raycluster_sdk.events import EventHub, Listener
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.names import Side
from raycluster_sdk.model.record import Roster
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.intent import Intent, Mend, Rollback, starts_nodes
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.local_files import read_local_files
from raycluster_sdk.updater.observe.sides import survey_side


class Session:
    """Owns the provider's connections and the event hub. It holds no config, and no host."""

    def __init__(self, provider: Provider, *listeners: Listener | None) -> None:
        self.provider = provider
        self.hub = EventHub(*listeners)
        self.scanner = Scanner()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._opening = asyncio.Lock()
        self._turns: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    async def open(self) -> None:
        loop = asyncio.get_running_loop()
        if self._loop is not None and self._loop is not loop:
            if not self._loop.is_closed():
                raise RuntimeError("this object is in use on another event loop; close it first")
            self._forget_loop()
        async with self._opening:
            if self._loop is None:
                await self.provider.open()
                self._loop = loop

    async def close(self) -> None:
        was_open = self._loop is asyncio.get_running_loop()
        self._forget_loop()
        try:
            await self.hub.close()
        finally:
            if was_open:
                await self.provider.close()

    @contextlib.asynccontextmanager
    async def turn(self, cluster: str) -> AsyncIterator[None]:
        """Put this caller's changes to one cluster in the order in which they were asked for."""
        await self.open()
        async with self._turns[cluster]:
            try:
                yield
            finally:
                await self.hub.flush()

    def is_changing(self, cluster: str) -> bool:
        """Whether one of this caller's changes has its turn."""
        return self._turns[cluster].locked()

    async def layout(self, config: ClusterConfig, intent: Intent) -> Layout:
        await self.open()
        size = len(config.provider.worker_ips)
        images = intent.images if isinstance(intent, Mend | Rollback) else {}
        return await compute(size, Layout, config, images)

    async def look(
        self, config: ClusterConfig, intent: Intent, remembered: Roster | None, side: Side | None
    ) -> Snapshot:
        """Read the local files and the nodes, and pin the Python environments.

        Without a `side`, that is the live one.
        """
        if isinstance(intent, Mend):
            found = await survey_side(
                self.provider, await self.layout(config, intent), intent, remembered, side
            )
            return await compute(len(found.specs), found.with_files, intent.files)
        snapshot = await self._read(config, intent, remembered, side)
        return await self.pin_python_envs(snapshot) if starts_nodes(intent) else snapshot

    async def pin_python_envs(self, snapshot: Snapshot) -> Snapshot:
        if not python_envs(snapshot.layout.config):
            return snapshot
        # Few configs need it, and `packaging` is slow to import.
        from raycluster_sdk.updater.observe.python_env import with_python_envs

        return await with_python_envs(self.provider, snapshot, self.scanner)

    async def _read(
        self, config: ClusterConfig, intent: Intent, remembered: Roster | None, side: Side | None
    ) -> Snapshot:
        visiting = survey_side(
            self.provider, await self.layout(config, intent), intent, remembered, side
        )
        if not (starts_nodes(intent) and (config.serve or any(all_mounts(config)))):
            return await visiting
        found: list[Any] = await gather(visiting, read_local_files(config, self.scanner))
        snapshot: Snapshot = found[0]
        return await compute(len(snapshot.specs), snapshot.with_files, found[1])

    def _forget_loop(self) -> None:
        self._loop, self._opening = None, asyncio.Lock()
        self._turns.clear()
