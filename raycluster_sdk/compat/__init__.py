"""The functions of `ray.autoscaler.sdk`, with the same arguments and results."""

from raycluster_sdk.compat.addresses import get_head_node_ip, get_worker_node_ips
from raycluster_sdk.compat.commands import run_on_cluster
from raycluster_sdk.compat.configs import (
    bootstrap_config,
    fillout_defaults,
    get_docker_host_mount_location,
)
from raycluster_sdk.compat.demand import request_resources
from raycluster_sdk.compat.files import rsync
from raycluster_sdk.compat.lifecycle import create_or_update_cluster, teardown_cluster
from raycluster_sdk.compat.reporting import configure_logging, register_callback_handler

__all__ = [
    "bootstrap_config",
    "configure_logging",
    "create_or_update_cluster",
    "fillout_defaults",
    "get_docker_host_mount_location",
    "get_head_node_ip",
    "get_worker_node_ips",
    "register_callback_handler",
    "request_resources",
    "rsync",
    "run_on_cluster",
    "teardown_cluster",
]
