"""Completing a snapshot with Ray's answers until the plan is final, and the checks on a plan."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from raycluster_sdk.concurrency import compute
from raycluster_sdk.errors import (
    ConfigError,
    ConflictError,
    DisruptionError,
    NotRunningError,
    StalePlanError,
    UnreachableError,
)
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.intent import Intent
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.execute.versions import StateLost, foresee_head
from raycluster_sdk.updater.observe.survey import ask_for_nodes, ask_for_work, observe


async def make_diff(provider: Provider, snapshot: Snapshot, intent: Intent) -> Diff:
    size, head = len(snapshot.specs), snapshot.layout.head
    if intent.teardown:
        return await compute(size, Diff, snapshot, intent)
    if head in snapshot.unreachable:
        raise snapshot.unreachable[head]
    if intent.group is not None:
        _require_running_head(snapshot)
    try:
        await ask_for_nodes(provider, snapshot)
    except UnreachableError as error:
        running = snapshot.running_head()
        assert running is not None
        if intent.group is not None:
            raise
        # This raises if it is the host that has gone.
        await observe(provider, running.spec)
        # A head in the middle of a start has no jobs to lose.
        if running.state.record and Step.START not in running.state.record.pending:
            snapshot.dashboard_error = error.reason
    diff = await compute(size, Diff, snapshot, intent)
    # Listing jobs and actors is slow on a busy cluster, and only matters if something stops.
    if snapshot.alive is not None and any(Step.STOP in each.steps for each in diff.plan.actions):
        await ask_for_work(provider, snapshot)
        diff = await compute(size, Diff, snapshot, intent)
    try:
        await foresee_head(provider, diff)
    except StateLost as lost:
        diff = await compute(size, Diff, snapshot, attrs.evolve(intent, state_lost=lost.change))
    return diff


def _require_running_head(snapshot: Snapshot) -> None:
    state = snapshot.states[snapshot.layout.head]
    config = snapshot.layout.config
    if not (state.head and state.raylet and state.record) or Step.START in state.record.pending:
        raise NotRunningError(
            f"cluster {config.cluster_name} has no running head to scale; call up() first"
        )
    if state.head.token and config.env.get("RAY_AUTH_TOKEN") not in (None, "", state.head.token):
        raise ConfigError(
            "env.RAY_AUTH_TOKEN is not the token of the running head, so new workers could not"
            " join it; call up() first"
        )


def check_unmoved(saved: Plan, fresh: Plan) -> None:
    if saved.cluster != fresh.cluster:
        raise StalePlanError([f"the cluster (it was {saved.cluster}, and is {fresh.cluster})"])
    keys = dict.fromkeys((*saved.basis, *fresh.basis))
    moved = [key for key in keys if saved.basis.get(key) != fresh.basis.get(key)]
    moved += [f"node {each.node}" for each in set(saved.actions) ^ set(fresh.actions)]
    if saved.loses_state != fresh.loses_state:
        moved.append("Ray's stored state")
    if moved:
        raise StalePlanError(list(dict.fromkeys(moved)))


def check_allowed(plan: Plan, *, force: bool) -> None:
    if blocking := [each for each in plan.conflicts if not (force and each.forceable)]:
        lines = "".join(f"\n  {each.node}: {each.message}" for each in blocking[:20])
        remedy = " force=True goes ahead." if all(each.forceable for each in blocking) else ""
        raise ConflictError(f"something else is in the way, so nothing was changed.{remedy}{lines}")
    if not force:
        check_undisturbed(plan.killed_jobs)


def check_undisturbed(killed_jobs: Sequence[Work]) -> None:
    if killed_jobs:
        lines = "".join(f"\n  {job}" for job in killed_jobs[:20])
        raise DisruptionError(
            "the plan restarts the head, which would kill running jobs. Nothing was stopped; wait"
            f" for them, or pass force=True.{lines}"
        )
