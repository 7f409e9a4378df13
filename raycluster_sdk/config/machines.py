"""The keys of providers that obtain their machines: a pool, Slurm, or a third party's source."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from raycluster_sdk.config.findings import Finding, KeyPath
from raycluster_sdk.config.model import ClusterConfig, HeadConfig, RayConfig, WorkerGroup
from raycluster_sdk.config.rules import is_built_in

# The keys under `provider` that only one of the built-in types has.
OWN_KEYS = {"hosts": "pool", "login": "slurm", "sbatch": "slurm"}
_USUAL_WAIT_S = 3600


def sbatch_options(config: ClusterConfig, group: str | None) -> Mapping[str, Any]:
    """For a worker of `group` or, given None, for the head."""
    return {**config.provider.sbatch, **_section(config, group).sbatch}


def machine_settings(config: ClusterConfig, group: str | None) -> Mapping[str, Any]:
    """For a worker of `group` or, given None, for the head."""
    return {**config.machine, **_section(config, group).machine}


def acquire_timeout(config: ClusterConfig) -> float:
    """A queue moves by itself, whereas a pool's hosts may be held for weeks."""
    seconds = config.update.acquire_timeout_s
    if seconds is None:
        return 0 if config.provider.hosts else _USUAL_WAIT_S
    return seconds


def check_machines(config: ClusterConfig) -> Iterator[Finding]:
    provider, built_in = config.provider, is_built_in(config.provider.type)
    kind = provider.type if built_in else None
    for key, owner in OWN_KEYS.items():
        if getattr(provider, key) and kind != owner:
            yield Finding(("provider", key), f"is for type: {owner}; remove it")
    sections: dict[KeyPath, HeadConfig | WorkerGroup] = {("head",): config.head}
    sections |= {
        ("worker_groups", name): each for name, each in config.worker_groups.items() if each
    }
    for path, section in sections.items():
        if section.sbatch and kind != "slurm":
            yield Finding((*path, "sbatch"), "is for type: slurm; remove it")
    for path, settings in {
        (): config.machine,
        **{p: s.machine for p, s in sections.items()},
    }.items():
        if settings and kind not in (None, "custom"):
            yield Finding((*path, "machine"), f"has no meaning for type: {kind}; remove it")
    if kind == "pool" and not provider.hosts:
        yield Finding(("provider", "hosts"), "this key is required; list the hosts that are shared")
    if kind == "slurm" and config.docker:
        remedy = "remove this section, and install Ray with python_env, setup_commands or activate"
        yield Finding(("docker",), f"containers are not supported on Slurm; {remedy}")


def choose_free_ports(config: ClusterConfig) -> None:
    """Slurm's nodes are shared, so Ray's usual ports stand for `auto` in a generated command."""
    kind = config.provider.type
    if kind != "slurm" or not is_built_in(kind) or config.head_start_ray_commands:
        return
    ray, usual = copy.copy(config.ray), RayConfig()
    for key in ("port", "dashboard_port"):
        in_params = key.replace("_", "-") in ray.head_start_params
        if getattr(ray, key) == getattr(usual, key) and not in_params:
            object.__setattr__(ray, key, "auto")
    object.__setattr__(config, "ray", ray)


def _section(config: ClusterConfig, group: str | None) -> HeadConfig | WorkerGroup:
    return config.head if group is None else config.worker_groups.get(group) or WorkerGroup()
