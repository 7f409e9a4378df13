"""Proving a changed setup before it stops the head, so that a mistake leaves Ray running."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from raycluster_sdk.model.plan import Action, Phase, Stage
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.needs import Needs
from raycluster_sdk.updater.decide.snapshot import Snapshot

_SETTING_UP = (Step.INITIALIZE, Step.SETUP)
_STOPPING = (Step.PRE_STOP, Step.STOP)


@attrs.frozen
class Trial:
    """Where the setup is proven. Neither, if no change of setup stops a running head."""

    # It takes its action as far as the setup, drained, while the others run on.
    worker: str | None = None
    # The head has commands that no worker proves.
    head: bool = False


def choose_trial(snapshot: Snapshot, needs: Mapping[str, Needs]) -> Trial:
    name, gcs = snapshot.layout.head, snapshot.running_head()
    head = needs.get(name)
    # Setup commands need the head's address, which a new machine has only after the stop.
    if head is None or not head.starts or gcs is None or Step.ACQUIRE in head.anew:
        return Trial()
    busy = {work.node for work in snapshot.work or ()}
    changed = [each for each in needs.values() if each.changes_setup and _commands(each)]
    workers = [each for each in needs.values() if each is not head and _commands(each)]
    if not changed:
        return Trial()
    unproven = {command for each in changed for command in _new_commands(each)}
    worker = min(
        (each for each in workers if unproven & _commands(each)),
        key=lambda each: (
            -len(unproven & _commands(each)),
            snapshot.is_running(each.spec.name),
            each.spec.name in busy,
        ),
        default=None,
    )
    left = _new_commands(head) - (_commands(worker) if worker else set())
    on_head = bool(head.changes_setup and left) and gcs.name == name
    return Trial(worker.spec.name if worker else None, on_head)


def with_head_trial(snapshot: Snapshot, action: Action) -> Action:
    """A head that stays in its place is set up before it stops; a new container is tried out."""
    steps, container = list(action.steps), snapshot.states[action.node].container
    if Step.CONTAINER not in steps:
        stopping = [step for step in steps if step in _STOPPING]
        steps = [step for step in steps if step not in _STOPPING]
        index = steps.index(Step.START)
        steps[index:index] = stopping
    elif Step.PULL in steps and container:
        prepared = Step.BUILD if Step.BUILD in steps else Step.PULL
        steps.insert(steps.index(prepared) + 1, Step.TRIAL)
    return attrs.evolve(action, steps=tuple(steps))


def trial_stages(trial: Trial, head: str, actions: Mapping[str, Action]) -> list[Stage]:
    """The head goes first, since its trial stops nothing."""
    stages = []
    if trial.head:
        steps = actions[head].steps
        before_stop = steps[: steps.index(Step.STOP)]
        if proving := [step for step in before_stop if step in (*_SETTING_UP, Step.TRIAL)]:
            stages.append(Stage("trial", (head,), proving[-1], phase=Phase.TRIAL))
    if trial.worker:
        last = [step for step in actions[trial.worker].steps if step in _SETTING_UP][-1]
        stages.append(Stage("trial", (trial.worker,), last, phase=Phase.TRIAL, rolling=True))
    return stages


def _commands(needs: Needs) -> set[str]:
    """The initialization and setup commands that the node is about to run."""
    steps = [step for step in _SETTING_UP if step in needs.anew or step in needs.unfinished]
    return {command for step in steps for command in needs.spec.settings.commands(step)}


def _new_commands(needs: Needs) -> set[str]:
    """Those that have not run here before or, if it is the files that changed, all."""
    record, new = needs.state.record, set()
    for name in ("initialization_commands", "setup_commands"):
        old = {item.digest for item in record.fields.get(name, ())} if record else set()
        pairs = zip(getattr(needs.spec.settings, name), needs.fields.get(name, ()), strict=True)
        new |= {command for command, item in pairs if item.digest not in old}
    return new & _commands(needs) or _commands(needs)
