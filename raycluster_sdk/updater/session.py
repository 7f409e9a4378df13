"""One caller's use of a provider."""

from __future__ import annotations

import asyncio
import collections

from raycluster_sdk.concurrency import compute, gather
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.events import EventHub, Listener
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.record import Member
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.intent import Intent
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.local_files import read_local_files
from raycluster_sdk.updater.observe.survey import survey


class Session:
    """Opens the provider on first use, and holds what is worth keeping between calls."""

    def __init__(self, provider: Provider, *listeners: Listener | None) -> None:
        self.provider = provider
        self.hub = EventHub(*listeners)
        self.scanner = Scanner()
        # By cluster. They find it again even if a new config shares no host with it.
        self.members: dict[str, tuple[Member, ...]] = {}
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

    def turn(self, cluster: str) -> asyncio.Lock:
        """Puts this caller's changes to one cluster in order."""
        return self._turns[cluster]

    async def layout(self, config: ClusterConfig, intent: Intent) -> Layout:
        await self.open()
        size = len(config.provider.worker_ips)
        return await compute(size, Layout, config, intent.pinned_images)

    async def look(self, config: ClusterConfig, intent: Intent) -> Snapshot:
        """Read the local files and the nodes, at the same time."""
        layout, name = await self.layout(config, intent), config.cluster_name
        snapshot = Snapshot(layout=layout)
        visiting = survey(self.provider, snapshot, intent, self.members.get(name, ()))
        if intent.thorough and config.file_mounts:
            _, files = await gather(visiting, read_local_files(config, self.scanner))
            assert files is not None
            await compute(len(snapshot.specs), snapshot.add_files, files)
        else:
            await visiting
        if snapshot.roster is not None:
            self.members[name] = snapshot.roster.members
        return snapshot

    def _forget_loop(self) -> None:
        self._loop, self._opening = None, asyncio.Lock()
        self._turns.clear()
