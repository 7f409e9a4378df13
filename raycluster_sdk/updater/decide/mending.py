"""Which drift may be mended with nobody watching: whatever changes no node's settings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import attrs

from raycluster_sdk.model.plan import Action
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.builds import builds_to_mend_with
from raycluster_sdk.updater.decide.diff import Diff, compute_diff
from raycluster_sdk.updater.decide.fields import changes
from raycluster_sdk.updater.decide.heads import other_heads, silent_head
from raycluster_sdk.updater.decide.intent import Mend
from raycluster_sdk.updater.decide.mounts import needing_restart
from raycluster_sdk.updater.decide.select import select
from raycluster_sdk.updater.decide.snapshot import Snapshot

# The digest of a tree that stands in for a source which cannot be read. It is never sent.
UNREAD = "unread"


@attrs.frozen
class Triage:
    # None if there is nothing to do now.
    intent: Mend | None
    # Why a node is left as it is, by node.
    waiting: Mapping[str, str]
    # Whether some drift only waits for a pause to end.
    deferred: bool = False


def triage(
    snapshot: Snapshot,
    others_files: Collection[str],
    failed_copies: Collection[str],
    is_paused: Callable[[Action], bool],
) -> Triage:
    """`others_files` are the nodes whose mounts another client has sent since we did."""
    layout, head = snapshot.layout, snapshot.layout.head
    if head in snapshot.unreachable:
        return Triage(None, {head: str(snapshot.unreachable[head])})
    if snapshot.why_down:
        return Triage(None, {head: f"{snapshot.why_down}; only up() starts it"})
    members, lease = snapshot.members, snapshot.states[head].lease
    if snapshot.roster is None and lease and lease.shows_intent:
        # Every machine was lost, and the records with them. `down` would have given them back.
        members = frozenset(name for name, state in snapshot.states.items() if state.present)
    if head not in members:
        return Triage(None, {head: "the cluster is down, or was never up; only up() starts it"})
    if snapshot.roster and snapshot.roster.head != head:
        return Triage(None, {head: f"another config has moved the head to {snapshot.roster.head}"})
    if error := silent_head(snapshot):
        return Triage(None, {head: str(error)})
    if others := other_heads(snapshot):
        return Triage(None, {head: f"{others[0]} runs a head too, and only up() stops that"})
    intent = Mend(nodes=members, images={}, keeps_files=frozenset(), files=layout.files)
    wanted = select(snapshot, intent).wanted
    waiting = {x: str(snapshot.unreachable[x]) for x in wanted if x in snapshot.unreachable}
    waiting |= {x: "it is no member; only up() adds it" for x in wanted if x not in members}
    strangers = (name for name in members if not layout.allows(name))
    waiting |= dict.fromkeys(strangers, "it is a member, but this config does not have it")
    members = frozenset(wanted).difference(waiting)
    held = {name: why for name in members if (why := _held_files(snapshot, name, others_files))}
    images = builds_to_mend_with(snapshot, members)
    intent = attrs.evolve(intent, nodes=members, images=images, keeps_files=frozenset(held))
    diff = compute_diff(snapshot, intent)
    differing = {name: why for name in members if (why := _other_settings(diff, name))}

    halted = {name: why for name in members if (why := _halted_change(snapshot, name))}

    def is_allowed(action: Action) -> bool:
        record = snapshot.states[action.node].record
        # A node that has lost its record cannot tell which config it had.
        unsure = bool(differing or others_files) and not (record and record.fields)
        sends_held = action.node in held and Step.FILES in action.steps
        return not (action.node in differing or action.node in halted or sends_held or unsure)

    allowed = list(filter(is_allowed, diff.plan.actions))
    now = frozenset(action.node for action in allowed if not is_paused(action))
    if head not in now and (head in halted or snapshot.running_head() is None):
        now = frozenset()
    elif head not in now:
        # Workers that would only follow the head have no reason of their own.
        now = frozenset(
            x.node for x in compute_diff(snapshot, attrs.evolve(intent, nodes=now)).plan.actions
        )
    chosen = _ray_first(diff, attrs.evolve(intent, nodes=now), failed_copies) if now else None
    return Triage(chosen, waiting | held | halted | differing, deferred=len(now) < len(allowed))


def _ray_first(diff: Diff, intent: Mend, failed_copies: Collection[str]) -> Mend:
    """A copy may fail whenever its source is written to, so edits wait until Ray runs again."""
    snapshot = diff.snapshot
    starting = intent.nodes.intersection(x.node for x in diff.plan.actions if Step.START in x.steps)
    if not starting:
        return intent
    whole = {name for name in starting if name in failed_copies or _has_whole_copy(snapshot, name)}
    intent = attrs.evolve(intent, nodes=starting)
    without = compute_diff(snapshot, attrs.evolve(intent, keeps_files=starting)).plan.actions
    whole.difference_update(each.node for each in without if Step.FILES in each.steps)
    return attrs.evolve(intent, keeps_files=intent.keeps_files | whole)


def _has_whole_copy(snapshot: Snapshot, name: str) -> bool:
    """Whether the node's mounts are as they were last sent, whatever their sources hold by now."""
    state = snapshot.states[name]
    sent = state.record.mounts if state.record else {}
    return all(
        (found := (state.mounts or {}).get(target)) and found.digest == digest and not found.drifted
        for target, digest in sent.items()
    )


def _held_files(snapshot: Snapshot, name: str, others_files: Collection[str]) -> str:
    if any(
        mount.tree.digest == UNREAD for mount in snapshot.specs[name].settings.file_mounts.values()
    ):
        return (
            "its files stay as they are, and it is not set up anew, until all sources can be read"
        )
    if name in others_files:
        return "its mounted files come from another client, and only up() replaces them"
    if edited := needing_restart(snapshot.specs[name], snapshot.states[name]):
        return f"{', '.join(edited)} changed, and is left to up(), since on_change is not sync"
    return ""


def _halted_change(snapshot: Snapshot, name: str) -> str:
    """Finishing somebody's change would stop a Ray that still runs, and end the work on it."""
    state = snapshot.states[name]
    if snapshot.is_held(name) or (snapshot.is_draining(name) and snapshot.work is None):
        return "it is draining, and is started again once its work has ended"
    if state.record and state.record.serving and state.head:
        return "a change to the head was left unfinished while Ray runs; only up() finishes it"
    return ""


def _other_settings(diff: Diff, name: str) -> str:
    record, lease = diff.snapshot.states[name].record, diff.snapshot.states[name].lease
    if lease and lease.outdated:
        return f"its machine is not for this config ({lease.outdated}), and only up() changes that"
    if diff.snapshot.is_foreign(name):
        return "it runs for another cluster of this name"
    found = changes(record.fields, diff.fields[name]) if record and record.fields else []
    fields = ", ".join(dict.fromkeys(change.field for change in found))
    return fields and f"it was set up with another config ({fields}), and only up() changes that"
