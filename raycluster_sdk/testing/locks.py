"""The promises of `hold`, which providers and sources share."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

import attrs

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import ClusterBusyError
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.providers.source import HostSource
from raycluster_sdk.testing.report import expect, expect_equal, expect_error, until


async def check_lock(source: HostSource, head: NodeSpec) -> None:
    other = attrs.evolve(head.config, cluster_name=f"{head.cluster}-other")
    async with holding(source, head, "the first holder"):
        error = await expect_error("a second hold", ClusterBusyError, hold_once(source, head))
        expect_equal("the holder in the error", error.holder, "the first holder")
        await hold_once(source, attrs.evolve(head, config=other))
    await hold_once(source, head)


@contextlib.asynccontextmanager
async def holding(source: HostSource, head: NodeSpec, holder: str) -> AsyncIterator[None]:
    acquired = asyncio.Event()
    task = asyncio.create_task(source.hold(head, holder, acquired.set))
    try:
        await until("taking the lock", acquired, task)
        yield
        expect(not task.done(), "hold ended before it was cancelled")
    finally:
        await cancel(task)


async def hold_once(source: HostSource, head: NodeSpec) -> str:
    async with holding(source, head, "a later holder"):
        return "the lock"
