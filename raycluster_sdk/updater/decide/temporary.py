"""Who uses a cluster that `run_job` made, so that the last one out can take it down."""

from __future__ import annotations

from collections.abc import Collection

import attrs

from raycluster_sdk.model.plan import ActionKind
from raycluster_sdk.model.record import JobRun, Temporary
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.intent import Converge

# What an older job has left behind counts as someone else's, and keeps the cluster up.
_MOST_OWN_JOBS = 100


def after_change(diff: Diff) -> Temporary | None:
    """A plain `up` asks for a cluster that stays."""
    roster, intent = diff.snapshot.roster, diff.intent
    before = roster.temporary if roster else None
    if not isinstance(intent, Converge):
        return before
    if intent.run is None:
        return None
    if _creates_cluster(diff):
        return Temporary((intent.run,))
    return before and with_run(before, intent.run)


def with_run(temporary: Temporary, run: JobRun, own_jobs: Collection[str] = ()) -> Temporary:
    others = (each for each in temporary.runs if each.id != run.id)
    return Temporary((*others, run), _newest(*temporary.own_jobs, *own_jobs))


def without_runs(temporary: Temporary, own: JobRun, dead: Collection[JobRun]) -> Temporary | None:
    """None if one of them has asked to keep the cluster."""
    gone = [each for each in temporary.runs if each.id != own.id and each in dead]
    if any(each.keep for each in (own, *gone)):
        return None
    staying = (each for each in temporary.runs if each.id != own.id and each not in gone)
    return attrs.evolve(
        temporary, runs=tuple(staying), own_jobs=_newest(*temporary.own_jobs, own.job)
    )


def _newest(*jobs: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(jobs))[-_MOST_OWN_JOBS:]


def _creates_cluster(diff: Diff) -> bool:
    actions = diff.plan.actions
    kinds = {each.node: each.kind for each in actions if each.kind != ActionKind.REMOVE}
    all_new = diff.snapshot.layout.head in kinds and set(kinds.values()) == {ActionKind.CREATE}
    return all_new and not any(each.steps for each in actions if each.node not in kinds)
