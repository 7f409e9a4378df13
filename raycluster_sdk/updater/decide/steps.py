"""The one table of steps: their order, what each leads to, and what its being unfinished means."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from raycluster_sdk.model.plan import ActionKind
from raycluster_sdk.model.steps import Step


class Part(enum.Enum):
    """The parts of an action. Their order depends on the node."""

    MOVE = enum.auto()
    PREPARE = enum.auto()
    STOP = enum.auto()
    PLACE = enum.auto()
    INITIALIZE = enum.auto()
    START = enum.auto()


class StepRule(NamedTuple):
    part: Part
    # Doing it anew means doing these anew too.
    leads_to: tuple[Step, ...] = ()
    # It is done anew whenever one of these is.
    follows: tuple[Step, ...] = ()
    # With this, records list it until it succeeds. The need for the others shows in live facts.
    if_unfinished: ActionKind | None = None


# Within a part, steps are taken in this order.
STEP_RULES: Mapping[Step, StepRule] = {
    Step.EVICT: StepRule(Part.STOP),
    Step.DRAIN: StepRule(Part.STOP),
    Step.PRE_STOP: StepRule(Part.STOP),
    Step.STOP: StepRule(Part.STOP),
    Step.REMOVE: StepRule(Part.MOVE),
    Step.RELEASE: StepRule(Part.MOVE, (Step.ACQUIRE,), if_unfinished=ActionKind.REPLACE),
    Step.ACQUIRE: StepRule(Part.MOVE, (Step.INITIALIZE,)),
    Step.PULL: StepRule(Part.PREPARE),
    Step.BUILD: StepRule(Part.PREPARE),
    Step.CONTAINER: StepRule(Part.PLACE, (Step.SETUP,), if_unfinished=ActionKind.REPLACE),
    Step.RESUME: StepRule(Part.PLACE),
    Step.SWITCH: StepRule(Part.PLACE),
    Step.FILES: StepRule(Part.PLACE, follows=(Step.SETUP,), if_unfinished=ActionKind.SYNC),
    Step.INITIALIZE: StepRule(Part.INITIALIZE, (Step.SETUP,), if_unfinished=ActionKind.REINIT),
    Step.SETUP: StepRule(Part.START, (Step.START,), if_unfinished=ActionKind.REINIT),
    Step.START: StepRule(Part.START, if_unfinished=ActionKind.RESTART),
    Step.SERVICES: StepRule(Part.START, if_unfinished=ActionKind.SERVICE),
    Step.POST_START: StepRule(Part.START, follows=(Step.START,), if_unfinished=ActionKind.HOOK),
    Step.SERVE: StepRule(Part.START, follows=(Step.START,), if_unfinished=ActionKind.DEPLOY),
    Step.ON_READY: StepRule(Part.START, if_unfinished=ActionKind.HOOK),
}

# These wait until the cluster's nodes have joined.
WHEN_READY = (Step.SERVE, Step.ON_READY)
RECORDED = frozenset(step for step, rule in STEP_RULES.items() if rule.if_unfinished)
ALSO_REDO = {
    step: (*rule.leads_to, *(other for other, its in STEP_RULES.items() if step in its.follows))
    for step, rule in STEP_RULES.items()
}


def in_order(*parts: Part) -> tuple[Step, ...]:
    return tuple(step for part in parts for step, rule in STEP_RULES.items() if rule.part is part)
