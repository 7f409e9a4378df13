"""Fitting shapes onto nodes, and adding nodes for those that do not fit."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

import attrs

from raycluster_sdk.autoscale.view import GroupView
from raycluster_sdk.model.ray_api import Resources

Shape = tuple[tuple[str, float], ...]
# Every node has these, so they are no reason to spare it.
_COMMON = frozenset(("CPU", "memory", "object_store_memory"))
# Below Ray's own precision, and above the error of adding up fractions.
_SLACK = 1e-6


def shape_of(resources: Resources) -> Shape:
    return tuple(sorted((name, amount) for name, amount in resources.items() if amount > 0))


def tally(shapes: Iterable[Resources]) -> list[tuple[Shape, int]]:
    """Each shape with its count, those that are hardest to place first."""

    def difficulty(item: tuple[Shape, int]) -> tuple[float, ...]:
        needs = dict(item[0])
        return len(needs.keys() - _COMMON), needs.get("GPU", 0), needs.get("CPU", 0), len(needs)

    return sorted(collections.Counter(map(shape_of, shapes)).items(), key=difficulty, reverse=True)


def how_many(shape: Shape, room: Resources, most: int) -> int:
    fits = min(((room.get(name, 0) + _SLACK) / amount for name, amount in shape), default=most)
    return max(0, int(min(fits, most)))


@attrs.frozen
class Slot:
    """The room on a node. One that is yet to be started has no name."""

    name: str | None
    group: str | None
    room: Resources
    taken: bool = False


@attrs.define
class Packing:
    """First fit, so the order of the slots says which nodes to rely on."""

    groups: Mapping[str, GroupView]
    slots: list[Slot]

    def added(self) -> collections.Counter[str | None]:
        return collections.Counter(slot.group for slot in self.slots if slot.name is None)

    def place(self, shapes: Iterable[Resources]) -> list[Shape]:
        """Place as many as can be, and return the kinds of which some are left."""
        return [shape for shape, count in tally(shapes) if self._place(shape, count, None)]

    def place_together(self, strategy: str, bundles: Sequence[Resources]) -> bool:
        """Place all of a placement group, or none of it."""
        if strategy == "STRICT_PACK":
            names = {name for bundle in bundles for name in bundle}
            bundles = [{name: sum(each.get(name, 0) for each in bundles) for name in names}]
        apart: set[int] | None = set() if strategy == "STRICT_SPREAD" else None
        before = list(self.slots)
        if any(self._place(shape, count, apart) for shape, count in tally(bundles)):
            self.slots = before
            return False
        return True

    def _place(self, shape: Shape, left: int, apart: set[int] | None) -> int:
        """With `apart`, each goes to a slot that is not in it yet. Returns how many are left."""
        index, added = 0, self.added()
        while left:
            most = left if apart is None else 1
            if index == len(self.slots):
                group = self._best_group(shape, most, added)
                if group is None:
                    break
                added[group] += 1
                self.slots.append(Slot(None, group, self.groups[group].resources))
            slot = self.slots[index]
            if index not in (apart or ()) and (count := how_many(shape, slot.room, most)):
                rest = {name: slot.room.get(name, 0) - count * amount for name, amount in shape}
                self.slots[index] = Slot(slot.name, slot.group, {**slot.room, **rest}, taken=True)
                left -= count
                if apart is not None:
                    apart.add(index)
            index += 1
        return left

    def _best_group(
        self, shape: Shape, count: int, added: collections.Counter[str | None]
    ) -> str | None:
        needed = dict(shape).keys()

        def cost(name: str) -> tuple[float, ...]:
            size = self.groups[name].resources
            guessed = {each for each in needed if size.get(each) == math.inf}
            unneeded = size.keys() - needed - _COMMON
            return (
                len(guessed - _COMMON),
                sum(0 < size[each] < math.inf for each in unneeded),
                len(guessed),
                -how_many(shape, size, count),
                size.get("CPU", 0),
            )

        able = [
            name
            for name, group in self.groups.items()
            if group.running + added[name] < group.max_workers
            and how_many(shape, group.resources, 1)
        ]
        return min(able, key=cost, default=None)
