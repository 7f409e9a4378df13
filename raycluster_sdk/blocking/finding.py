"""Finding clusters without `await`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from raycluster_sdk.blocking.bridge import wait
from raycluster_sdk.blocking.docs import documented_like
from raycluster_sdk.cluster import finding
from raycluster_sdk.cluster.finding import FoundCluster
from raycluster_sdk.config.model import AuthConfig, Host
from raycluster_sdk.interrupts import interruptible
from raycluster_sdk.providers.protocol import Provider


@interruptible
@documented_like(finding.find_clusters)
def find_clusters(
    hosts: Sequence[str | Host],
    auth: AuthConfig | Mapping[str, Any] | None = None,
    *,
    provider: Provider | None = None,
    skip_unreachable: bool = False,
) -> list[FoundCluster]:
    """List the clusters of this library that the login's user has on some hosts. It only reads."""
    return wait(
        finding.find_clusters(hosts, auth, provider=provider, skip_unreachable=skip_unreachable)
    )
