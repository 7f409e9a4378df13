"""From a snapshot to what Prometheus is to scrape."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.names import join_address, slug
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.updater.decide.ports import PortChooser
from raycluster_sdk.updater.decide.snapshot import Snapshot

# For a node whose port cannot be told. Nothing listens there, so its target is down.
_NO_PORT = 9


def chose_own_port(state: NodeState) -> bool:
    """Whether only Ray can tell where a running node exports."""
    record = state.record
    told = record and "metrics" in record.ports and "start_commands" not in record.fields
    return state.raylet is not None and not told


def targets(snapshot: Snapshot, rays_ports: Mapping[str, int]) -> list[dict[str, Any]]:
    """The `static_configs`: one for each member, dead or alive, but for those that are cordoned.

    `rays_ports` are the ports that Ray lists, by its ids of nodes.
    """
    chooser = PortChooser(snapshot)
    in_use = {state.raylet.ip for state in snapshot.states.values() if state.raylet}
    head = snapshot.roster.head if snapshot.roster else snapshot.layout.head
    found: list[dict[str, Any]] = []
    for name, spec in snapshot.specs.items():
        if name not in snapshot.members or (
            name in snapshot.cordoned and not snapshot.is_running(name)
        ):
            continue
        state = snapshot.states.get(name, NodeState())
        if name != head and state.has_other_side and not state.is_in_service:
            continue
        record, raylet = state.record, state.raylet
        ports = dict(record.ports if record else {})
        if not ports and snapshot.layout.allows(name):
            # The same nodes get the same ports, so these are the ones that a silent host has.
            with contextlib.suppress(ConfigError):
                ports = dict(chooser.ports(name))
        if raylet and raylet.node_id in rays_ports:
            ports["metrics"] = rays_ports[raylet.node_id]
        ip = (raylet.ip if raylet else state.address) or (
            spec.login and (spec.login.ray_ip or spec.login.address)
        )
        # Another container may have got the address of one that has stopped.
        if not ip and record and record.address not in in_use:
            ip = record.address
        services = ["metrics"]
        if name == head and not spec.settings.start_params.get("no-monitor"):
            services.append("autoscaler_metrics")
        if name == head and not (state.head and state.head.without_dashboard):
            services.append("dashboard_metrics")
        host = ip or f"{slug(name)}.invalid"
        addresses = (join_address(host, ports.get(each, _NO_PORT)) for each in services)
        group = record.shown("group") if record and record.fields else spec.settings.group
        labels = {
            # Ray's dashboards filter by this one.
            "ray_io_cluster": spec.cluster,
            "ray_io_node": name,
            "ray_io_node_type": "head" if name == head else "worker",
            "ray_io_group": group or "head",
        }
        found.append({"targets": list(dict.fromkeys(addresses)), "labels": labels})
    return sorted(
        found,
        key=lambda each: (each["labels"]["ray_io_node"] != head, each["labels"]["ray_io_node"]),
    )
