"""Running KubeRay's manifests without Kubernetes, and writing a config as one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from raycluster_sdk.config.model import ClusterConfig, ProviderConfig
from raycluster_sdk.kuberay.job import RayJob

__all__ = ["RayJob", "export", "export_yaml", "load", "load_job"]

# A path, or the content of each key.
Supply = str | os.PathLike[str] | Mapping[str, str | bytes]


def load(
    path: str | os.PathLike[str],
    name: str | None = None,
    provider: ProviderConfig | Mapping[str, Any] | str | None = None,
    volumes: Mapping[str, Supply] | None = None,
    secrets: Mapping[str, Supply] | None = None,
    variables: Mapping[str, str | int | float] | None = None,
) -> ClusterConfig:
    """Translate a RayCluster or a RayService into a config. Nothing is started or written.

    Whatever is left out or works differently here gives a `ConfigWarning`.

    Args:
        path: A YAML file of `ray.io/v1` or `v1alpha1`, which may hold other documents too.
        name: Picks one of several resources in the file, or renames the only one.
        provider: A config's `provider` section, or just its type; by default, `docker`. Listed
            hosts serve the group that they are marked with.
        volumes: For each claim, a folder on the hosts or the name of an engine's volume. For each
            ConfigMap outside the file, a local folder or a mapping of its keys to their content.
        secrets: The same for each Secret outside the file.
        variables: The value of each `${NAME}` or `$NAME`.

    Returns:
        An ordinary config. For a file with only a RayJob, that of the job's cluster.

    Raises:
        ConfigError: The manifest is invalid, needs something that was not passed, or asks for what
            cannot be done here. Every problem is listed with its line.
    """
    # The translation is loaded on use, to keep the import of `blocking` quick.
    from raycluster_sdk.kuberay.loading import load_cluster
    from raycluster_sdk.kuberay.manifest import Manifest

    return load_cluster(Manifest(path, provider, volumes, secrets, variables), name)


def load_job(
    path: str | os.PathLike[str],
    name: str | None = None,
    provider: ProviderConfig | Mapping[str, Any] | str | None = None,
    volumes: Mapping[str, Supply] | None = None,
    secrets: Mapping[str, Supply] | None = None,
    variables: Mapping[str, str | int | float] | None = None,
) -> RayJob:
    """Translate a RayJob. Nothing is started before `run` is called.

    Args:
        path: A YAML file of `ray.io/v1` or `v1alpha1`, which may hold other documents too.
        name: Picks one of several resources in the file, or renames the only one.
        provider: A config's `provider` section, or just its type; by default, `docker`. Listed
            hosts serve the group that they are marked with.
        volumes: For each claim, a folder on the hosts or the name of an engine's volume. For each
            ConfigMap outside the file, a local folder or a mapping of its keys to their content.
        secrets: The same for each Secret outside the file.
        variables: The value of each `${NAME}` or `$NAME`.

    Returns:
        The job, with the `config` of its cluster.

    Raises:
        ConfigError: As for `load`.
    """
    from raycluster_sdk.kuberay import loading
    from raycluster_sdk.kuberay.manifest import Manifest

    return RayJob(*loading.load_job(Manifest(path, provider, volumes, secrets, variables), name))


def export(config: ClusterConfig) -> dict[str, Any]:
    """Write a config as a RayCluster of `ray.io/v1` or, if it has `serve`, as a RayService.

    One `ConfigWarning` names what has no counterpart. Secret values become references, and another
    warning lists the objects and keys that they refer to.

    Args:
        config: A config whose nodes run in containers.

    Returns:
        The manifest, as plain values. For YAML, call `export_yaml`.

    Raises:
        ConfigError: The config names no image.
    """
    from raycluster_sdk.kuberay.exporting import export_cluster

    return export_cluster(config)


def export_yaml(config: ClusterConfig) -> str:
    """Write a config as the text of a RayCluster or a RayService, for `kubectl apply`.

    Text such as `1e-3` or `y` is quoted. `yaml.safe_dump` leaves it bare, and Kubernetes then reads
    a number or a boolean.

    Args:
        config: A config whose nodes run in containers.

    Returns:
        What `export` returns, as YAML, with the same warnings.

    Raises:
        ConfigError: The config names no image.
    """
    from raycluster_sdk.kuberay.text import manifest_text

    return manifest_text(export(config))
