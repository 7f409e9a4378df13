"""Which build of an image a node runs, last ran well, and goes back to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.fields import recorded_image
from raycluster_sdk.updater.decide.intent import Images
from raycluster_sdk.updater.decide.snapshot import Snapshot


def builds_in_use(snapshot: Snapshot, states: Mapping[str, NodeState]) -> Images:
    """The name and id of each node's image, where it has been fully set up."""
    return {
        name: (recorded_image(snapshot.specs[name], state) or image_id, image_id)
        for name, state in states.items()
        if state.container and state.record
        if Step.START not in state.record.pending and "image" in state.record.fields
        for image_id in [state.container.image_id]
    }


def builds_to_mend_with(snapshot: Snapshot, names: Iterable[str]) -> Images:
    """A name that points at a new build is a change, and no drift."""
    return {
        name: (image, build)
        for name in names
        if (image := snapshot.specs[name].settings.image)
        if (build := _last_good(snapshot, name, image))
    }


def _last_good(snapshot: Snapshot, name: str, image: str) -> str | None:
    state = snapshot.states[name]
    record, container = state.record, state.container
    if state.lease and (state.lacks_machine or state.lease.expiring):
        # A build is known by its id only on the engines that have it.
        return None
    is_set_up = record and container and container.id == record.container_id
    if record and container and is_set_up and Step.START not in record.pending:
        return container.image_id
    ran = record.build if record and not snapshot.awaits_health(name) else None
    settled = snapshot.roster.builds.get(name) if snapshot.roster else None
    known = (each[1] for each in (ran, settled) if each and each[0] == image)
    return next(known, container.image_id if container else None)
