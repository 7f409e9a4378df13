"""The flags of the generated `ray start` command."""

from __future__ import annotations

import random
from collections.abc import Mapping

from raycluster_sdk.config.model import ParamValue
from raycluster_sdk.model.names import compact_json, join_address
from raycluster_sdk.model.state import Node

# Flags of `ray start` that take true or false, instead of standing alone.
_BOOLEAN_VALUED = ("include-dashboard", "include-log-monitor")


def start_parameters(node: Node, temp: str) -> dict[str, ParamValue]:
    spec, settings = node.spec, node.spec.settings
    # Dynamic ports let nodes share a machine.
    ours: dict[str, ParamValue] = {
        "node-ip-address": node.state.address,
        "temp-dir": temp,
        "dashboard-agent-listen-port": _agent_port(node),
    }
    if (
        not {"min-worker-port", "max-worker-port", "worker-port-list"}
        & settings.start_params.keys()
    ):
        ours |= {"min-worker-port": 0, "max-worker-port": 0}
    if not spec.is_head:
        gcs = join_address(node.head.ip, node.head.gcs_port or 0)
        return {"address": gcs, **ours, **settings.start_params}
    ports = node.state.record.ports if node.state.record else {}
    return {
        "head": True,
        "port": ports["gcs"],
        "include-dashboard": True,
        # An engine can only publish a port that the container's own address listens on.
        "dashboard-host": settings.dashboard_host or ("127.0.0.1" if spec.login else "0.0.0.0"),
        "dashboard-port": ports["dashboard"],
        "ray-client-server-port": ports["client"],
        **ours,
        **settings.start_params,
    }


def _agent_port(node: Node) -> int:
    """Given 0, Ray up to 2.53 advertises one port and binds another, which breaks job logs."""
    ports = node.state.record.ports if node.state.record else {}
    taken = {*node.state.busy_ports, *ports.values()}
    return random.SystemRandom().choice([n for n in range(32000, 32768) if n not in taken])


def as_flags(parameters: Mapping[str, ParamValue]) -> list[str]:
    flags = []
    for name, value in parameters.items():
        if not isinstance(value, bool) or name in _BOOLEAN_VALUED:
            flags.append(f"--{name}={value if isinstance(value, str) else compact_json(value)}")
        elif value:
            flags.append(f"--{name}")
    return flags


def port_variables(node: Node) -> dict[str, str]:
    ports = node.state.record.ports if node.spec.is_head and node.state.record else {}
    names = {
        "AUTOSCALER_METRIC_PORT": "autoscaler_metrics",
        "DASHBOARD_METRIC_PORT": "dashboard_metrics",
    }
    return {variable: str(ports[name]) for variable, name in names.items() if name in ports}
