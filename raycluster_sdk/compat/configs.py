"""Configs as Ray's functions take and return them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.config.hosts import local_path, worker_bounds
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig, FileMount
from raycluster_sdk.errors import ConfigError

ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | ClusterConfig


def load(source: ConfigSource) -> ClusterConfig:
    if isinstance(source, ClusterConfig):
        return source
    if isinstance(source, Mapping):
        return ClusterConfig.from_dict(source)
    if isinstance(source, str | os.PathLike):
        return ClusterConfig.from_yaml(source)
    raise ConfigError(
        f"cluster_config must be a dict or the path of a YAML file, not a {type(source).__name__}"
    )


def filled_out(config: ClusterConfig) -> dict[str, Any]:
    """With the top-level defaults, which scripts read. It loads again from any folder."""
    from raycluster_sdk.config.writing import plain

    def absolute(mounts: Mapping[str, FileMount]) -> dict[str, FileMount]:
        return {
            target: attrs.evolve(mount, source=mount.source and local_path(config, mount.source))
            for target, mount in mounts.items()
        }

    keys = attrs.asdict(config, recurse=False) | {
        "file_mounts": absolute(config.file_mounts),
        "head": attrs.evolve(config.head, file_mounts=absolute(config.head.file_mounts)),
        "worker_groups": {
            name: attrs.evolve(group, file_mounts=absolute(group.file_mounts))
            for name, group in config.worker_groups.items()
        },
        "max_workers": worker_bounds(config)[DEFAULT_GROUP][1],
        "base_dir": None,
    }
    filled = {key: plain(value) for key, value in keys.items() if value is not None}
    if config.provider.head_ip is not None:
        filled["provider"].setdefault("worker_ips", [])

    def anchor(section: object, *keys: str) -> None:
        if isinstance(section, dict):
            for key in filter(section.get, keys):
                if not section[key].startswith("~"):
                    section[key] = str(local_path(config, section[key]))

    provider = filled["provider"]
    hosts = [*provider.get("worker_ips", ()), *provider.get("hosts", ())]
    for login in (filled["auth"], provider.get("head_ip"), provider.get("login"), *hosts):
        anchor(login, "ssh_private_key")
    for section in (filled, *filled["worker_groups"].values()):
        anchor(section.get("python_env"), "requirements", "project")
    return filled
