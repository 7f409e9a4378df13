"""When a node needs a new machine, and where obtaining one goes in a plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from raycluster_sdk.config.machines import acquire_timeout
from raycluster_sdk.model.lease import Lease
from raycluster_sdk.model.plan import Action, ActionKind, Change, Conflict, Phase, Stage
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.fields import NEW_MACHINE, Rule
from raycluster_sdk.updater.decide.intent import Intent, is_background
from raycluster_sdk.updater.decide.snapshot import Snapshot

STOPPING = (Step.EVICT, Step.DRAIN, Step.PRE_STOP, Step.STOP)
_ACQUIRE = Rule(ActionKind.CREATE, Step.ACQUIRE, loses_state=True)


def without_machine(lease: Lease, role: str) -> Iterator[tuple[Rule, Change]]:
    """What a node needs whose machine is lost, pending or not yet asked for."""
    if lease.lost or lease.outdated:
        yield NEW_MACHINE, machine_change(lease)
        return
    yield _ACQUIRE, Change("node", None, role)
    if lease.pending:
        yield _ACQUIRE, Change("machine", f"{lease.id}, pending ({lease.pending})", "running")


def machine_change(lease: Lease) -> Change:
    why = lease.lost or lease.outdated or lease.expiring
    return Change("machine", f"{lease.id} ({why})", "a new one")


def moves_later(action: Action) -> bool:
    """Whether the node gets its machine only after it has been stopped on the old one."""
    return Step.ACQUIRE in action.steps and Step.STOP in action.steps


def around_moving_head(actions: list[Action], head: str) -> list[Action]:
    """Preparing needs the head's address and Python, so if it moves, all nodes stop first."""
    if not any(each.node == head and moves_later(each) for each in actions):
        return actions
    return [
        attrs.evolve(each, steps=tuple(sorted(each.steps, key=lambda step: step not in STOPPING)))
        for each in actions
    ]


def preparing_early(actions: Sequence[Action], head: str) -> list[Action]:
    """The actions whose pull and build can be done before anything stops."""
    later = {each.node for each in actions if moves_later(each)}
    return [] if head in later else [each for each in actions if each.node not in later]


def acquiring_stages(actions: Sequence[Action]) -> Iterator[Stage]:
    """Nodes that have nothing to stop get their machines before anything else is done."""
    early = [each for each in actions if Step.ACQUIRE in each.steps and not moves_later(each)]
    for step in (Step.RELEASE, Step.ACQUIRE):
        nodes = tuple(each.node for each in early if step in each.steps)
        yield Stage(step.value, nodes, step, phase=Phase.PREPARE)


def machine_conflicts(snapshot: Snapshot, intent: Intent) -> list[Conflict]:
    """A shortage stops the plan, unless the caller waits, or takes whatever it can get."""
    forecast = snapshot.forecast
    waits = acquire_timeout(snapshot.layout.config) and not forecast.hopeless
    if is_background(intent) or waits:
        return []
    return [Conflict(name, why, forecast.forceable) for name, why in forecast.shortages.items()]


def machine_notes(snapshot: Snapshot, intent: Intent) -> list[str]:
    waits = {} if machine_conflicts(snapshot, intent) else snapshot.forecast.shortages
    return [*snapshot.forecast.notes, *(f"{name} waits: {why}" for name, why in waits.items())]
