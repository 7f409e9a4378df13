"""What becomes of a removed node's volumes.

An idle host that the config still lists is *parked*: it keeps its volumes whole, with a record
without settings, and the roster names it apart from the members. Otherwise the volumes are sorted
out: our own copies go, and a volume that holds anything else is kept.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import attrs

from raycluster_sdk.model.kept import Kept, size_text
from raycluster_sdk.model.plan import Action, Deletion
from raycluster_sdk.model.record import Record, Roster
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.volume import Volume, merge_volumes
from raycluster_sdk.updater.decide.intent import Intent, Scale, Teardown, starts_nodes
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.snapshot import Snapshot


def is_parked(state: NodeState) -> bool:
    """Whether the node has nothing left but volumes, and the record that names them."""
    record = state.record
    return bool(record and record.volumes and not record.fields and state.container is None)


def known_volumes(state: NodeState) -> tuple[Volume, ...]:
    """The volumes to write into a node's record, each with its last known place."""
    volumes = merge_volumes(state.volumes, state.record.volumes if state.record else ())
    return tuple(attrs.evolve(volume, size=None) for volume in volumes)


def record_with_volumes(record: Record | None, roster: Roster, removed: NodeState) -> Record:
    """The record of the node that keeps the volumes of the `removed` one."""
    record = record or Record(roster=roster)
    volumes = merge_volumes(known_volumes(removed), record.volumes)
    engines = dict.fromkeys((*record.engines, *(volume.engine for volume in volumes)))
    return attrs.evolve(record, volumes=volumes, engines=tuple(engines))


def with_parked_to_remove(roster: Roster | None, layout: Layout, intent: Intent) -> Roster | None:
    """Counts a parked host as a member once it has to be removed, so that it is visited.

    Until then it may as well be switched off.
    """
    if roster is None:
        return None
    going = {
        each
        for each in roster.parked
        if isinstance(intent, Teardown) or not layout.allows(each.name)
    }
    return attrs.evolve(
        roster,
        members=(*roster.members, *(each for each in roster.parked if each in going)),
        parked=tuple(each for each in roster.parked if each not in going),
    )


def possible_heirs(snapshot: Snapshot, intent: Intent) -> list[str]:
    """The idle hosts to visit, since one may be a dropped host that is written another way."""
    layout = snapshot.layout
    orphaned = (
        starts_nodes(intent)
        and not isinstance(intent, Scale)
        and any(
            not layout.allows(name) and _has_mounts(state) and not _same_host(snapshot, name)
            for name, state in snapshot.states.items()
        )
    )
    return [name for name in layout.logins if name not in snapshot.specs] if orphaned else []


def volume_keeper(snapshot: Snapshot, intent: Intent, name: str) -> str | None:
    """The node that keeps the volumes when `name` is removed; None if they are sorted out.

    That is the node itself, unless the config now has another name for its host.
    """
    state, login, layout = snapshot.states[name], snapshot.specs[name].login, snapshot.layout
    if isinstance(intent, Teardown) or login is None or not _has_mounts(state):
        return None
    if layout.allows(name):
        return name
    if heir := _same_host(snapshot, name):
        # Another user has another engine if it is rootless, and a bare node has none.
        found = snapshot.states[heir]
        reachable = found.other_volumes | {volume.name for volume in found.volumes}
        return heir if all(volume.name in reachable for volume in state.volumes) else name
    # A mistake in the new name's user or port must not cost the data.
    unreachable = (layout.logins[each] for each in snapshot.unreachable if each in layout.logins)
    return name if any(each.address == login.address for each in unreachable) else None


def deletes_volumes(intent: Intent) -> bool:
    return isinstance(intent, Teardown) and intent.volumes


def volume_deletions(
    snapshot: Snapshot, intent: Intent, actions: Iterable[Action]
) -> Iterator[Deletion]:
    """The volumes that go whatever they hold, which only `down(volumes=True)` asks for."""
    for node, volume in _leaving(snapshot, actions) if deletes_volumes(intent) else ():
        yield Deletion(node, "volume", volume.shown, size_text(volume.size))


def volumes_kept(snapshot: Snapshot, intent: Intent, actions: Iterable[Action]) -> Iterator[Kept]:
    """Work may write until its node stops, so no plan can say what these will hold."""
    for node, volume in () if deletes_volumes(intent) else _leaving(snapshot, actions):
        yield Kept(node, "volume", volume.shown, detail="any that we did not put there")


def _leaving(snapshot: Snapshot, actions: Iterable[Action]) -> Iterator[tuple[str, Volume]]:
    for action in actions:
        if Step.REMOVE in action.steps:
            volumes = snapshot.states[action.node].volumes
            yield from ((action.node, each) for each in volumes if each.holds_user_files)


def _has_mounts(state: NodeState) -> bool:
    return any(volume.holds_a_mount for volume in state.volumes)


def _same_host(snapshot: Snapshot, dropped: str) -> str | None:
    """The name under which the config lists a dropped node's host, if any."""
    identity = snapshot.states[dropped].identity
    listed = (name for name in snapshot.layout.logins if name in snapshot.states)
    same = (name for name in listed if snapshot.states[name].identity == identity)
    return next(same, None) if identity else None
