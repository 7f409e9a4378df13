"""Which services a node should have, and how those that it has differ."""

from __future__ import annotations

from raycluster_sdk.model.plan import Change
from raycluster_sdk.model.service import Launcher, Service
from raycluster_sdk.model.state import Node


def launcher_for(service: Service, node: Node) -> Launcher | None:
    """None while the node has no machine to ask."""
    if not service.at_boot:
        return Launcher.PROCESS
    if not node.has_host:
        # Podman has no daemon that would start its containers.
        return Launcher.PROCESS if node.spec.settings.use_podman else Launcher.ENGINE
    return node.state.launcher


def service_changes(node: Node) -> list[Change]:
    """What live facts show. A change of a service's settings is found like any other."""
    wanted, had = {each.name: each for each in node.spec.settings.services}, node.state.services
    found = [
        Change(name, x.launcher.described, None) for name, x in had.items() if name not in wanted
    ]
    for name, service in wanted.items():
        launcher, state = launcher_for(service, node), had.get(name)
        after = launcher.described if launcher else "started as its machine allows"
        if state is None or not state.running:
            found.append(Change(name, state and "not running", after))
        elif state.launcher is Launcher.PROCESS and launcher not in (None, Launcher.PROCESS):
            found.append(Change(name, state.launcher.described, after))
    return found
