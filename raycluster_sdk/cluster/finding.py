"""Finding the clusters on some hosts, without their configs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from raycluster_sdk.config.model import AuthConfig, Host
from raycluster_sdk.interrupts import interruptible
from raycluster_sdk.providers.protocol import Provider

if TYPE_CHECKING:
    from raycluster_sdk.cluster.search import Sighting


@attrs.frozen
class FoundCluster:
    """A cluster that has something on the hosts that were searched.

    Attributes:
        name: Its `cluster_name`.
        head: The head's name, as its config writes it.
        nodes: The names of its nodes, the head first. If no node that knows them all was searched,
            some may be missing.
        hosts: The searched hosts on which it has a node.
        running: Those of them on which its Ray runs.
    """

    name: str
    head: str
    nodes: tuple[str, ...]
    hosts: tuple[str, ...]
    running: tuple[str, ...]


@interruptible
async def find_clusters(
    hosts: Sequence[str | Host],
    auth: AuthConfig | Mapping[str, Any] | None = None,
    *,
    provider: Provider | None = None,
    skip_unreachable: bool = False,
) -> list[FoundCluster]:
    """List the clusters of this library that the login's user has on some hosts. It only reads.

    Args:
        hosts: The hosts, written as in `provider.worker_ips`.
        auth: How to log in, as in a config's `auth`.
        provider: What reaches the hosts; by default, SSH.
        skip_unreachable: Pass over a host that does not answer, instead of raising.

    Returns:
        The clusters, running or not, by name. Two of one name are listed apart.

    Raises:
        ConfigError: A host or `auth` is malformed.
        UnreachableError: A host does not answer.
    """
    # The machinery is loaded on use, to keep the library's import quick.
    from raycluster_sdk.cluster.search import search

    clusters: dict[str, list[Sighting]] = {}
    for each in await search(hosts, auth or {}, provider, skip_unreachable=skip_unreachable):
        clusters.setdefault(each.roster.cluster_id, []).append(each)
    return sorted(map(_cluster, clusters.values()), key=lambda each: (each.name, each.head))


def _cluster(seen: Sequence[Sighting]) -> FoundCluster:
    newest = max(seen, key=lambda each: (each.roster.generation, each.roster.complete))
    rosters = [newest.roster] if newest.roster.complete else [each.roster for each in seen]
    members = [member.name for roster in rosters for member in roster.members]
    return FoundCluster(
        name=newest.cluster,
        head=newest.roster.head,
        nodes=tuple(dict.fromkeys((newest.roster.head, *members, *(each.node for each in seen)))),
        hosts=tuple(dict.fromkeys(each.host for each in seen)),
        running=tuple(dict.fromkeys(each.host for each in seen if each.running)),
    )
