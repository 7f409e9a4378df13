"""Letting the work on a node end before the node is stopped."""

from __future__ import annotations

import asyncio
import contextlib

from raycluster_sdk.concurrency import ANSWER_TIMEOUT_S, Ticks
from raycluster_sdk.errors import CommandError
from raycluster_sdk.model.ray_api import RayApi, Work
from raycluster_sdk.model.requests import StepContext
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.observe.ray import name_work


async def drain(context: ApplyContext, name: str) -> None:
    """A drained raylet leaves by itself once it holds no task, actor or object."""
    node, api = context.node(name), await context.api()
    raylet = node.state.raylet
    if raylet is None or not context.busy:
        return
    try:
        async with asyncio.timeout(ANSWER_TIMEOUT_S):
            await context.provider.perform(node, Step.DRAIN, StepContext())
        accepted = True
    except (CommandError, TimeoutError) as error:
        accepted = False
        context.notice(name, f"Ray did not take the drain request, so new work may arrive: {error}")
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(context.limits.drain_timeout_s):
            async for _ in Ticks(0.2):
                if api is None:
                    if not accepted or (await context.refresh(name)).raylet is None:
                        return
                elif not await api.nodes(raylet.node_id) or (
                    not accepted and not await _work_on(api, raylet.node_id)
                ):
                    return
    left = name_work(
        await _work_on(api, raylet.node_id) if api else [], {raylet.node_id: name}, context.redact
    )
    context.interrupted += left
    context.drain_timeouts.append(name)
    what = ", ".join(map(str, left[:5])) or "work that Ray does not list"
    context.notice(name, f"stopped at drain_timeout_s, interrupting {what}")


async def _work_on(api: RayApi, node_id: str) -> list[Work]:
    return [work for work in await api.work() if work.node == node_id and not work.internal]
