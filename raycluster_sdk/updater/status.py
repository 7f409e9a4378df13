"""How a cluster is doing."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.display.text import status_text
from raycluster_sdk.model.ray_api import Load
from raycluster_sdk.model.spec import Role
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.select import select
from raycluster_sdk.updater.snapshot import Intent, Snapshot


class NodeCondition(enum.StrEnum):
    READY = "ready"
    # A change to it is under way, or was cut short.
    UNFINISHED = "unfinished"
    # It is set up, but Ray is not running there or does not list it.
    STOPPED = "stopped"
    ABSENT = "absent"
    UNREACHABLE = "unreachable"


@attrs.frozen
class NodeStatus:
    name: str
    role: Role
    state: NodeCondition
    group: str | None = attrs.field(default=None, kw_only=True)
    # False for a node that the next `up` removes.
    wanted: bool = attrs.field(default=True, kw_only=True)
    address: str | None = attrs.field(default=None, kw_only=True)
    image: str | None = attrs.field(default=None, kw_only=True)
    # Ray's id for it, which is new at each start.
    node_id: str | None = attrs.field(default=None, kw_only=True)
    resources: Mapping[str, float] = attrs.field(factory=dict, kw_only=True, hash=False)
    used: Mapping[str, float] = attrs.field(factory=dict, kw_only=True, hash=False)
    detail: str = attrs.field(default="", kw_only=True)


@attrs.frozen(kw_only=True)
class ClusterStatus:
    cluster: str
    # The head first.
    nodes: tuple[NodeStatus, ...]
    dashboard_url: str | None = None

    @property
    def ready(self) -> bool:
        """Whether every wanted node is. The config may still have changes to apply."""
        return all(node.state is NodeCondition.READY for node in self.nodes if node.wanted)

    @property
    def resources(self) -> dict[str, float]:
        """The sum over the nodes that Ray lists."""
        total: dict[str, float] = {}
        for node in self.nodes:
            for name, amount in node.resources.items():
                total[name] = total.get(name, 0) + amount
        return total

    def __str__(self) -> str:
        return status_text(self)

    def _repr_html_(self) -> str:
        from raycluster_sdk.display.html import status_html

        return status_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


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
