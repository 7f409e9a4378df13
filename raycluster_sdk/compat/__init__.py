"""The cluster functions of `ray.autoscaler.sdk`, with the same arguments and results."""

from raycluster_sdk.compat.addresses import get_head_node_ip, get_worker_node_ips
from raycluster_sdk.compat.commands import run_on_cluster
from raycluster_sdk.compat.files import rsync
from raycluster_sdk.compat.lifecycle import create_or_update_cluster, teardown_cluster

__all__ = [
    "create_or_update_cluster",
    "get_head_node_ip",
    "get_worker_node_ips",
    "rsync",
    "run_on_cluster",
    "teardown_cluster",
]
