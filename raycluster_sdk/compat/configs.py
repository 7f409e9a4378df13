"""Configs as Ray's functions take and return them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NoReturn

import attrs

from raycluster_sdk.config.hosts import local_path, worker_bounds
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig, FileMount
from raycluster_sdk.errors import ConfigError

ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | ClusterConfig


def bootstrap_config(cluster_config: ConfigSource, no_config_cache: bool = False) -> dict[str, Any]:
    """Check a config, and fill in its defaults. No host is contacted.

    Args:
        cluster_config: A dict, the path of a YAML file, or a `ClusterConfig`.
        no_config_cache: Has no effect, since nothing is cached.

    Returns:
        A new dict with the top-level defaults, which the other functions take.

    Raises:
        ConfigError: The config is invalid.
    """
    return filled_out(load(cluster_config))


def fillout_defaults(config: ConfigSource) -> dict[str, Any]:
    """Fill in a config's defaults, as `bootstrap_config` does.

    Args:
        config: A dict, the path of a YAML file, or a `ClusterConfig`.

    Returns:
        A new dict with the top-level defaults.

    Raises:
        ConfigError: The config is invalid.
    """
    return filled_out(load(config))


def get_docker_host_mount_location(cluster_name: str) -> NoReturn:
    """Refuse to name Ray's folder for mounts on a host, where a script would find nothing.

    Args:
        cluster_name: The cluster's name.

    Raises:
        ConfigError: Always. Mounts are in the container's own volumes.
    """
    raise ConfigError(
        f"the mounts of cluster {cluster_name} are in its containers' volumes, and in no folder of"
        " the host; reach them at their targets, with rsync or run_on_cluster"
    )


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
        "applied_sources": None,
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
