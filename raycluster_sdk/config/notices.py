"""Warnings about a loaded config that is valid, but may not do what its author expects."""

from __future__ import annotations

from collections.abc import Iterator

from raycluster_sdk.config.checks import counts_path
from raycluster_sdk.config.findings import Finding, KeyPath
from raycluster_sdk.config.hosts import pool_sizes, written_counts, written_initial_counts
from raycluster_sdk.config.model import AuthConfig, ClusterConfig
from raycluster_sdk.config.mounts import all_mounts
from raycluster_sdk.config.scalars import is_placeholder, is_sample, is_template


def notices_about(config: ClusterConfig) -> Iterator[Finding]:
    yield from _counts(config)
    yield from _placeholders(config)
    provider = config.provider
    over_ssh = (provider.host or "").startswith("ssh://")
    if provider.type == "docker" and not over_ssh and config.auth != AuthConfig():
        yield Finding(
            ("auth",), "has no effect with type: docker, unless the engine is at an ssh:// address"
        )


def _counts(config: ClusterConfig) -> Iterator[Finding]:
    pools = pool_sizes(config)
    if pools is None:
        return
    first = written_initial_counts(config)
    for group, (least, most) in written_counts(config).items():
        pool = pools[group]
        counts = {"min_workers": least, "max_workers": most, "initial_count": first.get(group)}
        for key, count in counts.items():
            if count is not None and count > pool:
                yield Finding(
                    (*counts_path(group), key),
                    f"{count} is more than the {_hosts(pool)} listed for it, so {pool} is used",
                )
        if most is not None and most < pool:
            yield Finding(
                (*counts_path(group), "max_workers"),
                f"{most} leaves {_hosts(pool - most)} idle; raise or remove it to use every host",
            )


def _hosts(count: int) -> str:
    return "one host" if count == 1 else f"{count} hosts"


def _placeholders(config: ClusterConfig) -> Iterator[Finding]:
    values: dict[KeyPath, object] = {
        # One that is surely a template has been refused, unless it was marked as meant.
        ("cluster_name",): not is_template(config.cluster_name) and config.cluster_name,
        ("provider", "head_ip"): config.provider.head_ip,
        ("provider", "external_head_ip"): config.provider.external_head_ip,
        ("auth", "ssh_user"): config.auth.ssh_user,
        ("auth", "ssh_private_key"): config.auth.ssh_private_key,
    }
    for index, host in enumerate(config.provider.worker_ips):
        values["provider", "worker_ips", index] = host
    for path, mount in all_mounts(config):
        values[path] = mount.source
    for path, value in values.items():
        if isinstance(value, str) and (is_placeholder(value) or is_sample(value)):
            yield Finding(path, "looks like a template placeholder, and is used as it is written")
