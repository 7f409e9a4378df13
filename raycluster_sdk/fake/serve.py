"""The fake's model of the applications that Serve runs from a config."""

from __future__ import annotations

import collections
import math
import secrets
from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.concurrency import now
from raycluster_sdk.model.ray_api import Resources
from raycluster_sdk.model.serve import CODE_VARIABLE, FAILED, RUNNING, Application, Deployment

_OPTIONS = {"num_cpus": "CPU", "num_gpus": "GPU"}
# A change of one of these replaces the replicas.
_CODE_KEYS = ("import_path", "runtime_env", "args")


@attrs.frozen
class Script:
    """How the replicas of an application start."""

    error: str = ""
    load_seconds: float = 0


@attrs.frozen
class Replica:
    application: str
    deployment: str
    node_id: str
    ready: float
    resources: Resources
    code: object
    id: str = attrs.field(factory=lambda: secrets.token_hex(8))


@attrs.define
class FakeServe:
    """An application has the deployments that its config lists, or else one of its own name."""

    scripts: Mapping[str, Script]
    port: int | None = None
    capacity: float | None = None
    configs: dict[str, Mapping[str, Any]] = attrs.field(factory=dict)
    replicas: list[Replica] = attrs.field(factory=list)
    errors: dict[str, str] = attrs.field(factory=dict)

    def deploy(self, document: Mapping[str, Any]) -> None:
        self.port = self.port or document.get("http_options", {}).get("port", 8000)
        self.capacity, self.errors = document.get("target_capacity"), {}
        self.configs = {each["name"]: each for each in document["applications"]}

    def settle(self, room: Mapping[str, Resources]) -> None:
        """`room` is what each node that takes replicas has, less what other work holds."""
        wanted = {
            (name, each["name"]): each for name in self.configs for each in self._deployments(name)
        }
        kept = collections.defaultdict[tuple[str, str], list[Replica]](list)
        for each in self.replicas:
            key = each.application, each.deployment
            if each.node_id not in room or key not in wanted:
                continue
            is_outdated = each.code != self._code(each.application)
            if is_outdated and (error := self._script(each.application).error):
                self.errors[each.application] = error
            elif is_outdated:
                continue
            if len(kept[key]) < self._wanted(wanted[key]):
                kept[key].append(each)
        self.replicas = [each for replicas in kept.values() for each in replicas]
        for key, deployment in wanted.items():
            for _ in range(self._wanted(deployment) - len(kept[key])):
                self._start(key[0], deployment, room)

    def applications(self) -> list[Application]:
        return [self._application(name, config) for name, config in self.configs.items()]

    def count(self, application: str, deployment: str) -> int:
        """The replicas that have a node."""
        return sum(
            (x.application, x.deployment) == (application, deployment) for x in self.replicas
        )

    def status_for(self, path: str) -> int:
        """What the proxy would answer. 408 stands for a request that waits for a replica."""
        routed = [
            each
            for each in self.applications()
            if each.route and f"{path}/".startswith(each.route.rstrip("/") + "/")
        ]
        if path.startswith("/-/") or not routed:
            return 200 if path.startswith("/-/") else 404
        found = max(routed, key=lambda each: len(each.route or ""))
        return 200 if all(each.running for each in found.deployments) else 408

    def _start(
        self, name: str, deployment: Mapping[str, Any], room: Mapping[str, Resources]
    ) -> None:
        needs, script = _resources(deployment), self._script(name)

        def count(node_id: str) -> int:
            place = name, deployment["name"], node_id
            return sum((x.application, x.deployment, x.node_id) == place for x in self.replicas)

        def fits(node_id: str) -> bool:
            there = [each.resources for each in self.replicas if each.node_id == node_id]
            return count(node_id) < (deployment.get("max_replicas_per_node") or math.inf) and all(
                room[node_id].get(key, 0) - sum(x.get(key, 0) for x in there) >= amount - 1e-9
                for key, amount in needs.items()
            )

        node_id = min(filter(fits, room), key=count, default=None)
        if node_id and script.error:
            self.errors[name] = script.error
        elif node_id and name not in self.errors:
            ready, code = now() + script.load_seconds, self._code(name)
            self.replicas.append(Replica(name, deployment["name"], node_id, ready, needs, code))

    def _application(self, name: str, config: Mapping[str, Any]) -> Application:
        deployments = tuple(
            Deployment(
                each["name"],
                running=sum(
                    (x.application, x.deployment) == (name, each["name"]) and x.ready <= now()
                    for x in self.replicas
                ),
                wanted=self._wanted(each),
                full=_full(each),
                resources=_resources(each),
                grace_s=each.get("graceful_shutdown_timeout_s", 20),
            )
            for each in self._deployments(name)
        )
        state = RUNNING if all(x.running == x.wanted for x in deployments) else "DEPLOYING"
        return Application(
            name,
            FAILED if name in self.errors else state,
            self.errors.get(name, ""),
            route=config.get("route_prefix", "/"),
            deployments=deployments,
            code=config.get("runtime_env", {}).get("env_vars", {}).get(CODE_VARIABLE, ""),
        )

    def _deployments(self, name: str) -> list[Mapping[str, Any]]:
        return self.configs[name].get("deployments") or [{"name": name}]

    def _wanted(self, deployment: Mapping[str, Any]) -> int:
        """As in Serve, a count is rounded half up, and only a capacity of 0 leaves none."""
        full = _full(deployment)
        if self.capacity is None or not full:
            return full
        return max(1, int(full * self.capacity / 100 + 0.5)) if self.capacity else 0

    def _code(self, name: str) -> object:
        return [self.configs[name].get(key) for key in _CODE_KEYS]

    def _script(self, name: str) -> Script:
        return self.scripts.get(name, Script())


def _full(deployment: Mapping[str, Any]) -> int:
    count, scaling = deployment.get("num_replicas"), deployment.get("autoscaling_config") or {}
    return count if isinstance(count, int) else scaling.get("min_replicas", 1)


def _resources(deployment: Mapping[str, Any]) -> Resources:
    options = {"num_cpus": 1, **(deployment.get("ray_actor_options") or {})}
    named = {name: options[key] for key, name in _OPTIONS.items() if options.get(key)}
    return {**named, **(options.get("resources") or {})}
