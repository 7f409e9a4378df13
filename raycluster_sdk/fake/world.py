"""The fake's hosts, and all else that its callers share."""

from __future__ import annotations

import ipaddress
import itertools
from collections.abc import Container, Iterator, Mapping

import attrs

from raycluster_sdk.config.hosts import Login, standing_hosts
from raycluster_sdk.fake.machines import Queue
from raycluster_sdk.fake.node import FakeNode
from raycluster_sdk.fake.packages import FakeIndex
from raycluster_sdk.fake.ray import Scripted
from raycluster_sdk.fake.serve import Script
from raycluster_sdk.model.door import DoorState
from raycluster_sdk.model.kept import Notes
from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import ForeignRaylet, Node
from raycluster_sdk.providers.pool.claims import Claim, Note

VERSIONS = Versions("2.61.0", "3.11.0")
# Set aside for benchmarks, so that nothing real has these addresses.
_FIRST_ADDRESS = ipaddress.IPv4Address("198.18.0.1")


@attrs.define(eq=False)
class FakeHost:
    """One machine. Nodes of several clusters share its address and its ports."""

    name: str
    address: str
    # For a container without a host, that of its side b.
    second_address: str = ""
    # By cluster and name, which ends in `+b` for that side.
    nodes: dict[tuple[str, str], FakeNode] = attrs.field(factory=dict)
    # The holders of the locks that are kept here, by cluster and name.
    locks: dict[tuple[str, str], str] = attrs.field(factory=dict)
    # A pool's claim on it, with its token.
    claim: tuple[str, Claim] | None = None
    # Those that supervisors have given up, by cluster and node.
    left_claims: dict[tuple[str, str], Claim] = attrs.field(factory=dict)
    # The pool's notes, by cluster.
    pool_notes: dict[str, Note] = attrs.field(factory=dict)
    # What it remembers of kept things, by cluster.
    notes: dict[str, Notes] = attrs.field(factory=dict)
    # Its front doors by cluster, and their requests: the cluster, the side, and when each ends.
    doors: dict[str, DoorState] = attrs.field(factory=dict)
    requests: list[tuple[str, str, float]] = attrs.field(factory=list)
    # Its services then do nothing, and answer nobody.
    is_off: bool = False

    def node(self, spec: NodeSpec) -> FakeNode:
        first = spec.cluster, spec.name
        if first not in self.nodes:
            self.nodes[first] = FakeNode(spec.name, self.address, spec.cluster)
        key = spec.cluster, spec.name + "+b" * (spec.side == "b")
        if key not in self.nodes:
            self.nodes[key] = self.nodes[first].empty_side()
            self.nodes[key].address = self.second_address or self.address
        return self.nodes[key]

    def has_other_side(self, spec: NodeSpec) -> bool:
        other = self.nodes.get((spec.cluster, spec.name + "+b" * (spec.side == "a")))
        return bool(other and (other.record or other.container))

    def retire(self, spec: NodeSpec) -> None:
        key = spec.cluster, spec.name + "+b" * (spec.side == "b")
        self.nodes[key] = self.node(spec).empty_side()

    def take(self, cluster: str, name: str) -> list[FakeNode]:
        """Take both sides of a node off the host."""
        sides = (self.nodes.pop((cluster, name + suffix), None) for suffix in ("", "+b"))
        return [each for each in sides if each]

    def is_claimed_for(self, spec: NodeSpec) -> bool:
        claim = self.claim and self.claim[1]
        return bool(claim and (claim.cluster, claim.node) == (spec.cluster, spec.name))

    def busy_ports(self, address: str = "") -> frozenset[int]:
        here = [x for x in self.nodes.values() if x.address == (address or self.address)]
        heads = [node.head for node in here if node.head]
        ports = (port for x in heads for port in (x.gcs_port, x.dashboard and x.dashboard[1]))
        proxies = (x.ray.serve.port for x in here if x.head and x.ray)
        doors = (door.address[1] for door in self.doors.values() if door.running)
        return frozenset(filter(None, (*ports, *proxies, *doors)))

    def strangers(self, cluster: str) -> tuple[ForeignRaylet, ...]:
        return tuple(
            ForeignRaylet(pid=pid, gcs_port=node.gcs_port, cluster=slug(node.cluster))
            for pid, node in enumerate(self.nodes.values(), 1000)
            if node.cluster != cluster and node.is_running
        )


