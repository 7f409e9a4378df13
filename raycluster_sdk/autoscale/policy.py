"""The policy that `Cluster.autoscale` uses unless it is given another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from raycluster_sdk.autoscale.packing import Packing, Shape, Slot, how_many, shape_of, tally
from raycluster_sdk.autoscale.view import Decision, NodeView, View
from raycluster_sdk.model.ray_api import Resources

# As in Ray's launcher, `upscaling_speed` never holds a group to fewer new workers than this.
_SMALLEST_STEP = 5


def default_policy(view: View) -> Decision:
    """Add the workers that waiting work needs, and release those that have long been idle."""
    # Demand goes to busy nodes first, which leaves the longest idle free to go.
    nodes = sorted(view.nodes, key=lambda node: (node.group is not None, idleness(node)))
    whole = [Slot(node.name, node.group, node.resources) for node in nodes]
    for name, group in view.groups.items():
        whole += [Slot(None, name, group.resources)] * (group.min_workers - group.running)

    # A request is for a size, so it counts resources that are in use.
    reserved = Packing(view.groups, list(whole))
    unmet = reserved.place(view.requested)

    free = [Slot(node.name, node.group, _free(node)) for node in nodes]
    promised = reserved.added()
    for name, group in view.groups.items():
        free += [Slot(None, name, group.resources)] * promised[name]
    waiting = Packing(view.groups, free)
    queued, impossible = _place_waiting(view, waiting, whole)
    unmet += impossible

    needed = {slot.name for slot in (*reserved.slots, *waiting.slots) if slot.taken}
    added, counts, release = waiting.added(), {}, list[str]()
    for name, group in view.groups.items():
        step = max(_SMALLEST_STEP, promised[name], view.upscaling_speed * group.running)
        counts[name] = group.running + math.ceil(min(added[name], step))
        # A worker that is released while its group could help would be started again at once.
        if added[name] or any(how_many(shape, group.resources, 1) for shape in queued):
            continue
        spare = [
            node.name
            for node in reversed(nodes)
            if node.group == name
            and node.name not in needed
            and idleness(node) >= view.idle_timeout_s
        ][: max(0, group.running - group.min_workers)]
        counts[name] -= len(spare)
        release += spare
    return Decision(counts, release=tuple(release), unmet=tuple(map(dict, dict.fromkeys(unmet))))


def idleness(node: NodeView) -> float:
    return -1 if node.idle_s is None else node.idle_s


def _place_waiting(
    view: View, packing: Packing, whole: list[Slot]
) -> tuple[list[Shape], list[Shape]]:
    """The shapes that must wait their turn, and those that an empty cluster could not hold."""
    queued: list[Shape] = []
    impossible: list[Shape] = []

    def set_aside(strategy: str, bundles: Sequence[Resources]) -> None:
        possible = Packing(view.groups, list(whole)).place_together(strategy, bundles)
        (queued if possible else impossible).extend(_kinds(bundles))

    refused = set()
    for strategy, bundles in view.placement_groups:
        kind = strategy, tuple(tally(bundles))
        if kind not in refused and not packing.place_together(strategy, bundles):
            refused.add(kind)
            set_aside(strategy, bundles)
    for shape in packing.place(view.pending):
        set_aside("PACK", [dict(shape)])
    return queued, impossible


def _kinds(shapes: Iterable[Resources]) -> Iterable[Shape]:
    return dict.fromkeys(map(shape_of, shapes))


def _free(node: NodeView) -> Resources:
    return {name: amount - node.used.get(name, 0) for name, amount in node.resources.items()}
