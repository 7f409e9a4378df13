"""Creating, updating and tearing down."""

from __future__ import annotations

from typing import Any

import attrs

from raycluster_sdk.blocking import Cluster
from raycluster_sdk.compat.configs import ConfigSource, filled_out, load
from raycluster_sdk.compat.reporting import announce, head_listener
from raycluster_sdk.config.hosts import logins, written_counts
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig
from raycluster_sdk.errors import ApplyError, ConfigError, ConflictError, DisruptionError, some
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.plan import ActionKind, Plan
from raycluster_sdk.model.status import NodeCondition
from raycluster_sdk.model.steps import Step

_BLOCKING = "raycluster_sdk.blocking.Cluster(config)"


def create_or_update_cluster(
    cluster_config: ConfigSource,
    *,
    no_restart: bool = False,
    restart_only: bool = False,
    no_config_cache: bool = False,
) -> dict[str, Any]:
    """Make the cluster match its config, and wait for its workers.

    Args:
        cluster_config: A dict, the path of a YAML file, or a `ClusterConfig`.
        no_restart: Refuses an update that would restart a running node.
        restart_only: Must be false. Setup that has not changed is never run again.
        no_config_cache: Has no effect, since nothing is cached.

    Returns:
        The config as a dict, with its top-level defaults.

    Raises:
        ApplyError: A node failed.
        ConfigError: The config is invalid, or `restart_only` is set.
        ConflictError: Another Ray or another program is in the way.
        DisruptionError: The update would kill running jobs, or break `no_restart`.
        UnreachableError: The head cannot be reached.
    """
    if restart_only:
        raise ConfigError(
            "restart_only=True is not supported. Leave it out: an update reruns only the setup"
            " that changed, and restarts the nodes that need it. To restart others, name them:"
            f" {_BLOCKING}.up(restart=[...])"
        )
    config = load(cluster_config)
    announce("up_started", cluster_config=filled_out(config))
    head = next((login.name for login in logins(config)), HEAD)
    with Cluster(config, on_event=head_listener(head)) as cluster:
        plan = _without_restarts(cluster) if no_restart else None
        try:
            if plan is None:
                cluster.up()
            else:
                cluster.apply(plan)
        except (ApplyError, ConflictError, DisruptionError) as error:
            if "force=True" in str(error):
                error.add_note(f"That argument belongs to {_BLOCKING}.up(force=True).")
            raise
    announce("cluster_booting_completed", head_node_id=head)
    return filled_out(config)


def teardown_cluster(
    cluster_config: ConfigSource, workers_only: bool = False, keep_min_workers: bool = False
) -> None:
    """Stop and clean every node, or only workers.

    Args:
        cluster_config: A dict, the path of a YAML file, or a `ClusterConfig`.
        workers_only: Drains and removes the workers. The next update brings them back.
        keep_min_workers: With `workers_only`, keeps the `min_workers` that the config writes.

    Raises:
        ApplyError: A node could not be cleaned.
        ConfigError: The config is invalid, or workers would be kept without a head.
        DisruptionError: A worker that left the config cannot be removed without other changes.
    """
    config = load(cluster_config)
    keep = {
        group: (least or 0) if keep_min_workers else 0
        for group, (least, _) in written_counts(config).items()
    }
    if workers_only:
        _remove_workers(config, keep)
    elif any(keep.values()):
        raise ConfigError(
            "keep_min_workers=True would leave workers without a head; add workers_only=True, or"
            " leave it out to remove every node"
        )
    else:
        with Cluster(config) as cluster:
            cluster.down()


def _without_restarts(cluster: Cluster) -> Plan:
    plan = cluster.plan()
    running = {node.name for node in cluster.status().nodes if node.node_id}
    restarts = [each for each in plan.actions if Step.START in each.steps and each.node in running]
    if restarts:
        lines = "".join(
            f"\n  {each.node}: {'; '.join(map(str, each.reasons))}" for each in restarts[:20]
        )
        raise DisruptionError(
            "no_restart=True, but this update must restart Ray, so nothing was changed. Leave the"
            f" argument out, or take back these changes:{lines}"
        )
    return plan


def _remove_workers(config: ClusterConfig, keep: dict[str, int]) -> None:
    """By scaling, which leaves other changes in the config alone. A count that equals the lowered
    minimum is not remembered, so the next update brings the workers back."""
    with Cluster(config) as cluster:
        nodes = cluster.status().nodes
    if all(node.state is NodeCondition.ABSENT for node in nodes):
        return
    ready = [node.group for node in nodes if node.wanted and node.state is NodeCondition.READY]
    keep = {group: min(count, ready.count(group)) for group, count in keep.items()}
    groups = {
        name: group
        if name == DEFAULT_GROUP
        else attrs.evolve(group, min_workers=keep.get(name), initial_count=None)
        for name, group in config.worker_groups.items()
    }
    lowered = attrs.evolve(
        config, min_workers=keep[DEFAULT_GROUP], initial_count=None, worker_groups=groups
    )
    with Cluster(lowered) as cluster:
        for group, count in keep.items():
            cluster.scale(count, group=group)
        if unlisted := [node.name for node in cluster.status().nodes if not node.wanted]:
            plan = cluster.plan()
            if any(action.kind is not ActionKind.REMOVE for action in plan.actions):
                raise DisruptionError(
                    f"{some(unlisted)} left the config, which has other changes too, and"
                    " still runs; call create_or_update_cluster, and then this again"
                )
            cluster.apply(plan)
