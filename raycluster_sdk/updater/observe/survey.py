"""Finding all of a cluster's nodes, and reading their state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import attrs

from raycluster_sdk.concurrency import answering, compute, for_each
from raycluster_sdk.config.hosts import Login
from raycluster_sdk.errors import CommandError, EngineError, UnreachableError
from raycluster_sdk.model.ray_api import RayApi, Work
from raycluster_sdk.model.record import Member, Roster
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.intent import Intent
from raycluster_sdk.updater.decide.select import select
from raycluster_sdk.updater.decide.snapshot import Snapshot


async def observe(provider: Provider, spec: NodeSpec, *, thorough: bool = False) -> NodeState:
    async with answering(spec.name, "looking at it"):
        return await provider.observe(spec, thorough=thorough)


async def survey(
    provider: Provider, snapshot: Snapshot, intent: Intent, remembered: Iterable[Member]
) -> None:
    """Visit the wanted nodes and all that their rosters name, until nobody new turns up."""
    layout = snapshot.layout
    size = len(layout.logins) + sum(least for least, _ in layout.bounds.values())

    async def visit(member: Member) -> None:
        name = member.name
        spec = snapshot.specs[name] = layout.spec(name, member.login)
        if name == intent.skip:
            snapshot.unreachable[name] = UnreachableError(name, "it was not visited")
            return
        try:
            closely = intent.thorough and layout.allows(name)
            snapshot.states[name] = await observe(provider, spec, thorough=closely)
        except (UnreachableError, EngineError) as error:
            snapshot.unreachable[name] = error
        except CommandError as error:
            reason = Redactor.of(layout.config)(str(error))
            snapshot.unreachable[name] = UnreachableError(name, reason)

    found = await provider.discover(layout.config)
    wanted = (await compute(size, select, snapshot, intent)).wanted or layout.logins
    wave = [Member(name) for name in dict.fromkeys((layout.head, *wanted, *found))]
    hints = tuple(remembered)
    while wave:
        await for_each(wave, visit)
        wave = await compute(len(snapshot.specs), _next_wave, snapshot, intent, hints)


def _next_wave(snapshot: Snapshot, intent: Intent, remembered: tuple[Member, ...]) -> list[Member]:
    layout = snapshot.layout
    rosters = _rosters(snapshot)
    roster = max(rosters, key=lambda each: (each.generation, each.complete), default=None)
    named: dict[str, Login | None] = {}
    if roster is None or not roster.complete:
        # Nobody who knows all the members was found yet, so try everyone who might.
        named |= dict.fromkeys(layout.logins)
        for members in (remembered, *(each.members for each in rosters)):
            named |= {member.name: member.login for member in members}
    if roster is not None:
        if not roster.complete:
            known = {member.name: member for each in rosters for member in each.members}
            whole = [each for each in rosters if each.complete]
            targets = max(whole, key=lambda each: each.generation, default=roster).targets
            roster = attrs.evolve(roster, members=tuple(known.values()), targets=targets)
        named |= {member.name: member.login for member in roster.members}
        snapshot.members = frozenset(member.name for member in roster.members)
    snapshot.roster = roster
    named = dict(_siblings(snapshot)) | named
    wave = [Member(name, login) for name, login in named.items() if name not in snapshot.specs]
    return wave or [
        Member(name) for name in select(snapshot, intent).wanted if name not in snapshot.specs
    ]


def _rosters(snapshot: Snapshot) -> list[Roster]:
    """The rosters of the cluster that the config's first node with a record belongs to."""
    order = dict.fromkeys((snapshot.layout.head, *snapshot.layout.logins, *snapshot.specs))
    states = (snapshot.states[name] for name in order if name in snapshot.states)
    rosters = [state.record.roster for state in states if state.record]
    return [each for each in rosters if each.cluster_id == rosters[0].cluster_id]


def _siblings(snapshot: Snapshot) -> Iterable[tuple[str, Login]]:
    """Finds a node again after the config has begun to write its host another way."""
    if snapshot.roster is not None and snapshot.roster.complete:
        return
    for name, state in snapshot.states.items():
        login = snapshot.specs[name].login
        for sibling in state.siblings:
            if login is not None:
                yield sibling, attrs.evolve(login, name=sibling)


async def api_of(provider: Provider, head: Node | None) -> RayApi | None:
    if head is None or head.head.dashboard is None:
        return None
    return await provider.ray_api(head)


async def ask_for_nodes(provider: Provider, snapshot: Snapshot) -> None:
    if api := await api_of(provider, snapshot.running_head()):
        snapshot.alive = {node.node_id: node for node in await api.nodes()}


async def ask_for_work(provider: Provider, snapshot: Snapshot) -> None:
    head = snapshot.running_head()
    if head is not None and (api := await api_of(provider, head)):
        redact = Redactor.of(snapshot.layout.config, head.head.token)
        names = {
            state.raylet.node_id: name for name, state in snapshot.states.items() if state.raylet
        }
        snapshot.work = name_work(await api.work(), names, redact)


def name_work(work: Iterable[Work], names: Mapping[str, str], redact: Redactor) -> tuple[Work, ...]:
    return tuple(
        Work(each.kind, each.id, redact(each.name)[:80], names.get(each.node or ""))
        for each in work
    )
