"""Which of a node's file mounts need a sync, and what that adds, sets aside and deletes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import attrs

from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.plan import Action, ActionKind, Change, Deletion
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.tree import MountChanges, MountState
from raycluster_sdk.updater.decide.fields import CONTENT_RULES, Rule
from raycluster_sdk.updater.decide.snapshot import Snapshot

_NAMES_IN_A_REASON = 3
_HINT = "; set on_change: sync to copy edits without a restart"
# No digest is shown, since a short secret could be guessed from it.
_WANTED = "as in the source"
_UNSEEN = "the node's files could not be compared"


def content_changes(spec: NodeSpec, state: NodeState) -> Iterator[tuple[Rule, Change]]:
    """The mounts that the node has already, and whose content differs here or there."""
    record = state.record
    for target, mount in spec.settings.file_mounts.items():
        if record is None or target not in record.mounts or mount.tree.lacking:
            continue
        wanted, found = mount.tree.digest, _found(state, target)
        rule = CONTENT_RULES[mount.on_change]
        if record.mounts[target] != wanted:
            before = "an earlier version"
            if record.mounts[target] == mount.tree.exposed_digest:
                rule, before = CONTENT_RULES["sync"], "secret files that others can read"
        elif state.mounts is None or Step.FILES in record.pending:
            continue
        elif found.digest != wanted:
            before = "incomplete on the node"
        elif found.drifted:
            before = f"changed on the node ({', '.join(found.drifted[:_NAMES_IN_A_REASON])})"
        else:
            continue
        yield rule, Change(_field(target), before, _WANTED)


def needing_restart(spec: NodeSpec, state: NodeState) -> list[str]:
    """The mounts whose changed content needs more than a sync, as a plan names them."""
    found = content_changes(spec, state)
    return [reason.field for rule, reason in found if rule.kind is not ActionKind.SYNC]


def explain_mounts(action: Action, spec: NodeSpec, state: NodeState) -> Action:
    """Give the action a reason, with counts and names, for each mount whose files it touches."""
    reasons, wanted = list(action.reasons), spec.settings.file_mounts
    positions = {reason.field: index for index, reason in enumerate(reasons)}
    for target, changes in _changes(action, spec, state):
        summary = _UNSEEN if changes is None else _summary(changes)
        mount, index = wanted.get(target), positions.get(_field(target))
        after = _WANTED if mount else "removed"
        after += f": {summary}" if summary else ""
        if mount and index is not None:
            hint = _HINT * (mount.on_change == "reinit" and action.kind is ActionKind.REINIT)
            reasons[index] = attrs.evolve(reasons[index], after=after + hint)
        elif summary:
            before = _recorded(state, target) and "mounted"
            reasons.append(Change(_field(target), before, after))
    return attrs.evolve(action, reasons=tuple(reasons))


def mount_deletions(snapshot: Snapshot, actions: Iterable[Action]) -> Iterator[Deletion]:
    """The files that these actions delete. What we can't see counts as there."""
    for action, target, changes in _all_changes(snapshot, actions):
        mount = snapshot.specs[action.node].settings.file_mounts.get(target)
        recorded = _recorded(snapshot.states[action.node], target)
        if changes is not None and changes.deleted:
            yield Deletion(action.node, "files", target, str(changes.deleted))
        elif changes is None and recorded not in (None, mount and mount.tree.digest):
            yield Deletion(action.node, "files", target, f"any that left the mount; {_UNSEEN}")


def mounts_kept(snapshot: Snapshot, actions: Iterable[Action]) -> Iterator[Kept]:
    """The nodes' own files that these actions set aside."""
    for action, target, changes in _all_changes(snapshot, actions):
        mount = snapshot.specs[action.node].settings.file_mounts.get(target)
        if changes is not None and changes.set_aside:
            yield Kept(action.node, "files", target, detail=str(changes.set_aside))
        elif changes is None and mount and mount.tree.entries:
            detail = f"any of the node's own that would be overwritten; {_UNSEEN}"
            yield Kept(action.node, "files", target, detail=detail)


def _all_changes(
    snapshot: Snapshot, actions: Iterable[Action]
) -> Iterator[tuple[Action, str, MountChanges | None]]:
    for action in actions:
        if Step.FILES in action.steps:
            spec, state = snapshot.specs[action.node], snapshot.states[action.node]
            yield from ((action, *each) for each in _changes(action, spec, state))


def _changes(
    action: Action, spec: NodeSpec, state: NodeState
) -> Iterator[tuple[str, MountChanges | None]]:
    """Each mount that the action syncs or removes, with None where its changes are unknown."""
    if Step.FILES not in action.steps:
        return
    if Step.ACQUIRE in action.steps and not spec.settings.image:
        # Nobody has seen the machine yet.
        yield from dict.fromkeys(spec.settings.file_mounts).items()
        return
    wanted, recorded = spec.settings.file_mounts, state.record.mounts if state.record else {}
    # Without them, a new container starts with none of the mounted files.
    has_volumes = bool(state.volumes or (state.container and recorded))
    in_volumes = {volume.target for volume in state.volumes}
    replaced = Step.CONTAINER in action.steps
    for target in dict.fromkeys((*wanted, *recorded, *(state.mounts or ()))):
        mount, found = wanted.get(target), _found(state, target)
        changes = found.changes
        if mount and mount.tree.lacking:
            continue
        if changes is None:
            if mount and found == MountState(mount.tree.digest) and not found.accepted:
                changes = MountChanges()
            elif replaced and spec.settings.image and not has_volumes:
                changes = MountChanges(added=mount.tree.files) if mount else MountChanges()
        elif replaced and state.container and mount is None and target not in in_volumes:
            # The file goes with its container, unless a job has changed it.
            changes = MountChanges(deleted=changes.deleted, set_aside=changes.kept)
        elif replaced and spec.settings.image and target in in_volumes and target not in recorded:
            # The look was in the old container, which lacks the volume that comes back.
            changes = None
        yield target, changes


def _found(state: NodeState, target: str) -> MountState:
    return (state.mounts or {}).get(target) or MountState(None)


def _recorded(state: NodeState, target: str) -> str | None:
    return state.record.mounts.get(target) if state.record else None


def _field(target: str) -> str:
    return f"file_mounts[{target}]"


def _summary(changes: MountChanges) -> str:
    parts = {
        "added": changes.added,
        "changed": changes.changed,
        "deleted": changes.deleted,
        "of the node's own set aside": changes.set_aside,
        "left on the node": changes.kept,
    }
    return ", ".join(
        f"{names.count:,} {fate} ({names.listed(_NAMES_IN_A_REASON)})"
        for fate, names in parts.items()
        if names
    )
