"""Making a plan: observe and decide in turns, asking slow questions only when they matter."""

from __future__ import annotations

import attrs

from raycluster_sdk.concurrency import compute, deadline, gather
from raycluster_sdk.config.variables import values_of
from raycluster_sdk.errors import (
    ConfigError,
    ConflictError,
    NotRunningError,
    StalePlanError,
    UnreachableError,
)
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.diff import Diff, compute_diff
from raycluster_sdk.updater.decide.heads import guarding_other_heads, other_heads, silent_head
from raycluster_sdk.updater.decide.intent import Cordon, Intent, Mend, Retire, Scale, Teardown
from raycluster_sdk.updater.decide.ports import with_ports
from raycluster_sdk.updater.decide.requests import check_worker
from raycluster_sdk.updater.decide.sides import hands_over
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.memory.undoing import with_undone
from raycluster_sdk.updater.observe.machines import with_forecast, with_spare_machines
from raycluster_sdk.updater.observe.mounts import (
    has_outdated_mounts,
    nodes_to_sync,
    with_mount_changes,
)
from raycluster_sdk.updater.observe.nodes import observe
from raycluster_sdk.updater.observe.ray import with_nodes, with_placement_groups, with_work
from raycluster_sdk.updater.observe.versions import foresee_new_versions
from raycluster_sdk.updater.observe.volumes import with_volume_sizes

# A plain `down` goes ahead whatever runs, so a broken Ray must not hold it up for long.
_TEARDOWN_PATIENCE_S = 5


async def make_diff(provider: Provider, snapshot: Snapshot, intent: Intent) -> Diff:
    diff = await _decide(provider, snapshot, intent)
    if isinstance(intent, Mend) and (held := intent.keeps_files & {*nodes_to_sync(diff.plan)}):
        raise StalePlanError([f"node {name}" for name in sorted(held)])
    if asking := [each.node for each in diff.plan.actions if Step.ACQUIRE in each.steps]:
        snapshot = await with_forecast(provider, diff.snapshot, asking)
        diff = await compute(len(snapshot.specs), compute_diff, snapshot, intent)
    if nodes := {each.node for each in diff.plan.deletions if each.kind == "volume"}:
        snapshot = await with_volume_sizes(provider, diff.snapshot, nodes)
        diff = await compute(len(snapshot.specs), compute_diff, snapshot, intent)
    if any(Step.START in each.steps for each in diff.plan.actions):
        diff = await compute(len(snapshot.specs), with_ports, diff)
    if diff.snapshot.work and hands_over(diff):
        running = list(filter(diff.snapshot.is_running, diff.selection.wanted[1:]))
        snapshot = await with_spare_machines(provider, diff.snapshot, running)
        diff = attrs.evolve(diff, snapshot=snapshot)
    return await with_undone(provider, await _guarding_other_heads(provider, diff))


async def _guarding_other_heads(provider: Provider, diff: Diff) -> Diff:
    """A plan knows the work of one head. Any node that it stops may belong to another."""
    snapshot, intent = diff.snapshot, diff.intent
    ends_all = isinstance(intent, Teardown) and not intent.if_idle
    if ends_all or not any(Step.STOP in each.steps for each in diff.plan.actions):
        return diff
    gcs, views = snapshot.gcs_node, {}
    is_accounted_for = diff.starts_new_epoch or isinstance(intent, Teardown)
    for name in other_heads(snapshot):
        if not (gcs and name == gcs.name and is_accounted_for):
            alone = attrs.evolve(snapshot, states={name: snapshot.states[name]}, work=None)
            views[name] = await _with_work_if_possible(provider, alone, intent)
    return guarding_other_heads(diff, views)


