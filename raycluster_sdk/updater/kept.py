"""Deleting what earlier calls kept, on hosts that may no longer have a node."""

from __future__ import annotations

import attrs

from raycluster_sdk.concurrency import for_each
from raycluster_sdk.config.hosts import standing_hosts
from raycluster_sdk.errors import ApplyError, RayClusterError
from raycluster_sdk.model.kept import Notes
from raycluster_sdk.model.plan import Deletion
from raycluster_sdk.model.record import Member
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.node.driver import NodeDriver
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.snapshot import Snapshot


async def delete_kept(provider: Provider, snapshot: Snapshot, result: ApplyResult) -> ApplyResult:
    """Follows the teardown that has this `result`, and adds to its deletions.

    It visits the config's hosts, those that the teardown did, and all that their notes name.
    """
    layout = snapshot.layout
    drivers: dict[str, NodeDriver] = {}
    notes: dict[str, Notes] = {}
    failed: dict[str, RayClusterError] = {}
    deleted: list[Deletion] = []

    async def read(member: Member) -> None:
        spec = layout.spec(member.name, member.login)
        driver = drivers[member.name] = provider.driver(Node(spec, NodeState(), Head()))
        try:
            # By now the host may serve another cluster of this name.
            if (await driver.observe()).record is None:
                notes[member.name] = await driver.kept_notes()
        except RayClusterError as error:
            failed[member.name] = error

    async def delete(name: str) -> None:
        try:
            deleted.extend(await drivers[name].delete_kept(notes[name]))
        except RayClusterError as error:
            failed[name] = error

    wave = [Member(login.name, login) for login in standing_hosts(layout.config)]
    wave += [layout.member(spec) for spec in snapshot.specs.values() if spec.login]
    # Hosts may share a home, so all notes are read before any is deleted.
    while wave := list({x.name: x for x in wave if x.name not in drivers}.values()):
        await for_each(wave, read)
        wave = [host for each in notes.values() for host in each.hosts]
    if layout.head in snapshot.states:
        head = Node(snapshot.specs[layout.head], snapshot.states[layout.head], Head())
        if not head.has_host:
            drivers[layout.head], notes[layout.head] = provider.driver(head), Notes()
    await for_each(list(notes), delete)

    losses = (*result.deleted, *sorted(deleted, key=attrs.astuple))
    if not failed:
        return attrs.evolve(result, deleted=losses, kept=())
    # The next call has to find the rest.
    if done := [name for name in notes if name not in failed]:
        keeper = layout.head if layout.head in done else done[0]
        await drivers[keeper].note_kept(sum(notes.values(), Notes()))
    raise ApplyError(failed, result.succeeded, interrupted=result.interrupted, deleted=losses)
