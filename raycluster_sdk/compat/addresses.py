"""Finding nodes, and their addresses."""

from __future__ import annotations

import ipaddress
from collections.abc import Sequence

from raycluster_sdk.blocking import Cluster
from raycluster_sdk.compat.configs import ConfigSource, load
from raycluster_sdk.config.hosts import Login, logins
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import NotRunningError, UnreachableError, some
from raycluster_sdk.model.status import NodeCondition, NodeStatus


class _NoClusterError(NotRunningError, RuntimeError):
    """Scripts written for Ray catch `RuntimeError`."""


def get_head_node_ip(cluster_config: ConfigSource) -> str:
    """Find the head's address.

    Args:
        cluster_config: A dict, the path of a YAML file, or a `ClusterConfig`.

    Returns:
        The address in the config or, for a host name or a container, the one that Ray uses.

    Raises:
        ConfigError: The config is invalid.
        NotRunningError: There is no cluster. This one is also a `RuntimeError`, as in Ray.
        UnreachableError: The head cannot be reached.
    """
    with Cluster(load(cluster_config)) as cluster:
        return _addresses(cluster.config, [find_node(cluster)])[0]


def get_worker_node_ips(cluster_config: ConfigSource) -> list[str]:
    """Find the addresses of the workers on which Ray runs.

    Args:
        cluster_config: A dict, the path of a YAML file, or a `ClusterConfig`.

    Returns:
        Addresses as `get_head_node_ip` gives them. Empty if there is no cluster.

    Raises:
        ConfigError: The config is invalid.
        UnreachableError: The head cannot be reached.
    """
    with Cluster(load(cluster_config)) as cluster:
        workers = _nodes(cluster)[1:]
        return _addresses(cluster.config, [node for node in workers if node.node_id])


def find_node(cluster: Cluster, address: str | None = None) -> NodeStatus:
    """The head, or the node that goes by this address or name."""
    config, nodes = cluster.config, _nodes(cluster)
    if nodes[0].state is NodeCondition.ABSENT:
        raise _NoClusterError(
            f"the head of cluster {config.cluster_name} was not found; call"
            " create_or_update_cluster first"
        )
    if not address:
        return nodes[0]
    present = [node for node in nodes if node.state is not NodeCondition.ABSENT]
    by_name = {login.name: login for login in logins(config)}
    # Hosts behind one address differ only by their names, so those are tried first.
    for node in sorted(present, key=lambda node: node.name != address):
        login = by_name.get(node.name)
        if address in (node.name, node.address, *((login.address, login.ray_ip) if login else ())):
            return node
    known = some(_addresses(config, present))
    raise NotRunningError(f"cluster {config.cluster_name} has no node {address!r}; it has {known}")


def _nodes(cluster: Cluster) -> tuple[NodeStatus, ...]:
    nodes = cluster.status().nodes
    head = nodes[0]
    if head.state is NodeCondition.UNREACHABLE:
        raise UnreachableError(head.name, head.detail.removeprefix(f"cannot reach {head.name}: "))
    return nodes


def _address(config: ClusterConfig, node: NodeStatus, login: Login | None) -> str:
    """The address to log in at. A name may be an SSH alias, so Ray's address stands in for it."""
    if login is None:
        return node.address or node.name
    provider, is_head = config.provider, node.role == "head"
    internal = provider.use_internal_ips and not (is_head and provider.use_external_head_ip)
    if internal and login.ray_ip:
        return login.ray_ip
    if _is_ip(login.address) or (is_head and provider.external_head_ip and not internal):
        return login.address
    return node.address or login.address


def _addresses(config: ClusterConfig, nodes: Sequence[NodeStatus]) -> list[str]:
    by_name = {login.name: login for login in logins(config)}
    return [_address(config, node, by_name.get(node.name)) for node in nodes]


def _is_ip(address: str) -> bool:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return False
    return True
