"""What a node's supervisor is told, whether the node is real or of the fake."""

from __future__ import annotations

from raycluster_sdk.config.network import parse_port_range
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.node.node_shell import node_script
from raycluster_sdk.supervisor.stored import Orders

# Above the ports that we choose for Ray, and below the ones that the kernel hands out.
_PORTS = range(32000, 32768)
_TRIED_PORTS = 8
SERVE = "serve"


def after_start(node: Node) -> dict[str, str]:
    """The commands that follow a restart, by name and in order.

    All but `post_start` only run on a head that has come back empty, once its workers have joined.
    """
    settings, deploy = node.spec.settings, node_script("find_python") + node_script("deploy_again")
    return {
        **{f"post_start {n}": each for n, each in enumerate(settings.post_start, 1)},
        **({SERVE: deploy} if settings.front_door else {}),
        **{f"on_ready {n}": each for n, each in enumerate(settings.on_ready, 1)},
    }


def orders_for(service: Supervisor, node: Node, stamp: str) -> Orders:
    settings, limits, record = node.spec.settings, node.spec.config.update, node.state.record
    return Orders(
        stamp=stamp,
        node=node.name,
        is_head=node.spec.is_head,
        restart=service.restart,
        idle_s=service.idle_minutes and service.idle_minutes * 60,
        max_s=service.max_hours and service.max_hours * 3600,
        age_s=service.age_s,
        has_started=bool(record and record.gcs_epoch),
        keeps_state=settings.keeps_gcs_state,
        ready_timeout_s=limits.ready_timeout_s,
        setup_timeout_s=max(limits.command_timeout_s, limits.acquire_timeout_s or 0),
        hooks=list(after_start(node)),
    )


def supervisor_key(node: Node) -> str:
    """What signs the calls. The cluster's id may change while its head runs, and the token not."""
    assert node.state.record is not None
    secret = node.head.token or node.state.record.roster.cluster_id
    return digest(["supervisor", node.spec.cluster, node.spec.side, secret], 64)


def supervisor_ports(node: Node) -> list[int]:
    """Where the head's supervisor may listen. Every node comes to the same list by itself.

    Within `ray.port_range` they are worker processes' ports, and a raylet passes over a busy one.
    """
    if node.spec.settings.port_range:
        pool = parse_port_range(node.spec.settings.port_range)
        return list(pool[:: max(1, len(pool) // 4 // _TRIED_PORTS)][:_TRIED_PORTS])
    first = int(digest(node.spec.cluster), 16) % (len(_PORTS) - _TRIED_PORTS)
    return list(_PORTS[first:][:_TRIED_PORTS])
