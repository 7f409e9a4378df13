"""Reading the records of all clusters from some hosts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.concurrency import for_each
from raycluster_sdk.config.model import AuthConfig, ClusterConfig, Host, ProviderConfig
from raycluster_sdk.errors import ConfigError, EngineError, RayClusterError, UnreachableError
from raycluster_sdk.model.names import slug
from raycluster_sdk.model.record import Record, Roster
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.providers.protocol import Provider, check_provider
from raycluster_sdk.providers.registry import built_in
from raycluster_sdk.updater.checks.asking import Unchecked, ask
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.sides import side_of_roster
from raycluster_sdk.updater.observe.nodes import observe


@attrs.frozen
class Sighting:
    """One node on one of the searched hosts."""

    host: str
    cluster: str
    node: str
    roster: Roster
    running: bool


async def search(
    hosts: Sequence[str | Host],
    auth: AuthConfig | Mapping[str, Any],
    provider: Provider | None,
    *,
    skip_unreachable: bool,
) -> list[Sighting]:
    if isinstance(hosts, str) or not isinstance(hosts, Sequence):
        raise ConfigError(f"hosts must be a list of hosts, not a {type(hosts).__name__}")
    check_provider(provider)
    # A constructor takes a dict for any section.
    keys: dict[str, Any] = {"auth": auth}
    layouts = [Layout(ClusterConfig(provider=ProviderConfig(head_ip=x), **keys)) for x in hosts]
    specs = {layout.head: layout.spec(layout.head) for layout in layouts}
    found: dict[str, list[Sighting]] = {name: [] for name in specs}
    reaching = provider or built_in("local")()

    async def visit(spec: NodeSpec) -> None:
        try:
            found[spec.name] = await _search_host(reaching, spec)
        except UnreachableError:
            if not skip_unreachable:
                raise

    await reaching.open()
    try:
        await for_each(specs.values(), visit)
    finally:
        await reaching.close()
    return [each for sightings in found.values() for each in sightings]


async def _search_host(provider: Provider, spec: NodeSpec) -> list[Sighting]:
    node = Node(spec, NodeState(), Head())
    try:
        stored = await ask(node, provider.driver(node).stored_records())
    except Unchecked as error:
        known = isinstance(error.cause, RayClusterError)
        raise (error.cause if known else UnreachableError(spec.name, str(error))) from None
    sightings = [
        await _sight(provider, spec, each.record, each.cluster_folder, each.node_folder)
        for each in stored
    ]
    # Hosts that share a home folder see each other's records.
    here = [each for each in sightings if each.running or each.node == spec.name]
    placed = {each.roster.cluster_id for each in here}
    return here + [each for each in sightings if each.roster.cluster_id not in placed]


async def _sight(
    provider: Provider, host: NodeSpec, record: Record, cluster_folder: str, node_folder: str
) -> Sighting:
    """A record of release 0.1 names neither its cluster nor its node; its folders do."""
    names = (host.name, *(member.name for member in record.roster.members))
    node = record.node or next((x for x in names if slug(x) == node_folder), node_folder)
    config = attrs.evolve(host.config, cluster_name=record.cluster or cluster_folder)
    try:
        spec = attrs.evolve(host, name=node, config=config, side=side_of_roster(record.roster))
        state = await observe(provider, spec, None)
        running = state.raylet is not None
    except EngineError:
        # Its container's engine is down.
        running = False
    return Sighting(host.name, config.cluster_name, node, record.roster, running)
