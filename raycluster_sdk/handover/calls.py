"""`plan` and `up`, for a cluster that may need a handover or be in one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import attrs

from raycluster_sdk.concurrency import now
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    DisruptionError,
    some,
)
from raycluster_sdk.handover.move import Move
from raycluster_sdk.handover.plan import plan_of
from raycluster_sdk.handover.sides import Sides
from raycluster_sdk.handover.status import handover_status
from raycluster_sdk.handover.waiting import MustWait, wait
from raycluster_sdk.model.applied import document_of
from raycluster_sdk.model.handover import HandoverPhase
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.result import ApplyResult, Timing
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.intent import Converge, Look
from raycluster_sdk.updater.decide.sides import is_set_up_for
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.operations import HandoverNeeded, Operation

# Gives the caller's turn, and an operation with this config or else with the cluster's own.
Changing = Callable[[ClusterConfig | None], AbstractAsyncContextManager[Operation]]


async def plan(operation: Operation, intent: Converge) -> Plan:
    return await plan_of(operation, await operation.diff(intent))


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
            if not (left := await wait(operation, waiting.live, give_up)):
                continue
            if not consent.force:
                raise DisruptionError(
                    f"wait_for_idle has run out while the handover waits for {some(left)}. Nothing"
                    " was ended. Call again to wait longer, or end that with force=True"
                ) from None
            move.is_out_of_time = True


async def needs_tending(provider: Provider, live: Snapshot) -> bool:
    """Whether the side that is to end has lost a node, or has nothing left to wait for."""
    if live.other is None or live.handover is None or live.handover.phase is HandoverPhase.STARTING:
        return False
    if any(live.other.states[name].raylet is None for name in live.elsewhere):
        return True
    status = await handover_status(provider, live)
    return status is not None and not status.waiting_for


async def tend(operation: Operation, on_return: Callable[[], None]) -> None:
    """For a watch: mend the other side and, with the live side's own config, go on moving."""
    move = Move(Converge(), Consent(), on_return)

    async def act(live: Snapshot) -> bool:
        if not await needs_tending(operation.session.provider, live):
            return False
        sides = Sides(operation, Consent(), move.tally)
        await sides.mend_other(live)
        applied = await sides.as_it_was(live)
        same = applied.config is not operation.config and _is_alike(
            applied.config, operation.config
        )
        if not (same and is_set_up_for(await operation.diff(move.intent))):
            return False
        await move.round(operation)
        return True

    with contextlib.suppress(MustWait, HandoverNeeded):
        if await operation.locked(Look(), "watch", act):
            await operation.change(move.intent, "watch")


def _is_alike(one: ClusterConfig, other: ClusterConfig) -> bool:
    return document_of(one) == document_of(other)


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
        deleted=move.tally.deleted(),
        kept=move.tally.all_kept(),
        drain_timeouts=tuple(
            name
            for each in results
            if isinstance(each, ApplyResult)
            for name in each.drain_timeouts
        ),
    )
