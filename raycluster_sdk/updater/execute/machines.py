"""Asking for the machines of one apply, and waiting until they come."""

from __future__ import annotations

import asyncio

import attrs

from raycluster_sdk.concurrency import Ticks, alongside, deadline
from raycluster_sdk.config.machines import acquire_timeout
from raycluster_sdk.errors import (
    ConfigError,
    ConflictError,
    NotRunningError,
    QueuedError,
    UnreachableError,
)
from raycluster_sdk.events import Output
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.conflicts import conflicts
from raycluster_sdk.updater.decide.intent import Scale, is_background
from raycluster_sdk.updater.execute.context import ApplyContext

# How long a machine is still waited for once the caller could do without it.
GRACE_S = 10.0
FIRST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 30


class MachinesTaken(ConflictError):
    """Others took the machines between the plan and its first step, so nothing has stopped."""


async def acquire(context: ApplyContext, name: str) -> None:
    """Return once commands can run on the node's machine, and all that depends on it is known."""
    await _Wait(context, name).run()
    state = context.states[name]
    now = attrs.evolve(context.snapshot, states=context.states)
    if found := [each.message for each in conflicts(now, name)]:
        machine = state.lease.id if state.lease else ""
        raise ConflictError(f"{name}: on {machine}, {'; '.join(found)}", nodes=[name])
    context.ports.learn(name, state)
    if context.ports.is_shared(name):
        context.shared_machines.setdefault(state.machine, asyncio.Lock())
    if name == context.head.spec.name:
        context.head.ports = context.ports.ports(name)
        context.head.learn(state)


class _Wait:
    def __init__(self, context: ApplyContext, name: str) -> None:
        self._context, self._name = context, name
        self._seconds = acquire_timeout(context.snapshot.layout.config)
        self._reason = ""
        self._asked = False
        stages = (each for each in context.diff.plan.stages if each.until is Step.ACQUIRE)
        self._stage = next((each.nodes for each in stages if name in each.nodes), ())

    async def run(self) -> None:
        began = self._context.elapsed()

        def too_slow() -> QueuedError:
            held = ". It keeps its place: up() goes on waiting, and down() gives it up"
            waited = self._context.elapsed() - began
            return QueuedError(
                f"{self._name}: no machine came within {waited:.0f} s (update.acquire_timeout_s is"
                f" {self._seconds:g}): {self._reason.rstrip('.')}{held if self._asked else ''}"
            )

        async def keep_trying() -> None:
            await asyncio.sleep(FIRST_PAUSE_S)
            async for _ in Ticks(FIRST_PAUSE_S, _LONGEST_PAUSE_S):
                if await self._try():
                    return

        async def give_way() -> None:
            async for _ in Ticks():
                if self._is_optional():
                    await asyncio.sleep(GRACE_S)
                    raise too_slow()

        if not await self._try():
            async with deadline(self._seconds, too_slow):
                await alongside(alongside(keep_trying(), give_way()), self._context.head.watch())

    async def _try(self) -> bool:
        context, name = self._context, self._name
        spec, background = context.snapshot.specs[name], is_background(context.diff.intent)
        try:
            if not self._asked:
                # Whoever takes what it can get asks for each machine by itself.
                names = self._stage if self._stage and not background else (name,)
                together = tuple(context.snapshot.specs[each] for each in names)
                await context.requests.acquire(spec, together, force=context.diff.consent.force)
                self._asked = True
            lease = (await context.refresh(name, await context.requests.lease(spec))).lease
        except ConflictError as error:
            if not (background or self._seconds):
                raise (MachinesTaken(error, nodes=self._stage) if self._stage else error) from None
            reason = str(error)
        except UnreachableError as error:
            # A new machine may still be booting, and a long wait must outlast a dropped link.
            if not self._seconds:
                raise
            reason = error.reason
        else:
            if lease is None or lease.usable:
                return True
            if lease.lost or not lease.id:
                why = lease.lost or "the request is no longer listed"
                raise NotRunningError(f"{name}: its machine went before it could be used: {why}")
            if lease.blocked:
                raise ConfigError(f"{name}: {lease.id} cannot start: {lease.blocked}")
            reason = f"{lease.id} is pending ({lease.pending})"
        if (reason := context.redact(reason)) != self._reason:
            self._reason = reason
            context.emit(Output(context.cluster, name, Step.ACQUIRE, reason))
        return False

    def _is_optional(self) -> bool:
        """Whether the caller comes back anyway, or the others are as many as `min_ready` asks."""
        context, least = self._context, self._context.limits.min_ready
        intent, (head, *workers) = context.diff.intent, context.diff.selection.wanted
        if is_background(intent):
            return True
        if least is None or isinstance(intent, Scale) or not self._stage:
            return False
        placed = {name for name, state in context.states.items() if not state.lacks_machine}
        return head in placed and len(placed.intersection(workers)) >= least
