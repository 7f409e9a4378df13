"""Serve's own config: reading it, what is refused in it, and its secrets."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raycluster_sdk.config.findings import Finding, Invalid, KeyPath, closest
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.redaction import is_secret
from raycluster_sdk.config.textfile import read_text
from raycluster_sdk.errors import ConfigError

# Serve takes these when it starts, and ignores or refuses a later change.
FIXED_KEYS = ("http_options", "grpc_options", "controller_options", "tracing_config")
_KEYS = (*FIXED_KEYS, "applications", "proxy_location", "logging_config", "target_capacity")
_USUAL_PORT = 8000
# Serve ignores a key that it does not know, and a newer Ray may know more than these.
_KEYS_OF = {
    "an application": """
        name route_prefix import_path runtime_env host port deployments autoscaling_policy args
        logging_config external_scaler_enabled
    """,
    "a deployment": """
        name num_replicas max_ongoing_requests max_queued_requests backpressure_config user_config
        autoscaling_config graceful_shutdown_wait_loop_s graceful_shutdown_timeout_s
        health_check_period_s health_check_timeout_s ray_actor_options placement_group_bundles
        placement_group_strategy placement_group_bundle_label_selector max_replicas_per_node
        logging_config request_router_config gang_scheduling_config deployment_actors
        rolling_update_percentage max_surge_percent
    """,
    "ray_actor_options": """
        runtime_env num_cpus num_gpus memory object_store_memory resources accelerator_type
        label_selector fallback_strategy
    """,
}


def read_document(config: ClusterConfig, path: Path | None = None) -> Mapping[str, Any]:
    """`serve.config` as a mapping, from its file if it names one."""
    from raycluster_sdk.config.document import line_of, parse_all
    from raycluster_sdk.config.hosts import local_path
    from raycluster_sdk.config.structure import free_form

    assert config.serve is not None
    if not isinstance(config.serve.config, str):
        return config.serve.config
    path, faults, document = path or local_path(config, config.serve.config), list[Finding](), None
    try:
        documents = parse_all(read_text(path), faults, [])
        if len(documents) != 1 or not isinstance(document := documents[0][1], Mapping):
            raise Invalid("expected Serve's config: one YAML document, with `applications`")
        frozen: Mapping[str, Any] = free_form(document)
        faults += check_document(frozen)
    except Invalid as invalid:
        faults += invalid.findings
    if faults:
        lines = (document and line_of(document, fault.path) for fault in faults)
        raise ConfigError(x.problem(str(path), n) for x, n in zip(faults, lines, strict=True))
    return frozen


def check_document(document: Mapping[str, Any] | str) -> Iterator[Finding]:
    """What we rely on, what Serve would pass over in silence, and slips that cost a start."""
    if isinstance(document, str):
        return
    for key, value in document.items():
        if key not in _KEYS and (meant := closest(key, _KEYS)):
            yield Finding((key,), f"unknown key; did you mean {meant!r}?")
        elif key in FIXED_KEYS and not isinstance(value, Mapping | None):
            yield Finding((key,), "must be a mapping")
    if document.get("proxy_location") in ("Disabled", "NoServer"):
        yield Finding(("proxy_location",), "the front door needs Serve's proxy; remove this key")
    if isinstance(http := document.get("http_options"), Mapping):
        if http.get("ssl_certfile"):
            message = "the front door speaks plain HTTP to Serve; end TLS in front of the door"
            yield Finding(("http_options", "ssl_certfile"), message)
        if (port := http.get("port")) is not None and not (type(port) is int and 0 < port < 65536):
            yield Finding(("http_options", "port"), "must be from 1 to 65535")
    applications = document.get("applications")
    if not isinstance(applications, tuple):
        yield Finding(("applications",), "must be a list of applications, each with an import_path")
        return
    seen = set[tuple[str, object]]()
    for index, each in enumerate(applications):
        yield from _check_application(each, ("applications", index), seen)


def _check_application(
    application: object, path: KeyPath, seen: set[tuple[str, object]]
) -> Iterator[Finding]:
    if not isinstance(application, Mapping) or not isinstance(application.get("import_path"), str):
        yield Finding(path, "needs an import_path, such as `module:app`")
        return
    yield from _stray_keys(application, "an application", path)
    if not re.fullmatch(r"[^:]+[:.][^:]+", application["import_path"]):
        yield Finding((*path, "import_path"), "must name a module and a variable, as `module:app`")
    for key, default in (("name", "default"), ("route_prefix", "/")):
        value = application.get(key, default)
        if value is None and key == "route_prefix":
            continue
        if not (isinstance(value, str) and value):
            yield Finding((*path, key), "must be text")
        elif key == "route_prefix" and not re.fullmatch(r"/([^{}]*[^{}/])?", value):
            yield Finding((*path, key), "must be like / or /api: no slash at its end, no wildcard")
        elif (key, value) in seen:
            yield Finding((*path, key), f"another application has {value!r} too")
        else:
            seen.add((key, value))
    runtime_env = application.get("runtime_env") or {}
    if not (
        isinstance(runtime_env, Mapping) and isinstance(runtime_env.get("env_vars") or {}, Mapping)
    ):
        yield Finding((*path, "runtime_env"), "must be a mapping, and so must its env_vars")
    deployments = application.get("deployments") or ()
    if not isinstance(deployments, tuple) or not all(
        isinstance(each, Mapping) and isinstance(each.get("name"), str) for each in deployments
    ):
        yield Finding((*path, "deployments"), "must be a list of deployments, each with a name")
        return
    for index, each in enumerate(deployments):
        yield from _check_deployment(each, (*path, "deployments", index))


def _check_deployment(deployment: Mapping[str, Any], path: KeyPath) -> Iterator[Finding]:
    yield from _stray_keys(deployment, "a deployment", path)
    if isinstance(options := deployment.get("ray_actor_options"), Mapping):
        yield from _stray_keys(options, "ray_actor_options", (*path, "ray_actor_options"))
    count = deployment.get("num_replicas")
    if count is not None and not re.fullmatch(r"auto|\d+(\.0)?", str(count)):
        yield Finding((*path, "num_replicas"), "must be a number of replicas, or auto")


def _stray_keys(section: Mapping[str, Any], kind: str, path: KeyPath) -> Iterator[Finding]:
    known = _KEYS_OF[kind].split()
    for key in section:
        # Older files give a deployment its application's route.
        if key in known or key == "route_prefix":
            continue
        if home := next((name for name, keys in _KEYS_OF.items() if key in keys.split()), None):
            yield Finding((*path, key), f"Serve would ignore this here; it belongs in {home}")
        elif meant := closest(key, known, cutoff=0.85):
            yield Finding((*path, key), f"unknown key; did you mean {meant!r}?")


def door_port(config: ClusterConfig, document: Mapping[str, Any]) -> int:
    assert config.serve is not None
    return config.serve.port or (document.get("http_options") or {}).get("port") or _USUAL_PORT


def document_secrets(value: object, name: str = "", *, is_users: bool = False) -> Iterator[str]:
    """What looks like a secret among the values that the user's code is given."""
    if isinstance(value, Mapping):
        is_users = is_users or name in ("env_vars", "args", "user_config")
        for key, each in value.items():
            yield from document_secrets(each, str(key), is_users=is_users)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from document_secrets(each, name, is_users=is_users)
    elif is_users and value is not None and is_secret(name, text := _text(value)):
        yield text


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
