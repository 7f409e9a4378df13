"""A node's addresses and ports."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable

import attrs

from raycluster_sdk.config.network import parse_subnet

# Ray's services by their names in a record, each with the flag or the variable that sets its port.
HEAD_PORTS = {
    "gcs": "port",
    "dashboard": "dashboard-port",
    "client": "ray-client-server-port",
    "autoscaler_metrics": "AUTOSCALER_METRIC_PORT",
    "dashboard_metrics": "DASHBOARD_METRIC_PORT",
}
NODE_PORTS = {
    "node_manager": "node-manager-port",
    "object_manager": "object-manager-port",
    # Given 0, Ray up to 2.53 advertises one port and binds another, which breaks job logs.
    "agent": "dashboard-agent-listen-port",
    "agent_grpc": "dashboard-agent-grpc-port",
    "runtime_env_agent": "runtime-env-agent-port",
    "metrics": "metrics-export-port",
}
WORKER_PORT_FLAGS = ("min-worker-port", "max-worker-port", "worker-port-list")


@attrs.frozen
class Address:
    """One of a node's IP addresses, and the network interface that has it."""

    ip: str
    interface: str


def pick_address(addresses: Iterable[Address], wanted: str) -> Address | None:
    """The first address on an interface or in a subnet; IPv4 where there is a choice."""
    subnet = parse_subnet(wanted)
    if subnet is None:
        found = [each for each in addresses if each.interface == wanted]
    else:
        found = [each for each in addresses if ipaddress.ip_address(each.ip) in subnet]
    return min(found, key=lambda each: ":" in each.ip, default=None)
