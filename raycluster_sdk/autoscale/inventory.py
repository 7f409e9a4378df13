"""Which of Ray's nodes are which workers."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from raycluster_sdk.config.hosts import written_counts
from raycluster_sdk.config.limits import MAX_WORKERS
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig
from raycluster_sdk.errors import ConfigError, Problem
from raycluster_sdk.model.ray_api import RayNode
from raycluster_sdk.model.spec import Settings
from raycluster_sdk.model.status import NodeCondition
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.decide.status import status_of


@attrs.define(kw_only=True)
class Group:
    name: str
    least: int
    most: int
    settings: Settings
    # Its hosts; None where nodes are counted.
    pool: list[str] | None
    # Workers that are cordoned, or drained and still busy, take up part of the count. The other
    # fields leave them out.
    unavailable: int = 0
    # The count that the cluster remembers.
    target: int = 0
    running: dict[str, RayNode] = attrs.field(factory=dict)
    # Nodes that Ray does not list: those within the target, and those still to be cleaned.
    missing: set[str] = attrs.field(factory=set)
    leftover: set[str] = attrs.field(factory=set)


@attrs.frozen(kw_only=True)
class WorkerInventory:
    config: ClusterConfig
    alive: Mapping[str, RayNode]
    # By Ray's id.
    names: Mapping[str, str]
    groups: Mapping[str, Group]
    # Workers that ran at the last inventory, and that nobody is stopping on purpose.
    died: tuple[str, ...]


def groups_of(layout: Layout) -> dict[str, Group]:
    """The groups to scale. A default group that the config passes over is not one of them."""
    groups, problems = {}, []
    for name, (least, most) in layout.bounds.items():
        pool = None if layout.counted else layout.pools[name]
        if most is None:
            unused = written_counts(layout.config)[name] == (None, None) and len(layout.bounds) > 1
            if name != DEFAULT_GROUP or not unused or layout.initial_counts[name]:
                path = "" if name == DEFAULT_GROUP else f"worker_groups.{name}."
                message = "must be set to autoscale, or the group could grow without end"
                problems.append(Problem(message, f"{path}max_workers"))
        elif most:
            settings = layout.spec(pool[0] if pool else f"{name}-0").settings
            most = min(most, MAX_WORKERS)
            groups[name] = Group(name=name, least=least, most=most, settings=settings, pool=pool)
    if problems:
        raise ConfigError(problems)
    return groups


def _leave_out(group: Group, name: str, *, is_member: bool) -> None:
    if is_member and group.most:
        group.unavailable += 1
        group.least, group.most = max(0, group.least - 1), group.most - 1
    if group.pool is not None:
        group.pool = [each for each in group.pool if each != name]
        group.most = min(group.most, len(group.pool))


def take_inventory(snapshot: Snapshot, last: WorkerInventory | None) -> WorkerInventory:
    layout, status = snapshot.layout, status_of(snapshot)
    alive, groups = snapshot.alive or {}, groups_of(layout)
    old_ids = {name: node_id for node_id, name in last.names.items()} if last else {}
    names, died = {}, []
    for node in status.nodes:
        # A worker goes on working while our link to it is down.
        cut_off = node.state is NodeCondition.UNREACHABLE
        listed = alive.get((old_ids.get(node.name) if cut_off else node.node_id) or "")
        if listed:
            names[listed.node_id] = node.name
        group = groups.get(layout.group_of(node.name) or "")
        if group is None:
            continue
        if node.name in snapshot.cordoned or snapshot.is_held(node.name):
            _leave_out(group, node.name, is_member=node.name in snapshot.members)
            continue
        group.target += node.wanted
        if listed:
            group.running[node.name] = listed
        elif not node.wanted:
            group.leftover.add(node.name)
        else:
            group.missing.add(node.name)
            stopped = node.state is NodeCondition.STOPPED and not snapshot.was_drained(node.name)
            if node.name in old_ids and (cut_off or stopped):
                died.append(node.name)
    return WorkerInventory(
        config=layout.config, alive=alive, names=names, groups=groups, died=tuple(died)
    )
