"""A cluster has one head: when another may still run, and what stopping a second one ends."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.model.plan import Conflict
from raycluster_sdk.updater.decide.risk import guarding
from raycluster_sdk.updater.decide.snapshot import Snapshot

if TYPE_CHECKING:
    from raycluster_sdk.updater.decide.diff import Diff


def silent_head(snapshot: Snapshot) -> UnreachableError | None:
    """Why the config's head must not take over: the host that it moves from does not answer."""
    roster, head = snapshot.roster, snapshot.layout.head
    if roster is None:
        return None
    earlier = () if snapshot.states[head].head else roster.former_heads
    for name in (roster.head, *earlier):
        if name in snapshot.unreachable and name in snapshot.members:
            error = snapshot.unreachable[name]
            reason = error.reason if isinstance(error, UnreachableError) else str(error)
            return UnreachableError(
                name,
                f"{reason.rstrip('.')}. The cluster's head may still run there, so none is started"
                f" on {head}. If that host is gone for good, take it out of the config and call"
                f" forget({name!r})",
            )
    return None


def other_heads(snapshot: Snapshot) -> list[str]:
    """The nodes that run a GCS of the cluster, and are not the config's head."""
    return [
        name
        for name, state in snapshot.states.items()
        if state.head and name != snapshot.layout.head and not snapshot.is_foreign(name)
    ]


def guarding_other_heads(diff: Diff, views: Mapping[str, Snapshot]) -> Diff:
    """Only `force` ends their work. `views` are snapshots of each by itself, with its work."""
    plan = diff.plan
    for name, view in views.items():
        work = tuple(attrs.evolve(each, node=name) for each in guarding(view.work or ()))
        if unknown := view.why_work_is_unknown():
            message = f"it runs a second head, whose work cannot be listed: {diff.redact(unknown)}"
        elif work:
            message = f"it runs a second head, which has work: {work[0]}"
        else:
            continue
        plan = attrs.evolve(
            plan,
            at_risk=tuple(dict.fromkeys((*plan.at_risk, *work))),
            killed_jobs=(*plan.killed_jobs, *work),
            conflicts=(*plan.conflicts, Conflict(name, message, True)),
        )
    return attrs.evolve(diff, plan=plan)
