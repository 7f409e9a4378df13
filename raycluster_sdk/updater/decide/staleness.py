"""Telling whether a plan that was made earlier still holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import attrs

from raycluster_sdk.errors import StalePlanError
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.plan import Deletion, Plan
from raycluster_sdk.model.record import Fields
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.snapshot import Snapshot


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
    found = {"the config": digest([wanted, attrs.astuple(layout.config.update)])}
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


def check_unmoved(consent: Consent, fresh: Plan) -> None:
    """Refuse to do, end or delete anything that the reviewed plan did not name."""
    if (saved := consent.reviewed) is None:
        return
    if saved.cluster != fresh.cluster:
        raise StalePlanError([f"the cluster (it was {saved.cluster}, and is {fresh.cluster})"])
    keys = {**saved.basis, **fresh.basis}
    moved = [key for key in keys if saved.basis.get(key) != fresh.basis.get(key)]
    moved += [f"node {node}" for node, *_ in sorted(_doings(saved) ^ _doings(fresh))]
    if saved.loses_state != fresh.loses_state:
        moved.append("Ray's stored state")
    named = set(map(_loss, saved.deletions))
    moved += [str(each) for each in fresh.deletions if _loss(each) not in named]
    if not saved.work_unknown:
        # Without force, new jobs and conflicts are refused as such.
        moved += [
            f"the new Serve application {x.application}" if x.application else f"the new {x}"
            for x in fresh.killed_jobs
            if not consent.was_named(x) and (consent.force or x.kind != "job")
        ]
        blocked = {each.node for each in saved.conflicts}
        new = [each for each in fresh.conflicts if consent.force and each.node not in blocked]
        moved += [f"node {each.node} ({each.message})" for each in new]
    if moved:
        raise StalePlanError(list(dict.fromkeys(moved)))


def _loss(deletion: Deletion) -> Deletion:
    """A volume may grow and stay the same loss. Other files are another loss."""
    return attrs.evolve(deletion, detail="") if deletion.kind == "volume" else deletion


def _doings(plan: Plan) -> set[tuple[object, ...]]:
    """Reasons are left out, since their wording differs between releases."""
    return {(each.node, each.kind, each.steps, each.resume) for each in plan.actions}
