"""From a policy's decision to calls of `scale`, going round hosts that have failed."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import attrs

from raycluster_sdk.autoscale.backoff import Backoff
from raycluster_sdk.autoscale.inventory import Group, WorkerInventory
from raycluster_sdk.autoscale.policy import idleness
from raycluster_sdk.autoscale.view import Decision, View
from raycluster_sdk.errors import ApplyError, ConflictError, RayClusterError


@attrs.frozen
class Move:
    group: Group
    count: int
    release: frozenset[str]

    def running_after(self, succeeded: Collection[str]) -> int:
        """For a move that was made only in part."""
        return len({*self.group.running, *succeeded} - self.release.intersection(succeeded))


class Mover:
    def __init__(self, backoff: Backoff, first_pause: float) -> None:
        self._backoff = backoff
        self._first_pause = first_pause

    def pause(self, name: str) -> bool:
        """Tell whether that begins a new pause."""
        return self._backoff.add(name, self._first_pause)

    def ceiling(self, group: Group) -> int:
        """The most workers that the group can have for now."""
        if self._backoff.holds(_whole(group)) or (
            # Counted nodes share one engine, so the next would fare no better.
            group.pool is None and any(map(self._backoff.holds, group.missing | group.leftover))
        ):
            return min(len(group.running), group.most)
        if group.pool is None:
            return group.most
        usable = sum(name in group.running or not self._backoff.holds(name) for name in group.pool)
        return min(usable, group.most)

    def next_move(self, inventory: WorkerInventory, view: View, decision: Decision) -> Move | None:
        """One at a time, since a move outlasts the report that it rests on. Growth goes first."""
        moves = [
            move
            for group in inventory.groups.values()
            if not self._backoff.holds(_whole(group))
            and (move := self._move(group, view, decision))
        ]
        return max(moves, key=lambda move: move.count - len(move.group.running), default=None)

    def blame(self, move: Move, error: RayClusterError) -> None:
        """Pause the nodes at fault or, where that would not change the next try, the group."""
        group = move.group
        if isinstance(error, ApplyError):
            named, stuck = set(error.failed), bool(error.skipped)
        else:
            named, stuck = set(error.nodes if isinstance(error, ConflictError) else ()), True
        ours = {
            name
            for name in named
            if (name.rpartition("-")[0] == group.name if group.pool is None else name in group.pool)
        }
        newly = {name for name in ours if self.pause(name)}
        # Counted nodes that failed to start are cleaned away, and their pause with them.
        if not ours or (stuck and not newly) or (group.pool is None and newly - move.release):
            self.pause(_whole(group))

    def _move(self, group: Group, view: View, decision: Decision) -> Move | None:
        bounds, running = view.groups[group.name], len(group.running)
        count = decision.counts.get(group.name, running)
        count = max(bounds.min_workers, min(count, bounds.max_workers))
        workers = sorted(
            (node for node in view.nodes if node.group == group.name),
            key=lambda node: (node.name in decision.release, idleness(node)),
        )
        leaving = [node.name for node in workers[count:] if not self._backoff.holds(node.name)]
        if count < running:
            count = running - len(leaving)
        target = min(max(count, group.least), group.most)
        untidy = not all(map(self._backoff.holds, group.leftover))
        if count == running and target == group.target and not untidy:
            return None
        return Move(group, target, frozenset((*leaving, *self._to_avoid(group, target))))

    def _to_avoid(self, group: Group, count: int) -> list[str]:
        """Doubtful nodes, as far as the group can do without them. The latest to fail go first."""
        broken = group.missing | group.leftover
        doubtful = [
            name
            for name in group.pool or sorted(broken)
            if name not in group.running and (name in broken or self._backoff.end(name) > -math.inf)
        ]
        known = len(group.pool or (*group.running, *broken))
        return sorted(doubtful, key=self._backoff.end, reverse=True)[: max(0, known - count)]


def _whole(group: Group) -> str:
    """Its name in the back-off, which no node can have."""
    return f"group {group.name}"


def check_decision(decision: object, groups: Collection[str]) -> Decision:
    if not isinstance(decision, Decision) or not isinstance(decision.counts, Mapping):
        raise TypeError(f"it must return a Decision with a count for each group, not {decision!r}")
    for name, count in decision.counts.items():
        if name not in groups:
            raise ValueError(f"there is no group {name!r} to scale; there is {', '.join(groups)}")
        if type(count) is not int:
            raise TypeError(f"the count for {name} must be a whole number, not {count!r}")
    if isinstance(decision.release, str):
        raise TypeError(f"release must be a list of names, not {decision.release!r}")
    return decision
