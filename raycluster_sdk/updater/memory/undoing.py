"""Telling in a plan whose later change it takes back."""

from __future__ import annotations

import contextlib

import attrs

from raycluster_sdk.concurrency import compute
from raycluster_sdk.errors import RayClusterError, some
from raycluster_sdk.model.history import undone
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.runners.platform import caller_name
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.edits import edits_of
from raycluster_sdk.updater.decide.intent import Converge
from raycluster_sdk.updater.memory.keepers import read_history


async def with_undone(provider: Provider, diff: Diff) -> Diff:
    """The history is read only if somebody else has changed the cluster."""
    roster, user, plan = diff.snapshot.roster, caller_name(), diff.plan
    if not (plan and roster and set(roster.users) - {user} and isinstance(diff.intent, Converge)):
        return diff
    notes = []
    with contextlib.suppress(RayClusterError):
        if edits := await compute(len(plan.actions), edits_of, diff):
            history = await read_history(provider, diff.snapshot)
            notes = [
                f"this undoes the change to {some(keys)} that {made.user} made with"
                f" {made.operation} at {made.entry.time:%Y-%m-%d %H:%M:%S} UTC"
                for made, keys in undone(edits, history, user).items()
            ]
    return attrs.evolve(diff, plan=attrs.evolve(plan, notes=(*notes, *plan.notes)))
