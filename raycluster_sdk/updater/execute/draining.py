"""Letting the work on a node end before the node is stopped."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Sequence

from raycluster_sdk.concurrency import ANSWER_TIMEOUT_S, Ticks
from raycluster_sdk.display.text import work_lines
from raycluster_sdk.errors import CommandError, DisruptionError, some
from raycluster_sdk.model.ray_api import RayApi, Work
from raycluster_sdk.node.steps import Drain, Reporter
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.observe.ray import name_work

# Listing work is slow on a busy cluster, and Ray reports a new task a second late.
_LISTING_PAUSE_S = 2
_MOST_NAMED = 5
_MARGIN_S = 30
_NEVER_S = 365 * 24 * 3600
_TO_END_IT = "end it with up(force=True) or update.on_drain_timeout: stop"


async def await_drivers(context: ApplyContext, name: str) -> bool:
    """Tell whether they have ended. Ray would not wait for them, so this comes before a drain."""
    raylet = context.states[name].raylet
    if not (raylet and raylet.node_id in context.with_drivers and (api := await context.api())):
        return True
    give_up = context.elapsed() + _seconds_to_wait(context)
    async for _ in Ticks(0.2, _LISTING_PAUSE_S):
        there = await api.work(raylet.node_id)
        if not any(work.driver for work in there):
            return True
        if context.elapsed() >= give_up:
            break
    left = name_work(there, {raylet.node_id: name}, context.redact)
    _time_out(context, name, left, drained=False)
    return False


async def drain(context: ApplyContext, name: str) -> None:
    """Return once Ray has left the node, or only its own helpers keep it there."""
    node, api = context.node(name, stopping=True), await context.api()
    raylet = node.state.raylet
    assert raylet is not None
    step = Drain(None if raylet.node_id in context.with_replicas else _deadline(context))
    try:
        async with asyncio.timeout(ANSWER_TIMEOUT_S):
            await context.provider.driver(node).perform(step, Reporter())
        accepted = True
    except (CommandError, TimeoutError) as error:
        accepted = False
        context.notice(name, f"Ray did not take the drain request, so new work may arrive: {error}")
    if api is None and not accepted and not _may_end(context, ()):
        raise DisruptionError(
            f"{name} cannot be drained, and there is no dashboard to list its work. Nothing was"
            f" killed. Call again, or {_TO_END_IT}"
        )

    async def what_stays(seconds: float) -> Sequence[Work] | None:
        """None once the node is free."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if api is not None:
                    await _await_work(context, api, raylet.node_id, accepted)
                elif accepted:
                    await _await_exit(context, name)
                return None
        there = await api.work(raylet.node_id) if api else []
        left = name_work(there, {raylet.node_id: name}, context.redact)
        return None if api and not left and (there or not await api.nodes(raylet.node_id)) else left

    left = await what_stays(_seconds_to_wait(context))
    if left and accepted and _only_replicas(left) and not _may_end(context, left):
        # Serve has begun to stop them by now, and lets their requests finish.
        left = await what_stays(context.limits.health_timeout_s)
    if left is not None:
        _time_out(context, name, left, drained=True)


def _seconds_to_wait(context: ApplyContext) -> float:
    return max(context.limits.drain_timeout_s, context.diff.consent.wait_s - context.elapsed())


def _deadline(context: ApplyContext) -> float:
    """Train ends its own workers at Ray's deadline, so that must not come before we would.

    Serve needs the plain `drain_timeout_s`, to give up a replica that has nowhere to go.
    """
    return (
        min(_seconds_to_wait(context) + _MARGIN_S, _NEVER_S) if _may_end(context, ()) else _NEVER_S
    )


def _only_replicas(work: Sequence[Work]) -> bool:
    """Objects may be the replicas' own."""
    return {bool(each.application) for each in work if each.kind != "objects"} == {True}


def _may_end(context: ApplyContext, work: Sequence[Work]) -> bool:
    consent = context.diff.consent
    forced = consent.force and all(map(consent.covers, work))
    return forced or context.limits.on_drain_timeout == "stop"


def _time_out(context: ApplyContext, name: str, left: Sequence[Work], *, drained: bool) -> None:
    what = some(work_lines(left), _MOST_NAMED) or "work that Ray does not list"
    if not _may_end(context, left):
        closed = ", and the node takes no new work" * drained
        raise DisruptionError(
            f"{name} still has {what} after drain_timeout_s"
            f" ({context.limits.drain_timeout_s:g} s). Nothing was killed{closed}. Wait for that"
            f" work with up(wait_for_idle=seconds), or {_TO_END_IT}"
        )
    context.interrupted += left
    context.drain_timeouts.append(name)
    context.notice(name, f"stopped at drain_timeout_s, interrupting {what}")


async def _await_exit(context: ApplyContext, name: str) -> None:
    """A drained raylet leaves by itself once it holds no task, actor or object."""
    async for _ in Ticks(0.2):
        if (await context.refresh(name)).raylet is None:
            return


async def _await_work(context: ApplyContext, api: RayApi, node_id: str, accepted: bool) -> None:
    listed_at, only_helpers = -math.inf, False
    async for _ in Ticks(0.2):
        if not await api.nodes(node_id):
            return
        if accepted and context.elapsed() < listed_at + _LISTING_PAUSE_S:
            continue
        there, listed_at = await api.work(node_id), context.elapsed()
        done = all(work.internal for work in there)
        # Without helpers, a raylet that stays must have work that Ray does not list.
        if done and (not accepted or (there and only_helpers)):
            return
        only_helpers = done
