"""Keeping the check for drift quick after mounted files were touched on a node."""

from __future__ import annotations

import contextlib

from raycluster_sdk.concurrency import for_each
from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.perform import perform


async def refresh_touched(context: ApplyContext) -> None:
    """This only renews a cache, so it is in no plan, and its failure is none of the apply's."""

    async def refresh(name: str) -> None:
        with contextlib.suppress(RayClusterError):
            await perform(context, name, Step.REFRESH)

    touched = [
        name
        for name, state in context.snapshot.states.items()
        if any(mount.touched for mount in (state.mounts or {}).values())
    ]
    await for_each(touched, refresh)
