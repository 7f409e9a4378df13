"""What a node is, as observed."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from raycluster_sdk.model.network import Address
from raycluster_sdk.model.record import Record
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.tree import MountState


@attrs.frozen(kw_only=True)
class Raylet:
    """The running Ray node that we started. Its id is new at each start."""

    node_id: str
    ip: str
    gcs_address: str = ""
    python: str = ""
    # The ports on which it listens, and the lowest of its worker processes' (0 if they take any).
    ports: tuple[int, ...] = ()
    first_worker_port: int = 0


@attrs.frozen(kw_only=True)
class Head:
    """What is known of the head's services. `token` is None without authentication."""

    ip: str = ""
    gcs_port: int | None = None
    dashboard: tuple[str, int] | None = None
    # Ray was started, or installed, without its dashboard, so it has no HTTP API.
    without_dashboard: bool = False
    client_port: int | None = None
    token: str | None = attrs.field(default=None, repr=False)


@attrs.frozen(kw_only=True)
class Container:
    """The node's own container."""

    id: str
    image_id: str
    running: bool
    # It is up, but no command can be run in it; `running` is then false.
    broken: bool = False
    engine: str = "docker"
    # Its address on a network of its own, and the ports that the engine publishes on loopback.
    address: str = ""
    published: Mapping[int, int] = attrs.field(factory=dict)
    env_files_changed: bool = False


@attrs.frozen(kw_only=True)
class ForeignRaylet:
    """A Ray node on the same machine that belongs to someone else."""

    pid: int
    gcs_port: int | None
    # The name of its cluster, if this library manages it.
    cluster: str | None = None
    from_launcher: bool = False


@attrs.frozen(kw_only=True)
class NodeState:
    record: Record | None = None
    # The node has something of the cluster's, but no record that can be read.
    damaged: bool = False
    # Equal for nodes that share processes and ports.
    machine: str = ""
    # Host fingerprint; detects one host listed twice.
    identity: str = ""
    # The address that Ray should use; empty until a counted node exists.
    address: str = ""
    # The home folder where Ray runs and, in a container, its user as `uid:gid`.
    home: str = ""
    owner: str | None = None
    raylet: Raylet | None = None
    # The services that run here, once a GCS of ours listens.
    head: Head | None = None
    # The folder with Ray's logs of the latest start.
    logs: str = ""
    # Whether any process of the last start is still there.
    starting: bool = False
    # The token that we left on the node, and the lives whose state it keeps on disk.
    token: str | None = attrs.field(default=None, repr=False)
    stores: tuple[str, ...] = ()
    container: Container | None = None
    foreign_container: str | None = None
    # The build that the wanted image's name means now, here or in its registry.
    image_id: str | None = None
    # None where the files were not looked at.
    mounts: Mapping[str, MountState] | None = None
    busy_ports: frozenset[int] = frozenset()
    strangers: tuple[ForeignRaylet, ...] = ()
    # Other nodes of a cluster of this name that run on the same machine.
    siblings: tuple[str, ...] = ()
    # The network interface that has `address`.
    interface: str = ""
    # Why Ray no longer runs here: when and how it ended, and its last telling log line.
    death: str = ""
    # Ray runs, but its session folder has been deleted, so it can start no more workers.
    session_lost: bool = False
    # All of the node's addresses; empty if they are not known.
    addresses: tuple[Address, ...] = ()

    @property
    def present(self) -> bool:
        return self.record is not None or self.damaged


@attrs.frozen
class Node:
    """All that a provider needs to act on a node."""

    spec: NodeSpec
    state: NodeState
    head: Head

    @property
    def name(self) -> str:
        return self.spec.name
