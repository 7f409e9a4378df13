"""Going back to the images that ran before a failed change."""

from __future__ import annotations

from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.intent import Converge, Rollback
from raycluster_sdk.updater.execute.apply import Apply


def rollback_intent(attempt: Apply, diff: Diff) -> Rollback | None:
    """None unless a node failed after it was stopped for a new image.

    The roster says what to go back to, so the change may have been begun by an earlier call.
    """
    snapshot, before = diff.snapshot, attempt.roster.builds
    if not (snapshot.layout.config.update.rollback and isinstance(diff.intent, Converge)):
        return None
    wanted = [name for name in diff.selection.wanted if name in before and name in snapshot.states]
    runs = {name: run for name in wanted if (run := attempt.runs.get(name)) and run.touched}

    def had_moved(name: str) -> bool:
        state = snapshot.states[name]
        if state.container is None:
            return (
                state.record is not None and snapshot.specs[name].settings.image != before[name][0]
            )
        return state.container.image_id != before[name][1]

    moved = set(filter(had_moved, wanted))
    moved.update(
        name
        for name, run in runs.items()
        if any(reason.field in ("image", "image_id") for reason in run.action.reasons)
    )
    if moved.intersection(runs).isdisjoint(attempt.failed):
        return None
    return Rollback(nodes=frozenset({*moved, *runs}), images={x: before[x] for x in wanted})
