"""Keeping the check for drift quick after mounted files were touched on a node."""

from __future__ import annotations

import contextlib

from raycluster_sdk.concurrency import answering, for_each
from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.updater.execute.context import ApplyContext


async def refresh_touched(context: ApplyContext) -> None:
    """This only renews a cache, so it is in no plan, and its failure is none of the apply's."""

    async def refresh(name: str) -> None:
        with contextlib.suppress(RayClusterError):
            async with answering(name, "noting its touched files"):
                await context.provider.driver(context.node(name)).renew_stamps()

    touched = [
        name
        for name, state in context.snapshot.states.items()
        if any(mount.touched for mount in (state.mounts or {}).values())
    ]
    await for_each(touched, refresh)
