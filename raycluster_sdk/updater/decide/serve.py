"""What Serve and its front door need, beyond the changes of their settings."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.serve import FIXED_KEYS, door_port
from raycluster_sdk.errors import some
from raycluster_sdk.model.door import FULL_WEIGHT, Backend, DoorState, FrontDoor, side_of
from raycluster_sdk.model.facts import Target
from raycluster_sdk.model.names import digest, join_address, split_address
from raycluster_sdk.model.plan import Action, Change, Conflict
from raycluster_sdk.model.ray_api import RayNode
from raycluster_sdk.model.serve import RUNNING, Application, with_option
from raycluster_sdk.model.service import Launcher
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.services import launcher_for

if TYPE_CHECKING:
    from raycluster_sdk.updater.decide.resolve import LocalFiles
    from raycluster_sdk.updater.decide.snapshot import Snapshot

# Sums of fractions are not exact.
_SLACK = 1e-6
_SURGE_PERCENT = 20


def serve_settings(config: ClusterConfig, document: Mapping[str, Any] | None) -> dict[str, Any]:
    """The head's settings that come from `serve`."""
    if config.serve is None or document is None:
        return {}
    ours = ("applications", "proxy_location")
    given = {key: value for key, value in document.items() if key not in ours and value is not None}
    http = {k: v for k, v in given.get("http_options", {}).items() if k not in ("host", "port")}
    given["http_options"] = http
    named = ({"name": "default", **each} for each in document["applications"])
    return {
        "front_door": join_address(config.serve.host, door_port(config, document)),
        "applications": {each["name"]: each for each in named},
        "serve_options": {key: value for key, value in given.items() if key not in FIXED_KEYS},
        "serve_proxy": {key: given[key] for key in FIXED_KEYS if given.get(key)},
    }


def wanted_door(spec: NodeSpec) -> FrontDoor | None:
    address = split_address(spec.settings.front_door or "")
    restart = any(each.needs_boot for each in spec.settings.services)
    return FrontDoor(host=address[0], port=address[1], restart=restart) if address else None


def code_of(files: LocalFiles) -> str:
    """A digest of all that is mounted anywhere, since a replica may have imported any of it."""
    trees = [*files.trees.values()]
    trees += [tree for each in files.python_envs.values() for tree in each.mounts.values()]
    return digest(sorted({tree.digest for tree in trees}), 10)


def had_serve(state: NodeState) -> bool:
    """Whether the node may have applications of ours, or a place behind a door."""
    record = state.record
    return record is not None and ("front_door" in record.fields or Step.SERVE in record.pending)


def deployed_names(state: NodeState) -> set[str]:
    """The applications that a head's record lists."""
    items = state.record.fields.get("applications", ()) if state.record else ()
    return {each.shown.rpartition("=")[0] for each in items}


def door_trouble(snapshot: Snapshot) -> str:
    state, door = snapshot.states.get(snapshot.layout.head), snapshot.door
    was_seen = snapshot.layout.config.serve and state and state.raylet and snapshot.alive
    is_down = was_seen and state and had_serve(state) and not (door and door.running)
    return "the front door is not running" if is_down else ""


def serve_drift(snapshot: Snapshot, *, with_code: bool, with_health: bool) -> Iterator[Change]:
    """What live facts show on a head that stays as it is."""
    head = snapshot.layout.head
    spec, state, door = snapshot.specs[head], snapshot.states[head], snapshot.door
    wanted = wanted_door(spec)
    if wanted is None or not had_serve(state):
        return
    if door is None or not door.running:
        yield Change("front_door", "not running", "running")
    elif side_of(spec) not in (x.side for x in door.backends) or not _has_weight(door.backends):
        yield Change("front_door", "leads elsewhere", "leads to Serve")
    elif door.launcher is Launcher.PROCESS and state.lease is None and spec.login:
        launcher = launcher_for(wanted, snapshot.node(head))
        if launcher not in (None, Launcher.PROCESS):
            yield Change("front_door", door.launcher.described, launcher.described)
    if snapshot.serve is None:
        return
    code, found = code_of(snapshot.layout.files), {x.name: x for x in snapshot.serve.applications}
    for name in spec.settings.applications:
        field, application = f"applications[{name}]", found.get(name)
        if application is None or not application.code:
            yield Change(field, "deployed by hand" if application else "not deployed", "running")
        elif with_code and application.code != code:
            yield Change(field, "earlier code", "the code that is mounted now")
        elif with_health and application.state != RUNNING:
            yield Change(field, application.state.lower().replace("_", " "), "running")


