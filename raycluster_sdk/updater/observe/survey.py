"""Finding all of a cluster's nodes, and reading their state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import attrs

from raycluster_sdk.concurrency import compute, for_each
from raycluster_sdk.config.hosts import Login
from raycluster_sdk.errors import (
    RayClusterError,
    UnreachableError,
)
from raycluster_sdk.model.record import Member, Roster
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.intent import Intent, Look, Teardown, starts_nodes
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.select import select
from raycluster_sdk.updater.decide.sides import inherited
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.decide.volumes import possible_heirs, with_parked_to_remove
from raycluster_sdk.updater.observe.nodes import lease_of, list_machines, try_observe


async def survey(
    provider: Provider,
    layout: Layout,
    intent: Intent,
    remembered: Roster | None,
    other: Snapshot | None = None,
    *,
    earlier: Snapshot | None = None,
) -> Snapshot:
    """Visit the wanted nodes and all that their rosters name, until nobody new turns up.

    `remembered` leads to a cluster that has no host in common with the config. `other` is the
    cluster's other side. What an `earlier` survey has found is not looked at again.
    """
    size = len(layout.logins) + sum(layout.initial_counts.values())
    earlier = earlier or Snapshot(layout=layout)
    specs, states, unreachable = {**earlier.specs}, {**earlier.states}, {**earlier.unreachable}
    other = attrs.evolve(other, other=None) if other and other.has_things else None
    giving_up = isinstance(intent, Teardown) and not intent.if_idle

    async def visit(member: Member) -> None:
        name = member.name
        spec = specs[name] = layout.spec(name, member.login)
        if isinstance(intent, Look) and name == intent.skip:
            unreachable[name] = UnreachableError(name, "it was not visited")
            return
        if isinstance(machines, RayClusterError):
            unreachable[name] = machines
            return
        lease, with_files = lease_of(spec, machines), starts_nodes(intent) and layout.allows(name)
        found = await try_observe(provider, spec, lease, with_files=with_files)
        if not isinstance(found, RayClusterError):
            states[name] = found
        elif giving_up and lease and lease.disposable:
            states[name] = NodeState(lease=attrs.evolve(lease, lost=str(found)))
        else:
            unreachable[name] = found

    def take_stock() -> tuple[Snapshot, list[Member]]:
        strays = _strays(layout, states, remembered)
        seen = Snapshot(
            layout=layout,
            specs={name: spec for name, spec in specs.items() if name not in strays},
            states={name: state for name, state in states.items() if name not in strays},
            unreachable=dict(unreachable),
            other=other,
        )
        rosters = _rosters(seen)
        roster = _newest(rosters) or inherited(other.roster if other else None)
        seen = attrs.evolve(seen, roster=with_parked_to_remove(roster, layout, intent))
        leads = dict.fromkeys(possible_heirs(seen, intent)) | _leads(seen, rosters, remembered)
        wave = [Member(name, login) for name, login in leads.items() if name not in specs]
        if not wave:
            chosen = select(seen, intent)
            wave = [Member(x) for x in (*chosen.wanted, *chosen.left_alone) if x not in specs]
        return seen, wave

    machines: Mapping[str, Machine] | UnreachableError
    try:
        found = machines = await list_machines(provider, layout.config)
    except UnreachableError as error:
        found, machines = {}, error
    snapshot = Snapshot(layout=layout)
    wanted = (await compute(size, select, snapshot, intent)).wanted or layout.logins
    wave = [Member(name) for name in dict.fromkeys((layout.head, *wanted, *sorted(found)))]
    while True:
        await for_each([each for each in wave if each.name not in specs], visit)
        snapshot, wave = await compute(len(specs), take_stock)
        if not wave:
            return snapshot


def _strays(layout: Layout, states: Mapping[str, NodeState], remembered: Roster | None) -> set[str]:
    """Hosts that only our memory led to, and that have since joined another cluster of our name."""
    if remembered is None or layout.counted:
        return set()
    records = {name: state.record for name, state in states.items() if state.record}
    ours = {remembered.cluster_id}
    ours.update(record.roster.cluster_id for name, record in records.items() if layout.allows(name))
    named = {
        member.name
        for record in records.values()
        if record.roster.cluster_id in ours and record.roster.complete
        for member in record.roster.members
    }
    return {
        member.name
        for member in remembered.members
        if member.name in records and member.name not in named
        if records[member.name].roster.cluster_id not in ours
    }


def _rosters(snapshot: Snapshot) -> list[Roster]:
    """The rosters of the cluster that the config's first node with a record belongs to."""
    order = dict.fromkeys((snapshot.layout.head, *snapshot.layout.logins, *snapshot.specs))
    states = (snapshot.states[name] for name in order if name in snapshot.states)
    rosters = [state.record.roster for state in states if state.record]
    # What an earlier `down` has left must not hide a head that has since started elsewhere.
    ended = {each.cluster_id for each in rosters if each.down}
    living = (x for x in rosters if x.cluster_id not in ended and x.head != rosters[0].head)
    first = next(living, rosters[0]) if rosters and rosters[0].cluster_id in ended else None
    return [each for each in rosters if each.cluster_id == (first or rosters[0]).cluster_id]


def _newest(rosters: list[Roster]) -> Roster | None:
    """If the newest one is not complete, it gets every member that any of them names."""
    roster = max(rosters, key=lambda each: (each.generation, each.complete), default=None)
    if roster and any(each.down for each in rosters):
        roster = attrs.evolve(roster, down=True)
    if roster is None or roster.complete:
        return roster
    known = {member.name: member for each in rosters for member in each.members}
    whole = [each for each in rosters if each.complete]
    last = max(whole, key=lambda each: each.generation, default=roster)
    members = tuple(known.values())
    return attrs.evolve(
        roster,
        members=members,
        targets=last.targets,
        parked=last.parked,
        pins=last.pins,
        builds=last.builds,
    )


def _leads(
    snapshot: Snapshot, rosters: list[Roster], remembered: Roster | None
) -> dict[str, Login | None]:
    """The nodes that may belong to the cluster, and how to log in to them."""
    roster = snapshot.roster
    leads: dict[str, Login | None] = {}
    if roster is None or not roster.complete:
        # Nobody who knows all the members was found yet, so try everyone who might.
        leads |= dict(_siblings(snapshot)) | dict.fromkeys(snapshot.layout.logins)
        for each in filter(None, (remembered, *rosters)):
            leads |= {member.name: member.login for member in each.members}
    return leads | {member.name: member.login for member in (roster.members if roster else ())}


def _siblings(snapshot: Snapshot) -> Iterable[tuple[str, Login]]:
    """Finds a node again after the config has begun to write its host another way."""
    for name, state in snapshot.states.items():
        login = snapshot.specs[name].login
        for sibling in state.siblings:
            if login is not None:
                yield sibling, attrs.evolve(login, name=sibling)
