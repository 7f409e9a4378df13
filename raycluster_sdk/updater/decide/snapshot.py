"""All that was observed of a cluster."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.model.ray_api import RayNode, Work
from raycluster_sdk.model.record import Roster
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.updater.decide.resolve import Layout, LocalFiles


@attrs.define(kw_only=True)
class Snapshot:
    """Every visited node has a spec, and either a state or a reason for being unreachable."""

    layout: Layout
    specs: dict[str, NodeSpec] = attrs.field(factory=dict)
    states: dict[str, NodeState] = attrs.field(factory=dict)
    unreachable: dict[str, RayClusterError] = attrs.field(factory=dict)
    # The newest roster of this cluster; None if no node has one.
    roster: Roster | None = None
    members: frozenset[str] = frozenset()
    # The nodes that Ray lists, by id; None if it could not be asked.
    alive: Mapping[str, RayNode] | None = None
    # Why Ray's API gave no answer although its host did.
    dashboard_error: str = ""
    # With our names for nodes; None if Ray was not asked.
    work: tuple[Work, ...] | None = None
    _departing: list[str] | None = attrs.field(default=None, init=False)

    def add_files(self, files: LocalFiles) -> None:
        self.layout.add_files(files)
        self.specs = {name: self.layout.spec(name, spec.login) for name, spec in self.specs.items()}

    def departing(self) -> list[str]:
        """The hosts with a container that the config has dropped."""
        if self._departing is None:
            dropped = (name for name in self.states if not self.layout.allows(name))
            self._departing = [name for name in dropped if self.states[name].container]
        return self._departing

    def is_foreign(self, name: str) -> bool:
        """Whether the node runs for another cluster of the same name."""
        state = self.states[name]
        return (
            state.record is not None
            and state.raylet is not None
            and self.roster is not None
            and state.record.roster.cluster_id != self.roster.cluster_id
            and state.record.roster.head not in (self.layout.head, self.roster.head)
        )

    def is_running(self, name: str) -> bool:
        """Whether the node's Ray is whole and, as far as can be told, part of the cluster."""
        state = self.states.get(name)
        if state is None or state.raylet is None:
            return False
        return self.alive is None or state.raylet.node_id in self.alive

    def node(self, name: str, head: Head) -> Node:
        return Node(self.specs[name], self.states[name], head)

    def running_head(self) -> Node | None:
        """Where Ray's head runs now, which need not be where the config wants it."""
        for name in (self.layout.head, *self.states):
            state = self.states.get(name)
            if state and state.head and state.raylet and not self.is_foreign(name):
                return self.node(name, state.head)
        return None

    def head_facts(self) -> Head:
        """What can be said of the head to a command, whether or not it runs."""
        running = self.running_head()
        if running is not None:
            return running.head
        state = self.states.get(self.layout.head, NodeState())
        return Head(ip=state.address, token=state.token)
