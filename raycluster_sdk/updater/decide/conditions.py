"""From a snapshot to a status."""

from __future__ import annotations

from raycluster_sdk.model.ray_api import Load
from raycluster_sdk.model.status import ClusterStatus, NodeCondition, NodeStatus
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.intent import Intent
from raycluster_sdk.updater.decide.select import select
from raycluster_sdk.updater.decide.snapshot import Snapshot


def status_of(
    snapshot: Snapshot, load: Load | None, dashboard_url: str | None, trouble: str
) -> ClusterStatus:
    """`trouble` is why Ray's API gave no answer, if it gave none."""
    wanted = dict.fromkeys(select(snapshot, Intent()).wanted)
    has_head = snapshot.running_head() is not None and not trouble

    def node_status(name: str) -> NodeStatus:
        settings, state = snapshot.specs[name].settings, snapshot.states.get(name)
        if state is None:
            return NodeStatus(
                name,
                settings.role,
                NodeCondition.UNREACHABLE,
                group=settings.group,
                wanted=name in wanted,
                detail=str(snapshot.unreachable[name]),
            )
        record, node_id = state.record, state.raylet.node_id if state.raylet else None
        condition, detail = NodeCondition.READY, ""
        if state.damaged:
            condition, detail = NodeCondition.UNFINISHED, "its record is missing or damaged"
        elif record is None or not record.fields or snapshot.is_foreign(name):
            condition = NodeCondition.ABSENT
        elif set(record.pending) - {Step.FILES}:
            condition, detail = NodeCondition.UNFINISHED, f"to do: {', '.join(record.pending)}"
        elif not snapshot.is_running(name):
            condition = NodeCondition.STOPPED
            detail = "Ray does not list it" if state.raylet else "Ray is not running"
        elif not has_head:
            condition, detail = NodeCondition.STOPPED, trouble or "the head is not running"
        elif state.head and record.has_dashboard and state.head.dashboard is None:
            condition, detail = NodeCondition.STOPPED, "the dashboard is not running"
        listed = (snapshot.alive or {}).get(node_id or "")
        totals = listed.resources if listed else {}
        used = load.used.get(node_id or "", {}) if load else {}
        return NodeStatus(
            name,
            "head" if state.head else settings.role,
            condition,
            group=record.shown("group") if record and record.fields else settings.group,
            wanted=name in wanted,
            address=state.raylet.ip if state.raylet else state.address or None,
            image=record.shown("image") if record else None,
            node_id=node_id,
            resources={key: n for key, n in totals.items() if not key.startswith("node:")},
            used={key: n for key, n in used.items() if not key.startswith("node:")},
            detail=detail,
        )

    others = [
        name
        for name in snapshot.specs
        if name not in wanted and (name in snapshot.members or _present(snapshot, name))
    ]
    return ClusterStatus(
        cluster=snapshot.layout.config.cluster_name,
        nodes=tuple(map(node_status, (*wanted, *others))),
        dashboard_url=dashboard_url,
    )


def _present(snapshot: Snapshot, name: str) -> bool:
    return name in snapshot.states and snapshot.states[name].present
