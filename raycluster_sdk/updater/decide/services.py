"""Which services a node should have, and how those that it has differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from raycluster_sdk.model.plan import Action, Change, Conflict
from raycluster_sdk.model.service import Launcher, Service
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.steps import Step

if TYPE_CHECKING:
    from raycluster_sdk.updater.decide.snapshot import Snapshot


def launcher_for(service: Service, node: Node) -> Launcher | None:
    """None while the node has no machine to ask."""
    lease = node.state.lease
    if not service.at_boot or (lease and lease.is_job):
        return Launcher.PROCESS
    if not node.has_host:
        # Podman has no daemon that would start its containers.
        returns = service.needs_boot and not node.spec.settings.use_podman
        return Launcher.ENGINE if returns else Launcher.PROCESS
    return node.state.launcher


def service_changes(node: Node) -> list[Change]:
    """What live facts show. A change of a service's settings is found like any other."""
    wanted, had = {each.name: each for each in node.spec.settings.services}, node.state.services
    found = [Change(x, had[x].launcher.described, None) for x in had if x not in wanted]
    for name, service in wanted.items():
        launcher, state = launcher_for(service, node), had.get(name)
        after = launcher.described if launcher else "started as its machine allows"
        if state is None or not state.running:
            found.append(Change(name, "not running" if state else None, after))
        elif state.launcher is Launcher.PROCESS and launcher not in (None, Launcher.PROCESS):
            found.append(Change(name, state.launcher.described, after))
    return found


def why_no_return(node: Node) -> str:
    """Why a service that must come back from a reboot would not; empty if it would.

    A batch job ends with its host, so there is nothing to come back to.
    """
    lease, services = node.state.lease, node.spec.settings.services
    stuck = [x for x in services if x.needs_boot and launcher_for(x, node) is Launcher.PROCESS]
    if not stuck or (lease and lease.is_job):
        return ""
    remedy = (
        "Install and start cron there, or have `loginctl enable-linger` run for this user"
        if node.has_host
        else "Podman starts no container at boot; use Docker, or list the host"
    )
    return (
        f"supervise.restart needs a way to start the {stuck[0].name} after a reboot, and this node"
        f" has none. {remedy}; or leave `restart` out"
    )


def service_conflicts(snapshot: Snapshot, actions: Iterable[Action]) -> Iterator[Conflict]:
    """Initialization commands may yet install cron, and a new machine may have it."""
    for action in actions:
        steps = set(action.steps)
        is_known = Step.SERVICES in steps and steps.isdisjoint((Step.INITIALIZE, Step.ACQUIRE))
        if is_known and (why := why_no_return(snapshot.node(action.node))):
            yield Conflict(action.node, why, False)
