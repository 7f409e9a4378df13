"""How a cluster is doing."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.model.handover import HandoverStatus
from raycluster_sdk.model.names import Role
from raycluster_sdk.model.serve import Application


class NodeCondition(enum.StrEnum):
    """The state of one node.

    Attributes:
        READY: It is set up, and its Ray runs.
        UNFINISHED: A change to it is under way, or was cut short.
        STOPPED: It is set up, but Ray does not run there or does not list it.
        ABSENT: It has not been set up.
        UNREACHABLE: It did not answer, so nothing is known.
        DRAINING: Its Ray takes no new work, and leaves when what runs there has ended.
        CORDONED: `drain` has taken it out of service, until `uncordon`.
        PENDING: It has asked for a machine, which has not come yet, or awaits its handover.
    """

    READY = "ready"
    UNFINISHED = "unfinished"
    STOPPED = "stopped"
    ABSENT = "absent"
    UNREACHABLE = "unreachable"
    DRAINING = "draining"
    CORDONED = "cordoned"
    PENDING = "pending"


@attrs.frozen
class NodeStatus:
    """How one node is doing.

    Attributes:
        name: The node's name, as `run` and other calls take it.
        role: `head` or `worker`.
        state: Its condition.
        group: A worker's group.
        wanted: False for a node that the next `up` removes.
        address: The address that Ray uses for it.
        image: The image of its container.
        node_id: Ray's id for it, which is new at each start.
        resources: Its resources, if Ray lists it.
        used: How much of them is in use.
        detail: Why it is in its state, such as when and how its Ray died.
        ray_version: The version of Ray that it last started with.
        python_version: The version of Python that it last started with.
        machine: The machine that it holds or waits for, such as a pool's host or a Slurm job.
        seconds_left: How long it may keep that machine; None if there is no limit.
    """

    name: str
    role: Role
    state: NodeCondition
    group: str | None = attrs.field(default=None, kw_only=True)
    wanted: bool = attrs.field(default=True, kw_only=True)
    address: str | None = attrs.field(default=None, kw_only=True)
    image: str | None = attrs.field(default=None, kw_only=True)
    node_id: str | None = attrs.field(default=None, kw_only=True)
    resources: Mapping[str, float] = attrs.field(factory=dict, kw_only=True, hash=False)
    used: Mapping[str, float] = attrs.field(factory=dict, kw_only=True, hash=False)
    detail: str = attrs.field(default="", kw_only=True)
    ray_version: str | None = attrs.field(default=None, kw_only=True)
    python_version: str | None = attrs.field(default=None, kw_only=True)
    machine: str | None = attrs.field(default=None, kw_only=True)
    seconds_left: float | None = attrs.field(default=None, kw_only=True)


@attrs.frozen(kw_only=True)
class ClusterStatus:
    """How a cluster is doing. Print it, or show it in a notebook.

    Attributes:
        cluster: The cluster's name.
        nodes: Every node, the head first.
        dashboard_url: Ray's dashboard, usable from this machine while connected.
        applications: The Serve applications, while the head runs.
        handover: The handover that is under way, if any. `nodes` are those of the live head.
        ended: When and why the cluster ended itself, as `supervise` asked; empty if it has not.
        seconds_left: How long until it ends itself, if no work comes; None if no end is in sight.
    """

    cluster: str
    nodes: tuple[NodeStatus, ...]
    dashboard_url: str | None = None
    applications: tuple[Application, ...] = ()
    handover: HandoverStatus | None = None
    ended: str = ""
    seconds_left: float | None = None

    @property
    def ready(self) -> bool:
        """Whether every wanted node is ready or cordoned. There may still be changes to apply."""
        as_wanted = (NodeCondition.READY, NodeCondition.CORDONED)
        return all(node.state in as_wanted for node in self.nodes if node.wanted)

    @property
    def resources(self) -> dict[str, float]:
        """The total resources of the nodes that Ray lists."""
        total: dict[str, float] = {}
        for node in self.nodes:
            for name, amount in node.resources.items():
                total[name] = total.get(name, 0) + amount
        return total

    def __str__(self) -> str:
        from raycluster_sdk.display.status import status_text

        return status_text(self)

    def _repr_html_(self) -> str:
        from raycluster_sdk.display.html import status_html

        return status_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
