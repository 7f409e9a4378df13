"""Going back to the images that ran before a failed change."""

from __future__ import annotations

from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.fields import recorded_image
from raycluster_sdk.updater.decide.intent import Images, Rollback
from raycluster_sdk.updater.execute.apply import Apply


def images_in_use(diff: Diff) -> Images:
    """The name and id of each wanted node's image, where it has been fully set up."""
    specs, states = diff.snapshot.specs, diff.snapshot.states
    return {
        name: (recorded_image(specs[name], state) or image_id, image_id)
        for name in diff.selection.wanted
        if (state := states.get(name)) and state.container and state.record
        if Step.START not in state.record.pending and "image" in state.record.fields
        for image_id in [state.container.image_id]
    }


def rollback_intent(attempt: Apply, before: Images) -> Rollback | None:
    """None unless a node failed after it was stopped for a new image."""
    changed = {name: run for name, run in attempt.runs.items() if run.touched and name in before}
    if not any(
        name in attempt.failed and reason.field in ("image", "image_id")
        for name, run in changed.items()
        for reason in run.action.reasons
    ):
        return None
    return Rollback(nodes=frozenset(changed), images=before)
