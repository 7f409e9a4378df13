"""The flags of the generated `ray start` command."""

from __future__ import annotations

from collections.abc import Mapping

from raycluster_sdk.config.model import ParamValue
from raycluster_sdk.model.names import compact_json, join_address
from raycluster_sdk.model.network import HEAD_PORTS, NODE_PORTS
from raycluster_sdk.model.state import Node

# Flags of `ray start` that take true or false, instead of standing alone.
_BOOLEAN_VALUED = ("include-dashboard", "include-log-monitor")
_NODE_FLAGS = {**NODE_PORTS, "min_worker": "min-worker-port", "max_worker": "max-worker-port"}


def start_parameters(
    node: Node, temp: str, *, late_dashboard: bool = False
) -> dict[str, ParamValue]:
    """Our flags, with the ports that the node's record holds, and the config's.

    With `late_dashboard`, we leave out `--include-dashboard`. Ray then goes on without waiting for
    its dashboard, and we wait instead.
    """
    spec, settings = node.spec, node.spec.settings
    ports = node.state.record.ports if node.state.record else {}
    ours: dict[str, ParamValue] = {"node-ip-address": node.state.address, "temp-dir": temp}
    # A port that the config names is in the record too, unless another head has it.
    ours |= {**settings.start_params, "temp-dir": temp}
    ours |= {flag: ports[name] for name, flag in _NODE_FLAGS.items() if name in ports}
    if not spec.is_head:
        gcs = join_address(node.head.ip, node.head.gcs_port or 0)
        return {"address": gcs, **ours}
    return {
        "head": True,
        "port": ports["gcs"],
        **({} if late_dashboard else {"include-dashboard": True}),
        # An engine can only publish a port that the container's own address listens on.
        "dashboard-host": settings.dashboard_host or ("127.0.0.1" if spec.login else "0.0.0.0"),
        "dashboard-port": ports["dashboard"],
        **ours,
        "ray-client-server-port": ports["client"],
    }


def as_flags(parameters: Mapping[str, ParamValue]) -> list[str]:
    flags = []
    for name, value in parameters.items():
        if not isinstance(value, bool) or name in _BOOLEAN_VALUED:
            flags.append(f"--{name}={value if isinstance(value, str) else compact_json(value)}")
        elif value:
            flags.append(f"--{name}")
    return flags


def port_variables(node: Node) -> dict[str, str]:
    """The head's ports for which Ray has a variable instead of a flag."""
    ports = node.state.record.ports if node.spec.is_head and node.state.record else {}
    return {
        key: str(ports[name]) for name, key in HEAD_PORTS.items() if key.isupper() and name in ports
    }
