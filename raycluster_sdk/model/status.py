"""How a cluster is doing."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.model.names import Role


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
        from raycluster_sdk.display.text import status_text

        return status_text(self)

    def _repr_html_(self) -> str:
        from raycluster_sdk.display.html import status_html

        return status_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
