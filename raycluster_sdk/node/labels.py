"""The labels by which a cluster's containers, volumes and network are found again."""

from __future__ import annotations

from raycluster_sdk.model.spec import NodeSpec

NODE_LABEL = "raycluster.node"
# Only the containers of side b have it.
SIDE_LABEL = "raycluster.side"


def cluster_labels(cluster: str, *, counted: bool) -> dict[str, str]:
    """The labels that all of a cluster's things have. `counted` means the docker provider."""
    return {"raycluster.cluster": cluster, "raycluster.provider": "docker" if counted else "local"}


def shared_labels(spec: NodeSpec) -> dict[str, str]:
    """The labels of the node's cluster."""
    return cluster_labels(spec.cluster, counted=spec.login is None)


def node_labels(spec: NodeSpec) -> dict[str, str]:
    """The labels of the node's own containers and volumes."""
    return {**shared_labels(spec), NODE_LABEL: spec.name}


def container_labels(spec: NodeSpec) -> dict[str, str]:
    """Volumes serve both sides of a node, and a container only one."""
    return node_labels(spec) | ({SIDE_LABEL: "b"} if spec.side == "b" else {})
