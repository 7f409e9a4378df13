"""The fake provider's model of machines that are slow to come, never come, or go away."""

from __future__ import annotations

import math
import time

import attrs

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.rules import MACHINE_PROVIDERS
from raycluster_sdk.errors import NotRunningError
from raycluster_sdk.model.lease import Lease
from raycluster_sdk.model.spec import NodeSpec


@attrs.define
class _Request:
    id: str
    made: float = attrs.field(factory=time.monotonic)
    arrived: bool = False
    lost: str = ""
    expiring: str = ""


class FakeMachines:
    """The requests of the clusters whose type obtains machines."""

    def __init__(self) -> None:
        self._requests: dict[tuple[str, str], _Request] = {}
        # By cluster and node, of which None matches any: how long the wait is, and why.
        self._queues: dict[tuple[str | None, str | None], tuple[float, str]] = {}
        self._count = 0

    def queue(self, cluster: str | None, node: str | None, seconds: float, reason: str) -> None:
        self._queues.pop((cluster, node), None)
        self._queues[cluster, node] = seconds, reason

    def mark(self, cluster: str | None, node: str, *, lost: str = "", expiring: str = "") -> str:
        """Return the name of the node's cluster."""
        found = [key for key in self._requests if key[1] == node and cluster in (None, key[0])]
        if len(found) != 1:
            raise NotRunningError(
                f"{len(found)} nodes called {node!r} have a machine; expected one"
            )
        self._requests[found[0]].lost, self._requests[found[0]].expiring = lost, expiring
        return found[0][0]

    def names(self, config: ClusterConfig) -> list[str]:
        return [node for cluster, node in self._requests if cluster == config.cluster_name]

    def lease(self, spec: NodeSpec) -> Lease | None:
        if spec.config.provider.type not in MACHINE_PROVIDERS:
            return None
        request = self._requests.get((spec.cluster, spec.name))
        if request is None:
            return Lease()
        seconds, reason = -math.inf, ""
        for (cluster, node), wait in self._queues.items():
            if cluster in (None, spec.cluster) and node in (None, spec.name):
                seconds, reason = wait
        request.arrived |= time.monotonic() >= request.made + seconds
        pending = "" if request.arrived or request.lost else reason
        return Lease(id=request.id, pending=pending, lost=request.lost, expiring=request.expiring)

    def acquire(self, spec: NodeSpec) -> None:
        if (spec.cluster, spec.name) not in self._requests:
            self._count += 1
            self._requests[spec.cluster, spec.name] = _Request(f"machine {self._count}")

    def release(self, spec: NodeSpec) -> None:
        self._requests.pop((spec.cluster, spec.name), None)