class World:
    def __init__(self, resources: Mapping[str, float] | None = None) -> None:
        self.resources = {"CPU": 4.0} if resources is None else dict(resources)
        # A host exists once it is asked for.
        self.hosts: dict[str, FakeHost] = {}
        self.by_address: dict[str, FakeHost] = {}
        self.queue = Queue()
        # The nodes of Slurm jobs that have ended themselves, by the path of their logs.
        self.saved_logs: dict[str, FakeNode] = {}
        # Image ids by name, and what is in them.
        self.builds: dict[str, str] = {}
        self.versions: dict[str, Versions] = {}
        self.index = FakeIndex(VERSIONS.ray)
        self.commands: list[Scripted] = []
        self.jobs: list[Scripted] = []
        self.applications: dict[str, Script] = {}
        # Firewall rules: the node that is dialled, its ports, and the node that dials.
        self.blocks: list[tuple[str, Container[int] | None, str | None]] = []
        # The nodes whose `shared_storage` is a folder of their own, and who left each mark there.
        self.unshared: set[str] = set()
        self.marks: dict[str, Node] = {}
        self._addresses = (str(_FIRST_ADDRESS + offset) for offset in itertools.count())

    def host(self, name: str) -> FakeHost:
        if name not in self.hosts:
            host = self.hosts[name] = FakeHost(name, next(self._addresses))
            self.by_address[host.address] = host
        return self.hosts[name]

    def host_at(self, login: Login) -> FakeHost:
        port = "" if login.port in (None, 22) else f":{login.port}"
        return self.host(login.address + port)

    def host_of(self, node: Node) -> FakeHost:
        """A container without a host is a machine of its own."""
        login = node.login
        if login:
            return self.host_at(login)
        host = self.host(f"{node.spec.cluster}/{node.name}")
        if node.spec.side == "b" and not host.second_address:
            host.second_address = next(self._addresses)
            self.by_address[host.second_address] = host
        return host

    def nodes(self, cluster: str | None = None) -> Iterator[FakeNode]:
        everywhere = (node for host in self.hosts.values() for node in host.nodes.values())
        return (node for node in everywhere if cluster in (None, node.cluster))

    def give_back(self, node: Node, why: str) -> None:
        """As a supervisor does from the machine itself. A head's takes the other jobs along."""
        if not (node.state.lease and node.state.lease.is_job):
            host, key = self.host_of(node), (node.spec.cluster, node.name)
            if host.claim and host.is_claimed_for(node.spec):
                host.left_claims[key], host.claim = host.claim[1], None
            return
        spec = attrs.evolve(node.spec, name="login", side="a")
        login = self.host_at(standing_hosts(spec.config)[0]).node(spec)
        for (cluster, name), request in self.queue.requests.items():
            is_meant = cluster == node.spec.cluster and (node.spec.is_head or name == node.name)
            if is_meant and not request.lost:
                request.lost, request.given_back = why, True
                for model in self.host(request.host).take(cluster, name):
                    model.stop()
                    self.saved_logs[f"/saved/{request.host}"] = model
                    login.supervisor_events += model.supervisor_events

    def build(self, spec: NodeSpec) -> str | None:
        image = spec.settings.image
        if image and image not in self.builds:
            self.builds[image] = f"sha256:{digest(image, 64)}"
        return spec.image_id or self.builds.get(image or "")

    def installed(self, node: FakeNode) -> Versions:
        image_id = node.container.image_id if node.container else ""
        return node.python_env or self.versions.get(image_id, VERSIONS)


def lock_name(node: Node) -> str:
    """Without a host, each side's container has a lock of its own."""
    return node.name + "+b" * (node.spec.side == "b" and not node.has_host)