def needs_new_serve(snapshot: Snapshot, reasons: Iterable[Change]) -> Change | None:
    """Serve's proxy keeps the options and the port that it started with, until Ray's state ends."""
    door = wanted_door(snapshot.specs[snapshot.layout.head])
    if door is None or snapshot.serve is None or snapshot.serve.port is None:
        return None
    if snapshot.serve.port == door.port and snapshot.specs[snapshot.layout.head].login:
        return Change(f"port {door.port}", "Serve's own proxy", "the front door")
    if any(each.field == "serve_proxy" for each in reasons):
        return Change("Serve", "started with other options", "started anew")
    return None


def serve_conflicts(snapshot: Snapshot, actions: Iterable[Action]) -> Iterator[Conflict]:
    head = snapshot.layout.head
    action = next((x for x in actions if x.node == head and Step.SERVE in x.steps), None)
    if action is None or (door := wanted_door(snapshot.specs[head])) is None:
        return
    serve, ours = snapshot.serve, snapshot.door
    held = [ours.address[1]] if ours and ours.running else []
    held += [serve.port] if serve and serve.port else []
    stays = snapshot.node(head).has_host and Step.ACQUIRE not in action.steps
    is_busy = door.port in snapshot.states[head].busy_ports and door.port not in held
    if stays and is_busy and not snapshot.dashboard_error:
        message = f"port {door.port} is in use, and the front door needs it; set another serve.port"
        yield Conflict(head, message, False)
    wanted = snapshot.specs[head].settings.applications
    others = [
        each.name
        for each in (serve.applications if serve else ())
        if each.declared and not each.code and each.name not in wanted and each.state != "DELETING"
    ]
    if others:
        message = f"deploying serve.config deletes {some(others)}, which someone else has deployed"
        yield Conflict(head, message, True)


def with_backend(door: DoorState | None, side: str, address: Target) -> list[Backend]:
    """A head gets all requests if no other takes any, and otherwise keeps the share that it has."""
    backends = door.backends if door else ()
    others = [each for each in backends if each.side != side]
    weight = next((each.weight for each in backends if each.side == side), 0)
    return [*others, Backend(side, address, weight if _has_weight(others) else FULL_WEIGHT)]


def lack_of_room(applications: Iterable[Application], nodes: Sequence[RayNode]) -> str:
    """Why the replicas cannot all run on these nodes, even if nothing else does."""
    needed = collections.defaultdict[str, float](float)
    for application in applications:
        for each in application.deployments:
            if each.wanted and not (each.bundled or any(_fits(each.resources, x) for x in nodes)):
                needs = ", ".join(f"{n:g} {name}" for name, n in each.resources.items())
                return f"no node has the {needs} of one replica of {application.name}/{each.name}"
            for name, amount in each.resources.items():
                needed[name] += amount * min(each.wanted, each.full)
    for name, amount in needed.items():
        if amount > (total := sum(node.resources.get(name, 0) for node in nodes)) + _SLACK:
            return f"the replicas need {amount:g} {name}, and the cluster has {total:g}"
    return ""


def with_surge(
    document: Mapping[str, Any], running: Sequence[Application], nodes: Sequence[RayNode]
) -> dict[str, Any]:
    """Where there is room, have new replicas start before old ones stop, since they may fail."""
    planned, chosen = list(running), []
    for application in running:
        for each in application.deployments:
            more = math.ceil(each.wanted * _SURGE_PERCENT / 100)
            extra = Application("", "", deployments=(attrs.evolve(each, wanted=more, full=more),))
            # A failed rollout has left its surge in force.
            is_ours = each.surge in (0, _SURGE_PERCENT)
            if each.running and is_ours and not lack_of_room([*planned, extra], nodes):
                planned.append(extra)
                chosen.append((application.name, each.name))
    return with_option(document, chosen, "max_surge_percent", _SURGE_PERCENT)


def _fits(resources: Mapping[str, float], node: RayNode) -> bool:
    return all(node.resources.get(name, 0) >= amount for name, amount in resources.items())


def _has_weight(backends: Iterable[Backend]) -> bool:
    return any(each.weight for each in backends)
