"""`plan` and `up`, for a cluster that may need a handover or be in one."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import attrs

from raycluster_sdk.concurrency import Ticks, now
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    DisruptionError,
    RayClusterError,
    UnreachableError,
    some,
)
from raycluster_sdk.handover.move import Move, MustWait
from raycluster_sdk.handover.plan import plan_of
from raycluster_sdk.handover.status import waiting_for
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.result import ApplyResult, Timing
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.intent import Converge, Look
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.nodes import observe
from raycluster_sdk.updater.operations import HandoverNeeded, Operation

# Gives the caller's turn, and an operation with this config or else with the cluster's own.
Changing = Callable[[ClusterConfig | None], AbstractAsyncContextManager[Operation]]
_MOST_NAMED = 5


async def plan(operation: Operation, intent: Converge) -> Plan:
    return await plan_of(operation.session.provider, await operation.diff(intent))


async def converge(
    changing: Changing,
    config: ClusterConfig | None,
    intent: Converge,
    name: str,
    consent: Consent,
    on_return: Callable[[], None] = lambda: None,
) -> ApplyResult:
    """While a handover waits, it holds neither the lock nor the caller's turn."""
    move, began = Move(intent, consent, on_return), now()
    give_up = began + consent.wait_s if consent.wait_s else None
    while True:
        try:
            async with changing(config) as operation:
                config = operation.config
                if move.plan is None:
                    with contextlib.suppress(HandoverNeeded):
                        return await operation.change(intent, name, consent)
                await operation.locked(Look(), name, lambda _: move.round(operation))
                with contextlib.suppress(HandoverNeeded):
                    rest = attrs.evolve(
                        consent, reviewed=None, force=consent.force and not consent.reviewed
                    )
                    move.tally.results.append(await operation.change(move.intent, name, rest))
                    return _result(move, now() - began)
        except MustWait as waiting:
            if await _wait(operation, waiting.live, give_up):
                continue
            if not consent.force:
                raise DisruptionError(
                    "wait_for_idle has run out, and the old head's work was left running. New jobs"
                    " go to the new head. Call again to wait longer, or end it with force=True"
                ) from None
            move.is_out_of_time = True


async def _wait(operation: Operation, live: Snapshot, give_up: float | None) -> bool:
    """Until the other side is free, or something else has changed. False if time has run out."""
    provider, head, told = operation.session.provider, live.node(live.layout.head), ""
    assert live.other is not None
    await asyncio.sleep(0.2)
    async for _ in Ticks(0.2, 5):
        try:
            state = await observe(provider, head.spec, head.state.lease)
            other = await observe(provider, live.other.specs[head.name], head.state.lease)
            door = await provider.driver(head).door().state() if live.door else None
        except UnreachableError:
            # The work runs on while a link is down.
            left = ["the head's host"]
        except RayClusterError:
            return True
        else:
            roster, was = state.record and state.record.roster, live.roster
            same = roster and was and (roster.turn, roster.handover) == (was.turn, was.handover)
            is_overtaken = other.record and was and other.record.roster.turn > was.turn
            if is_overtaken or not (same and state.raylet and other.head):
                return True
            if not (left := list(await waiting_for(provider, live.other, door))):
                return True
        if (what := some(left, _MOST_NAMED)) != told:
            told = what
            operation.notice(live, f"the handover waits for {what}")
        if give_up is not None and now() >= give_up:
            break
    return False


def _result(move: Move, seconds: float) -> ApplyResult:
    assert move.plan is not None
    results, last = move.tally.results, move.tally.results[-1]
    timings, offset = [], 0.0
    for each in (x for x in results if isinstance(x, ApplyResult)):
        timings += [Timing(x.node, x.step, offset + x.start, offset + x.end) for x in each.timings]
        offset += each.seconds
    done = dict.fromkeys(name for each in results for name in each.succeeded)
    return ApplyResult(
        plan=move.plan,
        succeeded=tuple(name for name in done if name not in last.failed),
        failed=last.failed,
        interrupted=move.tally.interrupted(),
        timings=tuple(timings),
        seconds=seconds,
        deleted=tuple(dict.fromkeys(x for each in results for x in each.deleted)),
        kept=tuple(dict.fromkeys((*move.tally.kept, *(x for each in results for x in each.kept)))),
        drain_timeouts=tuple(
            name
            for each in results
            if isinstance(each, ApplyResult)
            for name in each.drain_timeouts
        ),
    )
