"""What a node should be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import ClusterConfig, OnChange, ParamValue, Port
from raycluster_sdk.model.names import HEAD, Role
from raycluster_sdk.model.python_env import Environment
from raycluster_sdk.model.steps import COMMAND_SETTINGS, Step
from raycluster_sdk.model.tree import Tree

if TYPE_CHECKING:
    from raycluster_sdk.model.state import NodeState


@attrs.frozen
class Mount:
    tree: Tree
    on_change: OnChange


@attrs.frozen(kw_only=True, eq=False)
class Settings:
    """The part of the config that applies to one node; alike nodes share one instance.

    Records leave out fields that have their default, so a new field restarts no node.
    """

    role: Role
    group: str | None = None
    image: str | None = None
    container_name: str | None = None
    run_options: tuple[str, ...] = attrs.field(default=(), repr=False)
    engine_options: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    use_podman: bool = False
    internal_network: bool = False
    disable_shm_size_detection: bool = False
    disable_automatic_runtime_detection: bool = False
    file_mounts: Mapping[str, Mount] = attrs.field(factory=dict)
    cluster_synced_files: tuple[str, ...] = ()
    initialization_commands: tuple[str, ...] = attrs.field(default=(), repr=False)
    setup_commands: tuple[str, ...] = attrs.field(default=(), repr=False)
    activate: str | None = attrs.field(default=None, repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    start_commands: tuple[str, ...] = attrs.field(default=(), repr=False)
    start_params: Mapping[str, ParamValue] = attrs.field(factory=dict, repr=False)
    resources: Mapping[str, float] = attrs.field(factory=dict)
    labels: Mapping[str, str] = attrs.field(factory=dict)
    ray_ip: str | None = None
    port: Port = 6379
    dashboard_port: Port = 8265
    dashboard_host: str | None = None
    persist_head: bool = False
    usage_stats: bool = False
    auth_mode: str = "token"
    auth_token: str | None = attrs.field(default=None, repr=False)
    post_start: tuple[str, ...] = attrs.field(default=(), repr=False)
    on_ready: tuple[str, ...] = attrs.field(default=(), repr=False)
    pre_stop: tuple[str, ...] = attrs.field(default=(), repr=False)
    port_range: str | None = None
    interface: str | None = None
    python_env: Environment | None = None
    sbatch: Mapping[str, ParamValue] = attrs.field(factory=dict)
    machine: Mapping[str, Any] = attrs.field(factory=dict, repr=False)

    def commands(self, step: Step) -> tuple[str, ...]:
        """The user's commands for a step; none for a step that is ours."""
        name = COMMAND_SETTINGS.get(step)
        return getattr(self, name) if name else ()

    @property
    def uses_redis(self) -> bool:
        """Whether the GCS keeps its state in an external Redis."""
        return bool(self.env.get("RAY_REDIS_ADDRESS"))

    @property
    def keeps_gcs_state(self) -> bool:
        """Whether Ray's state outlives a restart of the head, so that workers wait for it."""
        return self.persist_head or self.uses_redis

    @property
    def engine(self) -> str | None:
        if self.image is None:
            return None
        return "podman" if self.use_podman else "docker"


@attrs.frozen(kw_only=True, eq=False)
class NodeSpec:
    """A node, how to reach it, and what it should be. A counted node has no login."""

    name: str
    login: Login | None
    settings: Settings
    config: ClusterConfig = attrs.field(repr=False)
    # The build to use instead of what the image's name points at now, in a rollback.
    image_id: str | None = None
    # Asks `observe` for the sizes of the volumes, which is slow.
    measure_volumes: bool = False
    # What `observe` has just returned. Asks it for the `changes` of each mount, and nothing else.
    observed: NodeState | None = attrs.field(default=None, repr=False)
    # Its state has shown that it is counted, and yet has a machine of its own.
    leased: bool = False
    # Asks `observe` for a `forecast` about machines for these nodes, and nothing else.
    acquiring: tuple[NodeSpec, ...] = attrs.field(default=(), repr=False)
    # The cluster is being taken down, so a machine that does not answer may count as lost.
    leaving: bool = False

    @property
    def cluster(self) -> str:
        return self.config.cluster_name

    @property
    def is_head(self) -> bool:
        return self.settings.role == HEAD

    @property
    def trial_commands(self) -> tuple[str, ...]:
        """The commands that set up a new container."""
        settings = self.settings
        first = () if self.initializes_host else settings.initialization_commands
        return first + settings.setup_commands

    @property
    def has_host(self) -> bool:
        """Whether the node is on a host, rather than a container on the cluster's one engine."""
        return self.login is not None or self.leased

    @property
    def initializes_host(self) -> bool:
        """Whether initialization commands run outside the place where Ray runs."""
        return self.has_host and self.settings.image is not None
