"""All that was observed of a cluster."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

import attrs

from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.model.applied import Source
from raycluster_sdk.model.door import DoorState
from raycluster_sdk.model.handover import Handover
from raycluster_sdk.model.lease import TAKEN_DOWN, Forecast
from raycluster_sdk.model.plan import Change
from raycluster_sdk.model.ray_api import RayNode, Work
from raycluster_sdk.model.record import Roster
from raycluster_sdk.model.serve import ServeState
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.model.tree import Tree
from raycluster_sdk.updater.decide.resolve import Layout, LocalFiles


@attrs.frozen(kw_only=True)
class Snapshot:
    """Every visited node has a spec, and either a state or a reason for being unreachable."""

    layout: Layout
    specs: Mapping[str, NodeSpec] = attrs.field(factory=dict)
    states: Mapping[str, NodeState] = attrs.field(factory=dict)
    unreachable: Mapping[str, RayClusterError] = attrs.field(factory=dict)
    # The newest roster of this cluster; None if no node has one.
    roster: Roster | None = None
    # The nodes that Ray lists, by id; None if it could not be asked.
    alive: Mapping[str, RayNode] | None = None
    # Why Ray's API gave no answer although its host did.
    dashboard_error: str = ""
    # The user's work, with our names for nodes; None if Ray was not asked.
    work: tuple[Work, ...] | None = None
    # The names of each placement group's nodes. Asked only if several workers are drained.
    placement_groups: tuple[frozenset[str], ...] = ()
    # What would come of asking for the machines that the plan needs.
    forecast: Forecast = attrs.field(factory=Forecast)
    # What rules out keeping Ray's state, and was known only once an image or a node was asked.
    state_lost: Change | None = None
    # The cluster's other side, if it has anything. Its specs have no local files.
    other: Snapshot | None = None
    # Names for further workers, for which a pool has free hosts. Asked only before a handover.
    spare_machines: tuple[str, ...] = ()
    # The head's Serve and its front door; None if there is none, or the config has no `serve`.
    serve: ServeState | None = None
    door: DoorState | None = None

    def with_files(self, files: LocalFiles) -> Snapshot:
        """Specs have no mounts until the local files have been read."""
        layout = self.layout.with_files(self._without_strangers(files))
        specs = {name: layout.spec(name, spec.login) for name, spec in self.specs.items()}
        return attrs.evolve(self, layout=layout, specs=specs)

    def _without_strangers(self, files: LocalFiles) -> LocalFiles:
        """Other files at a path that meant another machine must not replace the cluster's."""
        trees, token = dict(files.trees), files.token
        for key in files.borrowed:
            tree, name = trees[key], ".".join(map(str, key))
            if not (tree.lacking or self.has_mounted(str(key[-1]), tree.digest)):
                source = files.sources[name]
                trees[key] = self.stand_in(str(key[-1]), source, name)
            token = self.kept_token() if files.sources[name].has_token else token
        return attrs.evolve(files, trees=trees, token=token)

    def stand_in(self, target: str, source: Source, key: str) -> Tree:
        """For a source that the caller lacks. A watch may have sent newer files than `up` did."""
        records = (state.record for state in self.states.values() if state.record)
        sent = [record.mounts[target] for record in records if target in record.mounts]
        digest = sent[0] if sent and source.digest not in sent else source.digest
        return Tree(Path(source.path), source.is_dir, digest, lacking=key)

    def has_mounted(self, target: str, digest: str) -> bool:
        """Whether that is what a node was last sent."""
        records = (state.record for state in self.states.values() if state.record)
        return any(record.mounts.get(target) == digest for record in records)

    @property
    def moved_head(self) -> str:
        """Says where the head is, if the config names another host for it."""
        ours, roster = self.layout.head, self.roster
        state = self.states.get(ours)
        if roster is None or roster.head == ours or (state and state.head):
            return ""
        return where_head_is(self.layout, roster)

    @functools.cached_property
    def members(self) -> frozenset[str]:
        return frozenset(each.name for each in self.roster.members) if self.roster else frozenset()

    @functools.cached_property
    def cordoned(self) -> frozenset[str]:
        """A host that has left the config, or has become the head, is no longer cordoned."""
        return frozenset(filter(self.layout.group_of, self.roster.cordoned if self.roster else ()))

    @functools.cached_property
    def ended(self) -> str:
        """When and why the cluster ended itself. Workers tell only of a head that is gone."""
        head = self.states.get(self.layout.head)
        if head is None or head.ended or not head.lacks_machine:
            return head.ended if head else ""
        return next((state.ended for state in self.states.values() if state.ended), "")

    @functools.cached_property
    def why_down(self) -> str:
        """Why nothing but `up` may start a node; empty if the cluster is meant to run."""
        leases = {name: state.lease for name, state in self.states.items() if state.lease}
        why = next((each.ended for each in leases.values() if each.ended), "")
        # That is what a `down` leaves which could not reach a machine, nor end it from outside.
        is_left = any(each.usable and not each.disposable for each in leases.values())
        if is_left and (head := leases.get(self.layout.head)) and not head.id:
            why = why or "its head's machine was given back"
        if self.roster and self.roster.down:
            why = TAKEN_DOWN
        return self.ended or (why and f"the cluster is down, as {why}")

    @functools.cached_property
    def has_things(self) -> bool:
        return any(state.has_own_things for state in self.states.values())

    @property
    def handover(self) -> Handover | None:
        return self.roster.handover if self.roster else None

    @functools.cached_property
    def elsewhere(self) -> frozenset[str]:
        """The workers that run for the other side. Only a handover moves them."""
        states = self.other.states if self.other and self.handover else {}
        found = (name for name, state in states.items() if state.is_in_service)
        return frozenset(found) - {self.layout.head}

    def side_of(self, name: str) -> Snapshot:
        """The side that a node runs for."""
        return self.other if self.other and name in self.elsewhere else self

    def twin(self, name: str) -> NodeState | None:
        """The node's other side."""
        return self.other.states.get(name) if self.other else None

    def awaits_health(self, name: str) -> bool:
        """Whether a rollout changed the node, and ended before the cluster was healthy again."""
        record = self.states[name].record
        return record is not None and record.awaited_replicas is not None

    def was_drained(self, name: str) -> bool:
        """Whether Ray's latest start on the node was drained."""
        record = self.states[name].record
        return bool(record and record.drain_reason)

    def is_draining(self, name: str) -> bool:
        return self.is_running(name) and self.was_drained(name)

    def is_held(self, name: str) -> bool:
        """Whether a drain has halted there, and the node's work is known to go on."""
        return self.is_draining(name) and any(each.node == name for each in self.work or ())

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

    def node(self, name: str, head: Head | None = None) -> Node:
        return Node(self.specs[name], self.states[name], head or Head())

    @functools.cached_property
    def gcs_node(self) -> Node | None:
        """Where the cluster's GCS runs, which need not be where the config wants the head.

        Jobs live on for as long as it does, even if that node's raylet has died.
        """
        names = dict.fromkeys((self.layout.head, *self.states))
        found = [
            self.node(name, state.head)
            for name in names
            if (state := self.states.get(name)) and state.head and not self.is_foreign(name)
        ]
        node = max(found, key=lambda node: node.state.raylet is not None, default=None)
        if node and node.state.damaged and node.head.token is None:
            # The token went with the head's folder, but the workers have it too.
            return attrs.evolve(node, head=attrs.evolve(node.head, token=self.kept_token()))
        return node

    def running_head(self) -> Node | None:
        """The node of the GCS, if its raylet runs too."""
        node = self.gcs_node
        return node if node and node.state.raylet else None

    def kept_token(self) -> str | None:
        """The token that the cluster's nodes have on disk, the head's first."""
        names = (name for name in (self.layout.head, *self.states) if name in self.states)
        tokens = (self.states[name].token for name in names if not self.is_foreign(name))
        return next(filter(None, tokens), self.other.kept_token() if self.other else None)

    def why_work_is_unknown(self) -> str:
        """Empty if the cluster's work has been listed, or if it can have none."""
        gcs = self.gcs_node
        if gcs is None or self.work is not None:
            return ""
        if gcs.state.record and gcs.state.record.is_half_started:
            return ""
        if gcs.head.without_dashboard:
            return "Ray runs without its dashboard"
        return self.dashboard_error or "the dashboard is not running"

    def awaits_dead_head(self) -> bool:
        """Whether workers, with their actors, wait for a dead head that has kept Ray's state."""
        head = self.states.get(self.layout.head)
        if self.gcs_node or not (head and head.record and "persist_head" in head.record.fields):
            return False
        hidden = head.container is not None and not head.container.running
        has_store = hidden or head.record.gcs_epoch in head.stores
        return has_store and any(state.raylet for state in self.states.values())

    def head_facts(self) -> Head:
        """What can be said of the head to a command, whether or not it runs."""
        running = self.running_head()
        if running is not None:
            return running.head
        state = self.states.get(self.layout.head, NodeState())
        return Head(ip=state.address, token=state.token)


def where_head_is(layout: Layout, roster: Roster) -> str:
    return (
        f"the head of cluster {layout.config.cluster_name} is {roster.head}, and this config"
        f" names {layout.head}; Cluster.attach({roster.head!r}) gives the present config"
    )
