"""What a node should be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import ClusterConfig, OnChange, ParamValue, Port
from raycluster_sdk.config.storage import folder_of
from raycluster_sdk.model.names import HEAD, Role, Side
from raycluster_sdk.model.python_env import Environment
from raycluster_sdk.model.service import Service
from raycluster_sdk.model.steps import COMMAND_SETTINGS, Step
from raycluster_sdk.model.supervisor import Supervisor
from raycluster_sdk.model.tree import Tree


@attrs.frozen
class Mount:
    tree: Tree
    on_change: OnChange


@attrs.frozen(kw_only=True, eq=False)
class Settings:
    """The part of the config that applies to one node; alike nodes share one instance.

    A field has the meaning of the config's key of that name, with the values for the node's role
    and group merged in. Records leave out fields that have their default, so a new field restarts
    no node.

    Attributes:
        role: `head` or `worker`.
        group: A worker's group.
        image: The container's image; None on a bare host.
        container_name: The name that the config gives the container.
        run_options: `docker run` flags.
        engine_options: Further keys of the engine's create request.
        use_podman: Whether the engine is Podman.
        internal_network: Whether the docker provider's network has no route out.
        disable_shm_size_detection: Do not size `/dev/shm` from the host's memory.
        disable_automatic_runtime_detection: Do not choose the NVIDIA runtime.
        file_mounts: Each mount's scanned `tree` and its `on_change`, by target.
        cluster_synced_files: The paths that a worker copies from the head.
        initialization_commands: The commands of `Step.INITIALIZE`.
        setup_commands: The commands of `Step.SETUP`.
        activate: Shell code to put before commands.
        env: The user's variables.
        start_commands: The user's own start commands; none if the command is generated.
        start_params: Further flags of the generated command, by name without dashes.
        resources: The node's Ray resources.
        labels: The node's Ray labels.
        ray_ip: The address that Ray is to use.
        port: The GCS port, on the head.
        dashboard_port: The dashboard's port, on the head.
        dashboard_host: Where the dashboard listens, on the head.
        persist_head: Whether the head keeps Ray's state on disk.
        usage_stats: Whether the head may send usage statistics.
        auth_mode: `token` or `disabled`.
        auth_token: The token, if the user has chosen it.
        post_start: The commands of `Step.POST_START`.
        on_ready: The commands of `Step.ON_READY`, on the head.
        pre_stop: The commands of `Step.PRE_STOP`.
        port_range: The range of the node's ports, as `LOW-HIGH`.
        interface: The interface or subnet that picks Ray's address.
        python_env: The pinned Python environment.
        shared_storage: The folder or the URI that all nodes share.
        sbatch: The options of the node's Slurm job.
        machine: The settings of the machine that a `HostSource` obtains for the node.
        front_door: Where Serve's door listens, as `host:port`, on the head.
        applications: The config of each Serve application by its name, on the head.
        serve_options: The other keys of Serve's config that may change while it runs.
        serve_proxy: Those that it only takes when it starts.
        supervise: The node's supervisor, if it is to have one.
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
    shared_storage: str | None = attrs.field(default=None, repr=False)
    sbatch: Mapping[str, ParamValue] = attrs.field(factory=dict)
    machine: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    supervise: Supervisor | None = None
    front_door: str | None = None
    applications: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    serve_options: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    serve_proxy: Mapping[str, Any] = attrs.field(factory=dict, repr=False)

    def commands(self, step: Step) -> tuple[str, ...]:
        """The user's commands for a `step`; none for a step that is ours."""
        name = COMMAND_SETTINGS.get(step)
        return getattr(self, name) if name else ()

    @property
    def services(self) -> tuple[Service, ...]:
        """The services that the node should run: the fields whose value is one."""
        return tuple(x for x in attrs.astuple(self, recurse=False) if isinstance(x, Service))

    @property
    def shared_folder(self) -> str | None:
        """`shared_storage`, unless that is a URI."""
        return folder_of(self.shared_storage)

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
        """`docker` or `podman`; None on a bare host."""
        if self.image is None:
            return None
        return "podman" if self.use_podman else "docker"


@attrs.frozen(kw_only=True, eq=False)
class NodeSpec:
    """A node, how to reach it, and what it should be.

    Attributes:
        name: A listed host as the config writes it, or a counted node's name such as `worker-0`.
        login: How to log in to a listed host; None for a counted node.
        settings: What the node should be.
        config: The whole config.
        image_id: The build to use, instead of what the image's name points at now.
        side: `a` or `b`. Each side of a node has its own record, Ray, container and ports. The
            two share the machine, the mounted files and the volumes.
    """

    name: str
    login: Login | None
    settings: Settings
    config: ClusterConfig = attrs.field(repr=False)
    image_id: str | None = None
    side: Side = "a"

    @property
    def cluster(self) -> str:
        """The cluster's name."""
        return self.config.cluster_name

    @property
    def is_head(self) -> bool:
        """Whether the config wants the head here."""
        return self.settings.role == HEAD
