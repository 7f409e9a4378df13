"""Which workers a rollout changes together."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from raycluster_sdk.updater.decide.snapshot import Snapshot


def bound_together(snapshot: Snapshot, names: Sequence[str]) -> list[list[str]]:
    """The sets of these workers that placement groups bind, each in the order of `names`.

    Losing any one worker breaks a group's run. But no set takes all the replicas of a Serve
    deployment that smaller batches would keep serving.
    """
    replicas: dict[object, set[str | None]] = collections.defaultdict(set)
    for work in snapshot.work or ():
        if work.application and work.node:
            replicas[work.application, work.class_name].add(work.node)
    sets = {name: frozenset([name]) for name in names}
    held: set[str] = set()
    for group in snapshot.placement_groups:
        parts = {sets[name] for name in group if name in sets}
        whole = frozenset[str]().union(*parts)
        if not any(
            nodes <= whole and not any(nodes <= part for part in parts)
            for nodes in replicas.values()
        ):
            sets |= dict.fromkeys(whole, whole)
            held |= whole
    found: dict[frozenset[str], list[str]] = {}
    for name in filter(held.__contains__, names):
        found.setdefault(sets[name], []).append(name)
    return list(found.values())


def batches(
    names: Sequence[str], bound: Sequence[Sequence[str]], size: int, first: Collection[str] = ()
) -> list[list[str]]:
    """`names` in batches of `size`, or larger to keep a `bound` set whole.

    Those sets go last, so that a run which is moved lands on workers that are done. Only the
    workers that must go `first` take theirs along.
    """
    set_of = {name: tuple(each) for each in bound for name in each}
    units = list(dict.fromkeys(set_of.get(name, (name,)) for name in names))
    units.sort(key=lambda unit: 0 if any(x in first for x in unit) else 1 + (unit[0] in set_of))
    found: list[list[str]] = []
    for unit in units:
        if found and len(found[-1]) + len(unit) <= size:
            found[-1] += unit
        else:
            found.append(list(unit))
    return found
