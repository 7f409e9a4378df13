"""Asking the autoscaler for resources, from a driver."""

from __future__ import annotations

from typing import Any

from raycluster_sdk.errors import ConfigError


def request_resources(
    num_cpus: int | None = None,
    bundles: list[dict[str, Any]] | None = None,
    bundle_label_selectors: list[dict[str, str]] | None = None,
) -> None:
    """Ask for a cluster of at least this size, until the next request.

    It is Ray's own call, for a process that is connected to Ray. `cluster.autoscale()` acts on it.

    Args:
        num_cpus: The number of CPUs.
        bundles: Shapes of resources that must fit, such as `{"GPU": 1}`.
        bundle_label_selectors: The labels for each bundle.

    Raises:
        ConfigError: Ray is not installed.
        RuntimeError: This process is not connected to Ray.
    """
    try:
        from ray.autoscaler import sdk
    except ImportError as error:
        raise ConfigError("request_resources is for a driver, and needs Ray installed") from error
    # Older Rays lack the last argument.
    more = {"bundle_label_selectors": bundle_label_selectors} if bundle_label_selectors else {}
    sdk.request_resources(num_cpus, bundles, **more)