async def _decide(provider: Provider, snapshot: Snapshot, intent: Intent) -> Diff:
    size, head = len(snapshot.specs), snapshot.layout.head
    if isinstance(intent, Teardown | Retire):
        snapshot = await _with_work_if_possible(provider, snapshot, intent)
        return await compute(size, compute_diff, snapshot, intent)
    if snapshot.moved_head and (head in snapshot.unreachable or isinstance(intent, Scale | Cordon)):
        if not isinstance(intent, Scale | Cordon):
            raise UnreachableError(head, f"it does not answer, and {snapshot.moved_head}")
        raise NotRunningError(snapshot.moved_head)
    if head in snapshot.unreachable:
        raise snapshot.unreachable[head]
    if error := silent_head(snapshot):
        raise error
    if isinstance(intent, Scale | Mend) and snapshot.why_down:
        raise NotRunningError(f"{snapshot.why_down}; call up() first")
    if isinstance(intent, Cordon):
        check_worker(snapshot, intent.node, "drain")
        if intent.node in snapshot.elsewhere:
            raise ConflictError(f"{intent.node} is yet to be handed over; up() finishes that first")
    if isinstance(intent, Scale):
        _require_running_head(snapshot, intent.group)
    # Asking the nodes about their files while Ray is asked too saves a round trip.
    early = []
    if has_outdated_mounts(snapshot):
        early = nodes_to_sync((await compute(size, compute_diff, snapshot, intent)).plan)
    listed, compared = await gather(
        _with_nodes_if_possible(provider, snapshot, intent),
        with_mount_changes(provider, snapshot, early),
    )
    snapshot = attrs.evolve(listed, states=compared.states)
    diff = await compute(size, compute_diff, snapshot, intent)
    if syncing := sorted(set(nodes_to_sync(diff.plan)).difference(early)):
        snapshot = await with_mount_changes(provider, snapshot, syncing)
        diff = await compute(size, compute_diff, snapshot, intent)
    if snapshot.alive is not None and any(Step.STOP in each.steps for each in diff.plan.actions):
        if snapshot.running_head():
            snapshot = await with_work(provider, snapshot)
        else:
            snapshot = await _with_work_if_possible(provider, snapshot, intent)
        if snapshot.work and sum(Step.DRAIN in each.steps for each in diff.plan.actions) > 1:
            snapshot = await with_placement_groups(provider, snapshot)
        diff = await compute(size, compute_diff, snapshot, intent)
    if change := await foresee_new_versions(provider, diff):
        snapshot = attrs.evolve(snapshot, state_lost=change)
        diff = await compute(size, compute_diff, snapshot, intent)
    return diff


async def _with_nodes_if_possible(
    provider: Provider, snapshot: Snapshot, intent: Intent
) -> Snapshot:
    try:
        return await with_nodes(provider, snapshot)
    except UnreachableError as error:
        if isinstance(intent, Scale) or snapshot.gcs_node is None:
            raise
        # This raises if it is the host that has gone.
        await observe(provider, snapshot.gcs_node.spec, snapshot.gcs_node.state.lease)
        return attrs.evolve(snapshot, dashboard_error=error.reason)


async def _with_work_if_possible(
    provider: Provider, snapshot: Snapshot, intent: Intent
) -> Snapshot:
    """For a head that is about to be stopped, and that may be too broken to answer."""
    hurried = isinstance(intent, Teardown) and not intent.if_idle
    silent = UnreachableError(snapshot.layout.head, "Ray gave no answer in time")
    try:
        async with deadline(_TEARDOWN_PATIENCE_S if hurried else None, lambda: silent):
            return await with_work(provider, snapshot)
    except Exception as error:
        reason = error.reason if isinstance(error, UnreachableError) else repr(error)
        return attrs.evolve(snapshot, dashboard_error=reason)


def _require_running_head(snapshot: Snapshot, group: str) -> None:
    state = snapshot.states[snapshot.layout.head]
    config = snapshot.layout.config
    if not (state.head and state.raylet and state.record) or Step.START in state.record.pending:
        raise NotRunningError(
            f"cluster {config.cluster_name} has no running head to scale; call up() first"
        )
    written = {"env": config.env, "head.env": config.head.env}
    if group in config.worker_groups:
        written[f"worker_groups.{group}.env"] = config.worker_groups[group].env
    for key, env in written.items():
        token = values_of(env).get("RAY_AUTH_TOKEN")
        if state.head.token and token not in (None, "", state.head.token):
            raise ConfigError(
                f"{key}.RAY_AUTH_TOKEN is not the token of the running head, so new workers could"
                " not join it; call up() first"
            )
