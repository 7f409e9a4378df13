"""Which of a node's file mounts need a sync, and what that adds, overwrites and deletes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import attrs

from raycluster_sdk.model.plan import Action, ActionKind, Change, Deletion
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.tree import FileNames, MountChanges, MountState
from raycluster_sdk.updater.decide.fields import CONTENT_RULES, Rule
from raycluster_sdk.updater.decide.snapshot import Snapshot

_NAMES_IN_A_REASON = 3
_HINT = "; set on_change: sync to copy edits without a restart"
_UNSEEN = "the node's files could not be compared"


def content_changes(spec: NodeSpec, state: NodeState) -> Iterator[tuple[Rule, Change]]:
    """The mounts that the node has already, and whose content differs here or there."""
    record = state.record
    for target, mount in spec.settings.file_mounts.items():
        if record is None or target not in record.mounts:
            continue
        wanted, found = mount.tree.digest, _found(state, target)
        if record.mounts[target] != wanted:
            before = _content(record.mounts[target])
        elif state.mounts is None or Step.FILES in record.pending:
            continue
        elif found.digest != wanted:
            before = "incomplete on the node"
        elif found.drifted:
            before = f"changed on the node ({', '.join(found.drifted[:_NAMES_IN_A_REASON])})"
        else:
            continue
        yield CONTENT_RULES[mount.on_change], Change(_field(target), before, _content(wanted))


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
        after = _content(mount.tree.digest) if mount else "removed"
        after += f": {summary}" if summary else ""
        if mount and index is not None:
            hint = _HINT * (mount.on_change == "reinit" and action.kind is ActionKind.REINIT)
            reasons[index] = attrs.evolve(reasons[index], after=after + hint)
        elif summary:
            recorded = _recorded(state, target)
            reasons.append(Change(_field(target), recorded and _content(recorded), after))
    return attrs.evolve(action, reasons=tuple(reasons))


def mount_deletions(snapshot: Snapshot, actions: Iterable[Action]) -> Iterator[Deletion]:
    """The files that these actions delete or overwrite. What we can't see counts as there."""
    for action in actions:
        if Step.FILES in action.steps:
            yield from _deletions(action, snapshot.specs[action.node], snapshot.states[action.node])


def _deletions(action: Action, spec: NodeSpec, state: NodeState) -> Iterator[Deletion]:
    for target, changes in _changes(action, spec, state):
        if changes is not None:
            if changes.deleted:
                yield Deletion(action.node, "files", target, _detail(changes.deleted))
            if changes.overwritten:
                yield Deletion(action.node, "overwritten", target, _detail(changes.overwritten))
            continue
        mount = spec.settings.file_mounts.get(target)
        if _recorded(state, target) not in (None, mount and mount.tree.digest):
            yield Deletion(action.node, "files", target, f"any that left the mount; {_UNSEEN}")
        if mount and mount.tree.entries:
            detail = f"any that differ from the source; {_UNSEEN}"
            yield Deletion(action.node, "overwritten", target, detail)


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
        if changes is None:
            if mount and found == MountState(mount.tree.digest) and not found.sealed:
                changes = MountChanges()
            elif replaced and spec.settings.image and not has_volumes:
                changes = MountChanges(added=mount.tree.files) if mount else MountChanges()
        elif replaced and state.container and mount is None:
            # A volume is set aside whole, and any other file goes with its container.
            leaving = changes.deleted + changes.kept
            changes = (
                MountChanges(kept=leaving)
                if target in in_volumes
                else MountChanges(deleted=leaving)
            )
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


def _content(digest: str) -> str:
    return f"content {digest[:8]}"


def _summary(changes: MountChanges) -> str:
    parts = {
        "added": changes.added,
        "changed": changes.changed,
        "deleted": changes.deleted,
        "of the node's own overwritten": changes.overwritten,
        "left on the node": changes.kept,
    }
    return ", ".join(
        f"{names.count:,} {fate} ({_listed(names, _NAMES_IN_A_REASON)})"
        for fate, names in parts.items()
        if names
    )


def _detail(names: FileNames) -> str:
    return f"{names.count:,} file{'s' * (names.count != 1)} ({_listed(names, len(names.first))})"


def _listed(names: FileNames, limit: int) -> str:
    """A name with a line break or an escape code is quoted, so that it cannot garble a plan."""
    shown = [name if name.isprintable() else repr(name) for name in names.first[:limit]]
    return ", ".join(shown + ["..."] * (names.count > len(shown)))
