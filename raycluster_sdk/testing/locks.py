"""The promises of `hold`, which providers and sources share."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

import attrs

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import ClusterBusyError
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.providers.source import HostSource
from raycluster_sdk.testing.report import expect, expect_equal, expect_error, until


async def check_lock(keeper: Provider | HostSource, head: NodeSpec) -> None:
    other = attrs.evolve(head.config, cluster_name=f"{head.cluster}-other")
    async with holding(keeper, head, "the first holder"):
        error = await expect_error("a second hold", ClusterBusyError, hold_once(keeper, head))
        expect_equal("the holder in the error", error.holder, "the first holder")
        await hold_once(keeper, attrs.evolve(head, config=other))
    await hold_once(keeper, head)


@contextlib.asynccontextmanager
async def holding(
    keeper: Provider | HostSource, head: NodeSpec, holder: str
) -> AsyncIterator[None]:
    acquired = asyncio.Event()
    task = asyncio.create_task(keeper.hold(head, holder, acquired.set))
    try:
        await until("taking the lock", acquired, task)
        yield
        expect(not task.done(), "hold ended before it was cancelled")
    finally:
        await cancel(task)


async def hold_once(keeper: Provider | HostSource, head: NodeSpec) -> str:
    async with holding(keeper, head, "a later holder"):
        return "the lock"
