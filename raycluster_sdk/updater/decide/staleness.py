"""Telling whether a plan that was made earlier still holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import attrs

from raycluster_sdk.config.model import UpdateConfig
from raycluster_sdk.errors import StalePlanError
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.plan import Deletion, Plan
from raycluster_sdk.model.record import Fields
from raycluster_sdk.updater.decide.snapshot import Snapshot

# Plans of the first release lack this key of the basis, and list no deletions.
_LISTS_DELETIONS = "the list of deletions"


def basis(snapshot: Snapshot, fields: Mapping[str, Fields], names: Iterable[str]) -> dict[str, str]:
    """Digests of the wanted `fields`, the local files and the named nodes."""
    layout = snapshot.layout
    seen: dict[int, str] = {}

    def of_fields(fields: Fields) -> str:
        # Alike nodes often share one mapping.
        if id(fields) not in seen:
            parts = {name: [item.digest for item in items] for name, items in fields.items()}
            seen[id(fields)] = digest(parts)
        return seen[id(fields)]

    wanted = sorted((name, of_fields(each)) for name, each in fields.items())
    found = {"the config": digest([wanted, _update_for_digest(layout.config.update)])}
    found[_LISTS_DELETIONS] = "complete"
    for (*section, _, target), tree in layout.files.trees.items():
        where = f" in {'.'.join(map(str, section))}" if section else ""
        found[f"the local files for {target}{where}"] = tree.digest
    for name in names:
        state = snapshot.states.get(name)
        record = state and state.record
        found[f"node {name}"] = digest(
            state
            and [
                record and [of_fields(record.fields), record.mounts, record.pending],
                state.raylet and state.raylet.node_id,
                state.container and state.container.id,
                state.image_id,
                *([state.lease.id] if state.lease else []),
            ]
        )
    return found


def check_unmoved(saved: Plan, fresh: Plan, *, force: bool) -> None:
    """Refuse to do, end or delete anything that the saved plan did not name."""
    if saved.cluster != fresh.cluster:
        raise StalePlanError([f"the cluster (it was {saved.cluster}, and is {fresh.cluster})"])
    keys = [key for key in {**saved.basis, **fresh.basis} if key != _LISTS_DELETIONS]
    moved = [key for key in keys if saved.basis.get(key) != fresh.basis.get(key)]
    moved += [f"node {node}" for node, *_ in sorted(_doings(saved) ^ _doings(fresh))]
    if saved.loses_state != fresh.loses_state:
        moved.append("Ray's stored state")
    if _LISTS_DELETIONS in saved.basis:
        named = set(map(_loss, saved.deletions))
        moved += [str(each) for each in fresh.deletions if _loss(each) not in named]
    if _LISTS_DELETIONS in saved.basis and fresh.loses_state and not saved.work_unknown:
        moved += _new_actors(saved, fresh)
    # Without force, these are refused as disruptions and conflicts.
    if force and not saved.work_unknown:
        reviewed = {each.id for each in saved.at_risk}
        moved += [f"the new job {x.id}" for x in fresh.killed_jobs if x.id not in reviewed]
        blocked = {each.node for each in saved.conflicts}
        moved += [f"node {x.node} ({x.message})" for x in fresh.conflicts if x.node not in blocked]
    if moved:
        raise StalePlanError(list(dict.fromkeys(moved)))


def _new_actors(saved: Plan, fresh: Plan) -> list[str]:
    """Serve applications and detached actors that the head's restart would end unannounced.

    A job's own actors come and go, and the job stands for them.
    """
    jobs = {each.id for each in fresh.at_risk if each.kind == "job"}
    named = {(each.application, each.class_name) for each in saved.at_risk if each.kind == "actor"}
    return [
        f"the new Serve application {x.application}" if x.application else f"the new {x}"
        for x in fresh.at_risk
        if x.kind == "actor" and x.job not in jobs and (x.application, x.class_name) not in named
    ]


def _loss(deletion: Deletion) -> Deletion:
    """A volume may grow and stay the same loss. Other files are another loss."""
    return attrs.evolve(deletion, detail="") if deletion.kind == "volume" else deletion


def _doings(plan: Plan) -> set[tuple[object, ...]]:
    """Reasons are left out, since their wording differs between releases."""
    return {(each.node, each.kind, each.steps, each.resume) for each in plan.actions}


def _update_for_digest(update: UpdateConfig) -> list[object]:
    """What a plan's digest covers of `update`.

    Keys after the first release's eight count only when they are set, so that adding a key does
    not make saved plans stale.
    """
    fields = attrs.fields(UpdateConfig)
    later = [(f.name, value) for f in fields[8:] if (value := getattr(update, f.name)) != f.default]
    return [*(getattr(update, field.name) for field in fields[:8]), *later]
