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

    def has_moved(name: str) -> bool:
        state, (image, build) = snapshot.states[name], before[name]
        if name in runs:
            # The build that it was to get, even if it never came to that.
            coming = snapshot.specs[name].settings.image, state.image_id or build
            if coming != (image, build):
                return True
        return state.container is not None and state.container.image_id != build

    moved = set(filter(has_moved, wanted))
    if moved.intersection(runs).isdisjoint(attempt.failed):
        return None
    return Rollback(nodes=frozenset({*moved, *runs}), images={x: before[x] for x in wanted})
