"""Which of the running work guards the head, and which a plan puts at risk."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from raycluster_sdk.model.ray_api import Work

if TYPE_CHECKING:
    from raycluster_sdk.updater.decide.snapshot import Snapshot


def guarding(work: Iterable[Work]) -> tuple[Work, ...]:
    """The work that guards the head. A cluster without any is idle.

    That is submitted jobs, connected drivers, Serve applications with their replicas, and the
    actors that no job stands for. All other work belongs to one of those, and ends with it.
    """
    return tuple(
        each
        for each in work
        if not each.internal
        if each.kind in ("job", "application")
        or (each.kind == "actor" and (each.detached or each.job is None))
    )


def work_at_risk(
    snapshot: Snapshot, stopped: Collection[str], *, ends_all: bool
) -> tuple[tuple[Work, ...], tuple[Work, ...]]:
    """All that is at risk, and the guarding work that ends with the head, which has no drain."""
    work, head = snapshot.work or (), snapshot.layout.head
    if ends_all:
        return tuple(each for each in work if each.kind != "task"), guarding(work)
    # Serve outlives a head that keeps its state, apart from the replicas there.
    work = tuple(each for each in work if each.kind != "application")
    # A job with tasks on a node is at risk there, wherever its driver runs.
    owners = {each.job for each in work if each.kind == "task" and each.node in stopped}
    at_risk = tuple(
        each
        for each in work
        if each.kind != "task"
        if (each.node or head) in stopped
        or (each.kind == "job" and (None in owners or each.id in owners))
    )
    on_head = {each for each in work if head in stopped and (each.node or head) == head}
    users = {each.job for each in on_head if not each.detached}
    killed = tuple(x for x in guarding(work) if x in on_head or (x.kind == "job" and x.id in users))
    return tuple(dict.fromkeys((*at_risk, *killed))), killed
