"""What a plan puts at risk, and whether the caller has allowed that."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from raycluster_sdk.errors import ConflictError, DisruptionError, UnlistedJobsError
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.updater.decide.snapshot import Snapshot

_MOST_LINES = 20


def work_at_risk(
    snapshot: Snapshot, stopped: Collection[str], *, ends_all: bool
) -> tuple[tuple[Work, ...], tuple[Work, ...]]:
    """The jobs, actors and objects at risk, and the jobs that are sure to be killed."""
    work, head = snapshot.work or (), snapshot.layout.head
    # A job with tasks on a node is at risk there, wherever its driver runs.
    owners = {each.job for each in work if each.kind == "task" and each.node in stopped}
    at_risk = tuple(
        each
        for each in work
        if each.kind != "task"
        and (
            ends_all
            or (each.node or head) in stopped
            or (each.kind == "job" and (None in owners or each.id in owners))
        )
    )
    killed = tuple(
        each
        for each in at_risk
        if each.kind == "job" and (ends_all or ((each.node or head) == head and head in stopped))
    )
    return at_risk, killed


def check_allowed(plan: Plan, *, force: bool) -> None:
    """Refuse a plan with conflicts or that kills jobs, as far as `force` does not allow it."""
    if blocking := [each for each in plan.conflicts if not (force and each.forceable)]:
        lines = _lines([f"{each.node}: {each.message}" for each in blocking])
        remedy = " force=True goes ahead." if all(each.forceable for each in blocking) else ""
        raise (UnlistedJobsError if plan.work_unknown and not force else ConflictError)(
            f"something else is in the way, so nothing was changed.{remedy}{lines}",
            nodes=[each.node for each in blocking],
        )
    if not force:
        check_undisturbed(plan.killed_jobs)


def check_undisturbed(killed_jobs: Sequence[Work]) -> None:
    if killed_jobs:
        raise DisruptionError(
            "the plan restarts the head, which would kill running jobs. It was not stopped; wait"
            f" for them, or pass force=True.{_lines(killed_jobs)}"
        )


def check_idle(snapshot: Snapshot, plan: Plan) -> None:
    """Refuse a teardown while jobs run, or may be running."""
    heads = {snapshot.layout.head, *([snapshot.roster.head] if snapshot.roster else [])}
    unknown = plan.work_unknown
    if snapshot.gcs_node is None:
        unknown = next((why for name, why in plan.unreachable if name in heads), "")
    if jobs := [each for each in plan.at_risk if each.kind == "job"]:
        problem = f"is running jobs:{_lines(jobs)}"
    elif unknown:
        problem = f"may be running jobs, which cannot be listed: {unknown}"
    else:
        return
    raise DisruptionError(f"nothing was stopped, since cluster {plan.cluster} {problem}")


def _lines(items: Sequence[object]) -> str:
    return "".join(f"\n  {each}" for each in items[:_MOST_LINES])
