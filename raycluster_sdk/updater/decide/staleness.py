"""Telling whether a plan that was made earlier still holds."""

from __future__ import annotations

import hashlib
import secrets

import attrs

from raycluster_sdk.errors import StalePlanError
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.plan import Deletion, Plan
from raycluster_sdk.model.record import Fields
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.diff import Diff

# Keys of a basis. Plans of 0.1 have neither.
_SALT, _CLUSTER = "salt", "the cluster"
_CONFIG = "the config"


def with_basis(diff: Diff) -> Plan:
    """The plan as it is handed out, so that it can be applied later."""
    is_up = diff.snapshot.roster is not None
    return attrs.evolve(diff.plan, basis=_salted(diff, secrets.token_hex(16), keyed=is_up))


def _salted(diff: Diff, salt: str, *, keyed: bool) -> dict[str, str]:
    """Digests from which a reader of the plan cannot guess a weak secret.

    A salt alone only defeats tables. So they are keyed with the cluster's random id, which only its
    nodes know. Before there is a cluster, each guess is made slow instead.
    """
    roster = diff.snapshot.roster
    key = digest([salt, roster.cluster_id if roster and keyed else ""])
    found = {_SALT: salt, **({_CLUSTER: digest(key)} if keyed else {})}
    for name, text in _digests(diff).items():
        # There may be many mounts, and a node that has no record has no secret either.
        rounds = 1 if keyed or name.startswith("node ") else 100_000 if name == _CONFIG else 5000
        found[name] = hashlib.pbkdf2_hmac("sha256", text.encode(), key.encode(), rounds, 10).hex()
    return found


def _digests(diff: Diff) -> dict[str, str]:
    """Of the wanted settings, the local files and the nodes."""
    snapshot, layout = diff.snapshot, diff.snapshot.layout
    seen: dict[int, str] = {}

    def of_fields(fields: Fields) -> str:
        # Alike nodes often share one mapping.
        if id(fields) not in seen:
            parts = {name: [item.digest for item in items] for name, items in fields.items()}
            seen[id(fields)] = digest(parts)
        return seen[id(fields)]

    wanted = sorted((name, of_fields(each)) for name, each in diff.fields.items())
    # The strategy shows in what the plan does, and plans of 0.1 had none.
    limits = attrs.astuple(layout.config.update, filter=attrs.filters.exclude("strategy"))
    found = {_CONFIG: digest([wanted, limits])}
    for (*section, _, target), tree in layout.files.trees.items():
        where = f" in {'.'.join(map(str, section))}" if section else ""
        found[f"the local files for {target}{where}"] = tree.digest
    for name in diff.concerned:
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


def check_unmoved(consent: Consent, diff: Diff) -> None:
    """Refuse to do, end or delete anything that the reviewed plan did not name."""
    saved, fresh = consent.reviewed, diff.plan
    assert saved is not None
    if saved.cluster != fresh.cluster:
        raise StalePlanError([f"the cluster (it was {saved.cluster}, and is {fresh.cluster})"])
    salt = saved.basis.get(_SALT)
    basis = _salted(diff, salt, keyed=_CLUSTER in saved.basis) if salt else _digests(diff)
    moved = [key for key in {**saved.basis, **basis} if saved.basis.get(key) != basis.get(key)]
    if _CLUSTER in moved:
        raise StalePlanError(["the cluster (it has been taken down since)"])
    moved += [f"node {node}" for node, *_ in sorted(_doings(saved) ^ _doings(fresh))]
    if (saved.handover and saved.handover.phase) != (fresh.handover and fresh.handover.phase):
        moved.append("the handover")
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
    return {(x.node, x.kind, x.steps, x.resume, *sorted(x.ports.items())) for x in plan.actions}
