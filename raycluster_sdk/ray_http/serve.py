"""Serve's routes of the dashboard."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping
from typing import Any

from raycluster_sdk.config.serve import document_secrets
from raycluster_sdk.errors import ServeError
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.serve import CODE_VARIABLE, Application, Deployment, ServeState
from raycluster_sdk.ray_http.http import Http
from raycluster_sdk.ray_http.replies import Row

PATH = "api/serve/applications/"
# A replica on a draining node serves on until its successor is ready.
TAKES_REQUESTS = ("RUNNING", "PENDING_MIGRATION")
# Serve's routes answer this where the head's own Python lacks Serve.
NOT_IMPLEMENTED = 501
# The first request has the dashboard import Serve, and the first deploy waits for its proxy.
_READ_TIMEOUT_S, _DEPLOY_TIMEOUT_S = 60, 180
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# pydantic quotes the refused value, cut so that no secret in it could be recognised.
_QUOTED_INPUT = re.compile(r" \[type=\w+, input_value=.*|\n *For further information visit .*")
_LONGEST_MESSAGE = 4000
_OPTIONS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}


async def read_state(http: Http) -> ServeState:
    details = await _details(http)
    applications = details.get("applications", {})
    return ServeState(
        applications=tuple(_application(name, row) for name, row in applications.items()),
        capacity=details.get("target_capacity"),
        port=(details.get("http_options") or {}).get("port"),
    )


async def read_applications(http: Http) -> tuple[Application, ...]:
    """Without making a dashboard load Serve on a cluster that does not use it."""
    controllers = await http.rows("actors", state="ALIVE", class_name="ServeController")
    return (await read_state(http)).applications if controllers else ()


async def deploy(http: Http, document: Mapping[str, Any]) -> None:
    status, body = await http.request("PUT", PATH, json=document, seconds=_DEPLOY_TIMEOUT_S)
    if status == NOT_IMPLEMENTED:
        raise ServeError("the head's Ray lacks Serve; install ray[serve] on every node")
    if status != 200:
        said = _QUOTED_INPUT.sub("", body.decode(errors="replace"))
        raise ServeError(f"Serve refused its config: {_shown(said, document)}")


async def set_capacity(http: Http, percent: float | None) -> None:
    """Serve has no call for this alone, so it is sent its own applications again."""
    details = await _details(http)
    rows = details.get("applications", {}).values()
    configs = [row["deployed_app_config"] for row in rows if _is_declared(row)]
    if configs := list(filter(None, configs)):
        await deploy(http, {"applications": configs, "target_capacity": percent})


async def _details(http: Http) -> Row:
    status, body = await http.request("GET", PATH, seconds=_READ_TIMEOUT_S)
    if status not in (200, NOT_IMPLEMENTED):
        raise http.failure(PATH, status, body)
    details: Row = await http.parse(body) if status == 200 else {}
    return details


def _is_declared(row: Row) -> bool:
    return bool(row.get("source") == "declarative")


def _application(name: str, row: Row) -> Application:
    config = (_is_declared(row) and row.get("deployed_app_config")) or {}
    deployments = row["deployments"]
    said = [
        row["message"],
        *(f"{x}: {y['message']}" for x, y in deployments.items() if y["message"]),
    ]
    return Application(
        name,
        row["status"],
        _shown("\n".join(filter(None, said)), config) if row["status"] != "RUNNING" else "",
        declared=_is_declared(row),
        route=row.get("route_prefix"),
        deployments=tuple(
            _deployment(x, y, row["last_deployed_time_s"]) for x, y in deployments.items()
        ),
        code=((config.get("runtime_env") or {}).get("env_vars") or {}).get(CODE_VARIABLE, ""),
    )


def _deployment(name: str, row: Row, deployed: float) -> Deployment:
    config, wanted = row["deployment_config"], row["target_num_replicas"]
    states = collections.Counter(each["state"] for each in row["replicas"])
    if scaling := config.get("autoscaling_config"):
        full = max(wanted, scaling.get("min_replicas", 1))
    else:
        full = config.get("num_replicas", wanted)
    bundles = config.get("placement_group_bundles")
    total = collections.Counter[str]()
    for each in bundles or [row.get("required_resources") or _reserved(config)]:
        total.update(each)
    return Deployment(
        name,
        running=sum(states[each] for each in TAKES_REQUESTS),
        wanted=wanted,
        full=full,
        stopping=states["STOPPING"],
        # Serve limits the replicas on a node with a resource that every node has, unlisted.
        resources={key: n for key, n in total.items() if n and not key.startswith("node:__")},
        bundled=bool(bundles),
        grace_s=config["graceful_shutdown_timeout_s"],
        fresh=sum(
            x["state"] == "RUNNING" and x["start_time_s"] > deployed for x in row["replicas"]
        ),
        unplaced=sum(x["state"] == "STARTING" and not x.get("node_id") for x in row["replicas"]),
        surge=config.get("max_surge_percent"),
    )


def _reserved(config: Row) -> Mapping[str, float]:
    options = {"num_cpus": 1, **(config.get("ray_actor_options") or {})}
    named = {name: options[key] for key, name in _OPTIONS.items() if options.get(key)}
    return {**named, **(options.get("resources") or {})}


def _shown(text: str, config: Mapping[str, Any]) -> str:
    """The cause is at the end of a traceback."""
    text = Redactor(document_secrets(config))(_COLOUR.sub("", text)).strip()
    return text if len(text) <= _LONGEST_MESSAGE else "..." + text[-_LONGEST_MESSAGE:]
