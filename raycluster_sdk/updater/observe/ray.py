"""Completing a snapshot with the answers of the running Ray."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.model.door import DoorState
from raycluster_sdk.model.ray_api import RayApi, Work
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.serve import ServeState
from raycluster_sdk.model.state import Node
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.snapshot import Snapshot

_LONGEST_NAME = 80


async def api_of(provider: Provider, head: Node | None) -> RayApi | None:
    if head is None or head.head.dashboard is None:
        return None
    return await provider.driver(head).ray_api()


async def with_nodes(provider: Provider, snapshot: Snapshot) -> Snapshot:
    """Add the nodes that Ray lists, if there is a dashboard to ask, and what `serve` needs."""
    api = await api_of(provider, snapshot.gcs_node)
    if api is None:
        return await _with_serve(provider, snapshot, api)
    found: list[Any] = await gather(_with_serve(provider, snapshot, api), api.nodes())
    known: Snapshot = found[0]
    return attrs.evolve(known, alive={node.node_id: node for node in found[1]})


async def _with_serve(provider: Provider, snapshot: Snapshot, api: RayApi | None) -> Snapshot:
    head = snapshot.layout.head
    if head not in snapshot.states or snapshot.layout.config.serve is None:
        return snapshot

    async def serve() -> ServeState | None:
        # A controller that is recovering is no reason to change anything.
        with contextlib.suppress(UnreachableError):
            return await api.serve() if api else None
        return None

    async def door() -> DoorState | None:
        node = snapshot.node(head)
        return None if node.state.lacks_machine else await provider.driver(node).door().state()

    found: list[Any] = await gather(serve(), door())
    return attrs.evolve(snapshot, serve=found[0], door=found[1])


async def with_work(provider: Provider, snapshot: Snapshot) -> Snapshot:
    """Add the user's work, if there is a dashboard to ask. This is slow on a busy cluster."""
    head = snapshot.gcs_node
    if head is None or (api := await api_of(provider, head)) is None:
        return snapshot
    redact = Redactor.of(snapshot.layout.config, head.head.token)
    names = {state.raylet.node_id: name for name, state in snapshot.states.items() if state.raylet}
    return attrs.evolve(snapshot, work=name_work(await api.work(), names, redact))


async def with_placement_groups(provider: Provider, snapshot: Snapshot) -> Snapshot:
    if (api := await api_of(provider, snapshot.gcs_node)) is None:
        return snapshot
    names = {state.raylet.node_id: name for name, state in snapshot.states.items() if state.raylet}
    groups = (
        frozenset(names[x] for x in ids if x in names) for ids in await api.placement_groups()
    )
    return attrs.evolve(snapshot, placement_groups=tuple(dict.fromkeys(groups)))


def name_work(work: Iterable[Work], names: Mapping[str, str], redact: Redactor) -> tuple[Work, ...]:
    """The user's work as plans and results show it, given our `names` for Ray's node ids."""
    named = []
    for each in work:
        if each.deployments:
            # Serve's controller stands for its applications, which need not have a replica.
            applications = dict.fromkeys(deployment.application for deployment in each.deployments)
            named += [Work("application", x, x, job=each.job, application=x) for x in applications]
        elif not each.internal:
            name, node = redact(each.name)[:_LONGEST_NAME], names.get(each.node or "")
            named.append(attrs.evolve(each, name=name, node=node, deployments=()))
    return tuple(named)
