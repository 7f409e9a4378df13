"""The policy that `Cluster.autoscale` uses unless it is given another."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from raycluster_sdk.autoscale.packing import Packing, Shape, Slot, how_many, shape_of, tally
from raycluster_sdk.autoscale.view import Decision, NodeView, View
from raycluster_sdk.model.ray_api import Resources

# As in Ray's launcher, `upscaling_speed` never holds a group to fewer new workers than this.
_SMALLEST_STEP = 5


def default_policy(view: View) -> Decision:
    """Add the workers that waiting work needs, and release those that have long been idle.

    Args:
        view: The cluster and its demand.

    Returns:
        The counts, the workers to release, and the demand that no group can meet.
    """
    fit = _Fit(view)
    spare = {name: fit.spare(name) for name in view.groups}
    if any(spare.values()):
        # Where hosts differ in size, one that is released might be started again at once.
        wanted_again = _Fit(_without(view, spare)).added
        spare = {name: [] if wanted_again[name] else nodes for name, nodes in spare.items()}
    counts = {}
    for name, group in view.groups.items():
        step = max(_SMALLEST_STEP, fit.promised[name], view.upscaling_speed * group.running)
        counts[name] = group.running + math.ceil(min(fit.added[name], step)) - len(spare[name])
    return Decision(
        counts,
        release=tuple(node for nodes in spare.values() for node in nodes),
        unmet=tuple(map(dict, dict.fromkeys(fit.unmet))),
    )


def idleness(node: NodeView) -> float:
    return -1 if node.idle_s is None else node.idle_s


class _Fit:
    """Where all the demand would go."""

    def __init__(self, view: View) -> None:
        self._view = view
        # Demand goes to busy nodes first, which leaves the longest idle free to go.
        self._nodes = sorted(view.nodes, key=lambda node: (node.group is not None, idleness(node)))
        self._empty = [Slot(node.name, node.group, node.resources) for node in self._nodes]
        for name, group in view.groups.items():
            self._empty += [Slot(None, name, group.resources)] * (group.min_workers - group.running)

        # A request is for a size, so it counts resources that are in use.
        reserved = Packing(view.groups, list(self._empty))
        self.unmet = reserved.place(view.requested)
        self.promised = reserved.added()

        waiting = Packing(view.groups, [Slot(n.name, n.group, _free(n)) for n in self._nodes])
        for name, group in view.groups.items():
            waiting.slots += [Slot(None, name, group.resources)] * self.promised[name]
        self._queued: list[Shape] = []
        self._place_waiting(waiting)
        self.added = waiting.added()
        self._needed = {slot.name for slot in (*reserved.slots, *waiting.slots) if slot.taken}

    def spare(self, name: str) -> list[str]:
        """The workers that the group can do without, the longest idle first."""
        group = self._view.groups[name]
        if self.added[name] or any(how_many(shape, group.resources, 1) for shape in self._queued):
            return []
        idle = [
            node.name
            for node in reversed(self._nodes)
            if node.group == name
            and node.name not in self._needed
            and idleness(node) >= self._view.idle_timeout_s
        ]
        return idle[: max(0, group.running - group.min_workers)]

    def _place_waiting(self, packing: Packing) -> None:
        refused = set()
        for strategy, bundles in self._view.placement_groups:
            kind = strategy, tuple(tally(bundles))
            if kind not in refused and not packing.place_together(strategy, bundles):
                refused.add(kind)
                self._set_aside(strategy, bundles)
        for shape in packing.place(self._view.pending):
            self._set_aside("PACK", [dict(shape)])

    def _set_aside(self, strategy: str, bundles: Sequence[Resources]) -> None:
        """What an empty cluster could hold only has to wait its turn."""
        possible = Packing(self._view.groups, list(self._empty)).place_together(strategy, bundles)
        (self._queued if possible else self.unmet).extend(dict.fromkeys(map(shape_of, bundles)))


def _without(view: View, spare: dict[str, list[str]]) -> View:
    gone = {node for nodes in spare.values() for node in nodes}
    groups = {
        name: attrs.evolve(group, running=group.running - len(spare[name]))
        for name, group in view.groups.items()
    }
    return attrs.evolve(view, groups=groups, nodes=[n for n in view.nodes if n.name not in gone])


def _free(node: NodeView) -> Resources:
    return {name: amount - node.used.get(name, 0) for name, amount in node.resources.items()}
