"""From a snapshot to a status."""

from __future__ import annotations

import attrs

from raycluster_sdk.model.ray_api import Load
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.status import ClusterStatus, NodeCondition, NodeStatus
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.fields import recorded_image
from raycluster_sdk.updater.decide.intent import Converge
from raycluster_sdk.updater.decide.needs import CORDONED, cause_of_stop
from raycluster_sdk.updater.decide.select import select
from raycluster_sdk.updater.decide.serve import door_trouble
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.decide.supervising import seconds_left, trouble_of


def status_of(
    snapshot: Snapshot, load: Load | None = None, dashboard_url: str | None = None
) -> ClusterStatus:
    selection = select(snapshot, Converge())
    wanted = dict.fromkeys((*selection.wanted, *selection.left_alone))
    redact = Redactor.of(snapshot.layout.config, snapshot.kept_token())

    def node_status(name: str) -> NodeStatus:
        spec, state = snapshot.specs[name], snapshot.states.get(name)
        condition, detail = _condition(snapshot, name)
        moved = snapshot.moved_head if spec.is_head else ""
        door = door_trouble(snapshot) if spec.is_head else ""
        detail = "; ".join(filter(None, (detail, door, trouble_of(state) if state else "", moved)))
        status = NodeStatus(
            name,
            spec.settings.role,
            condition,
            group=spec.settings.group,
            wanted=name in wanted,
            detail=detail and redact(detail),
        )
        if state is None:
            return status
        record, node_id = state.record, state.raylet.node_id if state.raylet else None
        listed = (snapshot.alive or {}).get(node_id or "")
        totals = listed.resources if listed else {}
        used = load.used.get(node_id or "", {}) if load else {}
        versions = _versions(snapshot, name)
        return attrs.evolve(
            status,
            role="head" if state.head else status.role,
            group=record.shown("group") if record and record.fields else status.group,
            address=state.raylet.ip if state.raylet else state.address or None,
            image=recorded_image(spec, state) or (record.shown("image") if record else None),
            node_id=node_id,
            resources={key: n for key, n in totals.items() if not key.startswith("node:")},
            used={key: n for key, n in used.items() if not key.startswith("node:")},
            ray_version=versions.ray if versions else None,
            python_version=versions.python if versions else None,
            machine=(state.lease.id or None) if state.lease else None,
            seconds_left=state.lease.seconds_left if state.lease else None,
        )

    present = {name for name, state in snapshot.states.items() if state.present} | snapshot.members
    others = [name for name in snapshot.specs if name not in wanted and name in present]
    head = snapshot.states.get(snapshot.layout.head)
    return ClusterStatus(
        cluster=snapshot.layout.config.cluster_name,
        nodes=tuple(map(node_status, (*wanted, *others))),
        dashboard_url=dashboard_url,
        ended=snapshot.ended,
        seconds_left=seconds_left(head) if head else None,
    )


def _condition(snapshot: Snapshot, name: str) -> tuple[NodeCondition, str]:
    state = snapshot.states.get(name)
    if name in snapshot.cordoned and not snapshot.is_running(name):
        return NodeCondition.CORDONED, "" if state else str(snapshot.unreachable[name])
    if state is None:
        return NodeCondition.UNREACHABLE, str(snapshot.unreachable[name])
    record, lease = state.record, state.lease
    if name in snapshot.elsewhere:
        return NodeCondition.PENDING, "it still runs for the handover's other head"
    if state.ended:
        return NodeCondition.STOPPED, state.ended
    if lease and lease.lost:
        return NodeCondition.STOPPED, f"its machine is gone: {lease.lost}"
    if lease and lease.pending:
        return NodeCondition.PENDING, lease.pending
    if name in snapshot.cordoned or snapshot.is_draining(name):
        return NodeCondition.DRAINING, (record and record.drain_reason) or CORDONED
    if state.damaged:
        return NodeCondition.UNFINISHED, "its record is missing or damaged"
    if record is None or not record.fields or snapshot.is_foreign(name):
        return NodeCondition.ABSENT, ""
    if set(record.pending) - {Step.FILES}:
        return NodeCondition.UNFINISHED, f"to do: {', '.join(record.pending)}"
    if not snapshot.is_running(name):
        fact = "Ray does not list it" if state.raylet else "Ray is not running"
        cause = cause_of_stop(state)
        return NodeCondition.STOPPED, f"{fact}: {cause}" if cause else fact
    if state.session_lost:
        return NodeCondition.STOPPED, "Ray's session folder was deleted, so it can start no work"
    if snapshot.running_head() is None:
        if record.roster.head in snapshot.unreachable:
            return NodeCondition.READY, "its raylet runs; the head cannot be reached to confirm it"
        return NodeCondition.STOPPED, "the head is not running"
    if state.head and record.has_dashboard and state.head.dashboard is None:
        return NodeCondition.STOPPED, "the dashboard is not running"
    if snapshot.dashboard_error and state.head:
        return NodeCondition.STOPPED, snapshot.dashboard_error
    if snapshot.dashboard_error:
        return NodeCondition.READY, "its raylet runs; the dashboard does not answer to confirm it"
    return NodeCondition.READY, ""


def _versions(snapshot: Snapshot, name: str) -> Versions | None:
    """Release 0.1 recorded them on the head alone. Ray lets in only workers that match."""
    record = snapshot.states[name].record
    if record is None or record.versions:
        return record.versions if record else None
    head = snapshot.gcs_node.state.record if snapshot.gcs_node else None
    return head.versions if head and head.gcs_epoch == record.gcs_epoch else None
