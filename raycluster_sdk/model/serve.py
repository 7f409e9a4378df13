"""What Ray Serve runs, and the document that tells it what to run."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from raycluster_sdk.model.facts import Target
from raycluster_sdk.model.names import compact_json
from raycluster_sdk.model.spec import Settings

# In each application's environment. Serve replaces the replicas when its value changes.
CODE_VARIABLE = "RAYCLUSTER_CODE"
RUNNING, FAILED = "RUNNING", "DEPLOY_FAILED"
_SERVES_GRACE_S = 20


@attrs.frozen
class Deployment:
    """The replicas of one deployment of a Serve application.

    Attributes:
        name: Its name within the application.
        running: The replicas that take requests.
        wanted: The replicas that Serve aims for now.
        full: Those that it would aim for at a `target_capacity` of 100.
        stopping: The replicas that are finishing their requests.
        resources: What each replica reserves.
        bundled: Whether those are a placement group's, which may span nodes.
        grace_s: How long a replica that is stopped may go on with its requests.
        fresh: Those of the running replicas that began after the application's last change.
        unplaced: The replicas that are yet to get a process on a node.
        surge: Its `max_surge_percent`; None where Serve has no such option.
    """

    name: str
    running: int
    wanted: int
    full: int
    stopping: int = 0
    resources: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    bundled: bool = attrs.field(default=False, repr=False)
    grace_s: float = attrs.field(default=_SERVES_GRACE_S, repr=False)
    fresh: int = attrs.field(default=0, repr=False, eq=False)
    unplaced: int = attrs.field(default=0, repr=False)
    surge: int | None = attrs.field(default=None, repr=False)


@attrs.frozen
class Application:
    """A Ray Serve application.

    Attributes:
        name: Its name.
        state: In Serve's words: `RUNNING`, `DEPLOYING`, `DEPLOY_FAILED`, `UNHEALTHY` or `DELETING`.
        message: Why it does not run, with its replicas' own errors.
        declared: Whether it comes from a config. One from `serve.run` does not.
        route: Its route prefix; None if it takes no HTTP requests.
        deployments: Its deployments, once its code has been imported.
        code: A digest of the mounts that it was deployed with; empty unless `serve.config` had it.
    """

    name: str
    state: str
    message: str = ""
    declared: bool = True
    route: str | None = "/"
    deployments: tuple[Deployment, ...] = ()
    code: str = attrs.field(default="", repr=False)

    @property
    def running(self) -> int:
        """The replicas of all its deployments that take requests."""
        return sum(each.running for each in self.deployments)

    @property
    def wanted(self) -> int:
        """The replicas that Serve aims for."""
        return sum(each.wanted for each in self.deployments)


@attrs.frozen(kw_only=True)
class ServeState:
    """Serve on one cluster. `ServeState()` is a Serve that has not been started.

    Attributes:
        applications: Its applications.
        capacity: Its `target_capacity`, if one is set.
        port: That of its own HTTP proxy, which is fixed once it has started.
    """

    applications: tuple[Application, ...] = ()
    capacity: float | None = None
    port: int | None = None


def serve_document(settings: Settings, code: str, proxy: Target) -> dict[str, Any]:
    """What a head's Serve is sent. Only the door is to reach its proxy, so no worker has one."""
    parts = {**settings.serve_options, **settings.serve_proxy}
    applications = list(settings.applications.values())
    document: dict[str, Any] = json.loads(compact_json({**parts, "applications": applications}))
    for each in document["applications"]:
        runtime_env = each["runtime_env"] = each.get("runtime_env") or {}
        runtime_env["env_vars"] = {**(runtime_env.get("env_vars") or {}), CODE_VARIABLE: code}
    # A container with a network of its own is reached at its address.
    host = proxy[0] if proxy[0] == "127.0.0.1" else "0.0.0.0"
    http = {**document.get("http_options", {}), "host": host, "port": proxy[1]}
    return {**document, "http_options": http, "proxy_location": "HeadOnly"}


def with_grace(
    document: Mapping[str, Any], running: Iterable[Application], seconds: float
) -> dict[str, Any]:
    """Give deployments that have Serve's default `seconds` to finish their requests."""
    usual = [
        (application.name, each.name)
        for application in running
        for each in application.deployments
        if each.grace_s == _SERVES_GRACE_S < seconds
    ]
    return with_option(document, usual, "graceful_shutdown_timeout_s", seconds)


def with_option(
    document: Mapping[str, Any], deployments: Iterable[tuple[str, str]], key: str, value: object
) -> dict[str, Any]:
    """Set an option where the config does not, for deployments by their application and name."""
    changed: dict[str, Any] = json.loads(json.dumps(document))
    applications = {each["name"]: each for each in changed["applications"]}
    for application, name in deployments:
        if config := applications.get(application):
            listed = {each["name"]: each for each in config.get("deployments") or ()}
            listed.setdefault(name, {"name": name}).setdefault(key, value)
            config["deployments"] = list(listed.values())
    return changed
