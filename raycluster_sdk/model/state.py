"""What a node is, as observed."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.lease import Lease
from raycluster_sdk.model.network import Address
from raycluster_sdk.model.record import Record
from raycluster_sdk.model.service import Launcher, ServiceState
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.supervisor import Supervisor, ending_of
from raycluster_sdk.model.tree import MountState
from raycluster_sdk.model.volume import Volume


@attrs.frozen(kw_only=True)
class Raylet:
    """The running Ray node that this cluster started.

    Attributes:
        node_id: Ray's id for the node, which is new at each start.
        ip: The address at which Ray knows the node.
        gcs_address: The GCS that it joined, as `host:port`.
        python: The path of the Python that runs its worker processes.
        ports: The ports on which it listens.
        first_worker_port: The lowest port of its worker processes; 0 if they take any.
    """

    node_id: str
    ip: str
    gcs_address: str = ""
    python: str = ""
    ports: tuple[int, ...] = ()
    first_worker_port: int = 0


@attrs.frozen(kw_only=True)
class Head:
    """What is known of the head's services. `Head()` means that nothing is known yet.

    Attributes:
        ip: The address at which workers reach the head.
        gcs_port: The port of the GCS.
        dashboard: The host and port of Ray's HTTP API, as seen from the head; None if it does not
            listen.
        without_dashboard: Ray was started or installed without its dashboard, so it has no HTTP
            API.
        client_port: The port of the Ray Client server.
        token: The cluster's token. None without authentication, or if its file has been deleted.
        dashboard_starting: The dashboard's process runs, but does not listen yet.
        temp_dir: The temp folder that the user chose for the head, which workers then use too.
            Empty if the head uses a default one.
    """

    ip: str = ""
    gcs_port: int | None = None
    dashboard: tuple[str, int] | None = None
    without_dashboard: bool = False
    client_port: int | None = None
    token: str | None = attrs.field(default=None, repr=False)
    dashboard_starting: bool = False
    temp_dir: str = ""


@attrs.frozen(kw_only=True)
class Container:
    """The node's own container.

    Attributes:
        id: The engine's id for the container.
        image_id: The id of the image build that it was made from.
        running: Whether commands can be run in it.
        broken: The engine calls it running, but no command can be run in it; `running` is false.
        engine: `docker` or `podman`.
        address: Its address, if it has a network of its own.
        published: For each port that the engine publishes on loopback, the port on the host.
        env_files_changed: An `--env-file` of the run options has changed since it was made.
        image: The name of the image that it was made from.
    """

    id: str
    image_id: str
    running: bool
    broken: bool = False
    engine: str = "docker"
    address: str = ""
    published: Mapping[int, int] = attrs.field(factory=dict)
    env_files_changed: bool = False
    image: str = ""


@attrs.frozen(kw_only=True)
class ForeignRaylet:
    """A Ray node on the same machine that does not belong to this cluster.

    Attributes:
        pid: The raylet's process id.
        gcs_port: The port of the GCS that it joined, if known.
        cluster: The name of its cluster, if this library manages it.
        from_launcher: Whether `ray up` started it.
    """

    pid: int
    gcs_port: int | None
    cluster: str | None = None
    from_launcher: bool = False


@attrs.frozen(kw_only=True)
class NodeState:
    """All that one look at a node found. `NodeState()` is a node with nothing of the cluster's.

    Attributes:
        record: What the node remembers of the changes made to it.
        has_other_side: Whether the node's other side has a record or a container.
        damaged: The node has something of the cluster's, but no record that can be read.
        machine: Equal for nodes that share processes and ports.
        identity: Host fingerprint; detects one host listed twice.
        address: The address that Ray should use; empty until a counted node exists.
        home: The home folder where Ray runs.
        owner: The user that Ray runs as, written `uid:gid`.
        raylet: The node's raylet, if it runs.
        head: The head's services, if a GCS of this cluster listens here, with or without a raylet.
        logs: The folder with Ray's logs of the latest start.
        starting: Whether any process of the latest start is still there.
        token: The token that was left on the node.
        stores: The GCS epochs whose state the node keeps on disk.
        container: The node's container, running or not.
        foreign_container: The name of someone else's container, if it has the name that ours needs.
        image_id: The build that the wanted image's name means now, here or in its registry.
        mounts: The state of each mount, by target; None if the files were not looked at.
        busy_ports: The TCP ports on which something listens.
        strangers: The raylets on the machine that do not belong to this cluster.
        siblings: The other nodes of a cluster of this name that run on the same machine.
        interface: The network interface that has `address`.
        death: Why Ray no longer runs here, in one line: when and how it ended, and its last
            telling log line. Empty if it runs or was never started. It is not redacted.
        session_lost: Ray runs, but its session folder has been deleted, so it can start no more
            worker processes.
        addresses: All of the node's addresses; empty if they are not known.
        volumes: The node's volumes, mounted or not.
        other_volumes: The names of this cluster's volumes that other nodes have on the same engine.
        booted: When the host or container started, as a Unix time; 0 if not known.
        architecture: That of its processors, such as `x86_64`; empty if not known.
        glibc: The minor version of its C library, such as 36; 0 if not known.
        has_python_env: Whether a Python environment of ours is in use, and whole.
        python_envs: The folder on the host with the cluster's Python environments, if it has one.
        host_home: The home folder on the host, if `home` is that of a container there.
        spare_home: Where the library's files are on a host whose home is missing or read-only.
        lease: The node's hold on its machine, if the provider obtains machines; otherwise None.
        applied: The digest of the cluster's config, if the node keeps that.
        environment: What Ray was last set up or started with, if the node has noted that.
        services: The services that the node has, running or not, by name.
        launcher: The best way to start a service on its host; None if that was not asked.
    """

    record: Record | None = None
    has_other_side: bool = False
    damaged: bool = False
    machine: str = ""
    identity: str = ""
    address: str = ""
    home: str = ""
    owner: str | None = None
    raylet: Raylet | None = None
    head: Head | None = None
    logs: str = ""
    starting: bool = False
    token: str | None = attrs.field(default=None, repr=False)
    stores: tuple[str, ...] = ()
    container: Container | None = None
    foreign_container: str | None = None
    image_id: str | None = None
    mounts: Mapping[str, MountState] | None = None
    busy_ports: frozenset[int] = frozenset()
    strangers: tuple[ForeignRaylet, ...] = ()
    siblings: tuple[str, ...] = ()
    interface: str = ""
    death: str = ""
    session_lost: bool = False
    addresses: tuple[Address, ...] = ()
    volumes: tuple[Volume, ...] = ()
    other_volumes: frozenset[str] = frozenset()
    booted: int = 0
    architecture: str = ""
    glibc: int = 0
    has_python_env: bool = False
    python_envs: str = ""
    host_home: str = ""
    lease: Lease | None = None
    spare_home: str = ""
    applied: str = ""
    environment: NodeEnvironment | None = None
    services: Mapping[str, ServiceState] = attrs.field(factory=dict)
    launcher: Launcher | None = None

    @property
    def own_home(self) -> str:
        """The folder below which the library keeps the node's files."""
        return self.spare_home or self.home

    @property
    def present(self) -> bool:
        """Whether the node has anything of the cluster's."""
        has_machine = bool(self.lease and self.lease.id) and not self.has_other_side
        return self.has_own_things or has_machine

    @property
    def has_own_things(self) -> bool:
        """Whether this side of the node has anything, its machine aside."""
        return self.record is not None or self.damaged

    @property
    def ended(self) -> str:
        """When and why its supervisor ended it; empty if that is not why Ray does not run."""
        if service := self.services.get(Supervisor.name):
            return "" if self.raylet else ending_of(service.report)
        return self.lease.given_back if self.lease else ""

    @property
    def is_in_service(self) -> bool:
        """Whether its Ray runs, or has not been stopped and so may be started again."""
        record = self.record
        started = record and record.fields and Step.START not in record.pending
        return self.starting or bool(record and started and not record.drain_reason)

    @property
    def container_runs(self) -> bool:
        """Whether commands can be run in the node's container."""
        return self.container is not None and self.container.running

    @property
    def lacks_machine(self) -> bool:
        """Whether the node's machine is lost, or is yet to be obtained."""
        return self.lease is not None and not self.lease.usable


@attrs.frozen
class Node:
    """All that a driver needs to act on a node.

    Attributes:
        spec: What the config wants the node to be.
        state: What the node was when it was last observed.
        head: What is known of the cluster's head, which need not be this node.
    """

    spec: NodeSpec
    state: NodeState
    head: Head

    @property
    def name(self) -> str:
        """The node's name: a listed host as the config writes it, or such as `worker-0`."""
        return self.spec.name

    @property
    def login(self) -> Login | None:
        """How its host is reached, whether that is listed or was obtained."""
        lease = self.state.lease
        if lease is None:
            return self.spec.login
        return lease.host if isinstance(lease.host, Login) else None

    @property
    def has_host(self) -> bool:
        """Whether the node is on a host, rather than a container on the cluster's one engine."""
        return self.spec.login is not None or self.state.lease is not None

    @property
    def initializes_host(self) -> bool:
        """Whether initialization commands run outside the place where Ray runs."""
        return self.has_host and self.spec.settings.image is not None

    @property
    def trial_commands(self) -> tuple[str, ...]:
        """The commands that set up a new container."""
        settings = self.spec.settings
        first = () if self.initializes_host else settings.initialization_commands
        return first + settings.setup_commands
