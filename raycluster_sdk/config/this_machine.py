"""The config of a cluster whose nodes are all processes on this machine."""

from __future__ import annotations

import ipaddress
import itertools
import os
import shlex
import sysconfig
from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.config.hosts import written_counts, written_initial_counts
from raycluster_sdk.config.limits import MAX_LOCAL_WORKERS
from raycluster_sdk.config.loading import load_dict
from raycluster_sdk.config.model import (
    DEFAULT_GROUP,
    ClusterConfig,
    Host,
    ProviderConfig,
    RayConfig,
)
from raycluster_sdk.config.storage import is_uri
from raycluster_sdk.config.writing import plain
from raycluster_sdk.errors import ConfigError, Problem

# Ray replaces 127.0.0.1 with the machine's outward address, but leaves the rest alone.
_HEAD = ipaddress.IPv4Address("127.0.0.2")
_OBJECT_STORE = {"object-store-memory": 200 * 1024 * 1024}
_DECIDED = {
    "cluster_name": "pass it as `name`",
    "min_workers": "pass it as `workers`",
    "provider": "use ClusterConfig(...) for other hosts",
}


def local_config(
    name: str, workers: int, max_workers: int | None, keys: Mapping[str, Any]
) -> ClusterConfig:
    if taken := [key for key in _DECIDED if key in keys]:
        raise ConfigError(Problem(f"is set by local(); {_DECIDED[key]}", key) for key in taken)
    if isinstance(workers, int):
        _check_count(workers)
    storage = keys.get("shared_storage")
    if storage and isinstance(storage, str | os.PathLike) and not is_uri(str(storage)):
        keys = {**keys, "shared_storage": os.path.abspath(os.path.expanduser(storage))}
    # A first pass with counted nodes checks and normalises what the caller gave.
    counts = {"min_workers": workers, "max_workers": max_workers}
    given = load_dict({"cluster_name": name, "provider": {"type": "fake"}, **counts, **keys})
    scripts = shlex.quote(sysconfig.get_path("scripts"))
    return attrs.evolve(
        given,
        provider=ProviderConfig(head_ip=str(_HEAD), worker_ips=_workers(given)),
        min_workers=None if max_workers is None and given.initial_count is None else workers,
        activate=f'export PATH={scripts}:"$PATH"'
        if keys.get("activate") is None
        else given.activate,
        ray=_ray(given, plain(keys.get("ray")) or {}),
    )


def _check_count(workers: int) -> None:
    if workers > MAX_LOCAL_WORKERS:
        raise ConfigError(f"local() takes at most {MAX_LOCAL_WORKERS:,} workers")


def _workers(config: ClusterConfig) -> list[str | Host]:
    first = written_initial_counts(config)
    sizes = {
        group: max(least or 0, most or 0, first.get(group, 0))
        for group, (least, most) in written_counts(config).items()
    }
    _check_count(sum(sizes.values()))
    addresses = (str(_HEAD + offset) for offset in itertools.count(1))
    return [
        address if group == DEFAULT_GROUP else Host(address, group=group)
        for group, size in sizes.items()
        for address in itertools.islice(addresses, size)
    ]


def _ray(config: ClusterConfig, written: Mapping[str, Any]) -> RayConfig:
    """Our defaults go under the caller's, and params only to roles whose command we generate."""
    ray = config.ray
    changes: dict[str, Any] = {}
    if not config.head_start_ray_commands:
        changes["head_start_params"] = {**_OBJECT_STORE, **ray.head_start_params}
    for key in ("port", "dashboard_port"):
        if written.get(key) is None and key.replace("_", "-") not in ray.head_start_params:
            changes[key] = "auto"
    if not config.worker_start_ray_commands:
        changes["worker_start_params"] = {**_OBJECT_STORE, **ray.worker_start_params}
    return attrs.evolve(ray, **changes)
