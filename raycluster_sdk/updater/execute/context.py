"""What the nodes of one apply share."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable

import attrs

from raycluster_sdk.concurrency import now
from raycluster_sdk.config.model import UpdateConfig
from raycluster_sdk.events import Event, Notice
from raycluster_sdk.model.lease import Lease
from raycluster_sdk.model.ray_api import RayApi, Work
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.result import Timing
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.checks.links import Dialer
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.ports import PortChooser
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.execute.head import HeadLink
from raycluster_sdk.updater.execute.keeping_jobs import KeepingJobs
from raycluster_sdk.updater.execute.peers import PeerGroups
from raycluster_sdk.updater.execute.requests import MachineRequests
from raycluster_sdk.updater.execute.roster import RecordWriter
from raycluster_sdk.updater.lock import ClusterLock
from raycluster_sdk.updater.observe.nodes import observe
from raycluster_sdk.updater.observe.ray import api_of


@attrs.define(kw_only=True)
class ApplyContext:
    provider: Provider
    diff: Diff
    lock: ClusterLock
    emit: Callable[[Event], None]
    head: HeadLink
    records: RecordWriter
    redact: Redactor
    ports: PortChooser
    peers: PeerGroups
    # Connects from the head to workers.
    dialer: Dialer
    # Whether anything ran on the cluster when the present stage began.
    busy: bool = True
    # Ray's ids of the nodes that then ran a driver which nobody had submitted.
    with_drivers: set[str] = attrs.field(factory=set)
    # Likewise, of those that had a Serve replica.
    with_replicas: set[str] = attrs.field(factory=set)
    interrupted: list[Work] = attrs.field(factory=list)
    drain_timeouts: list[str] = attrs.field(factory=list)
    timings: list[Timing] = attrs.field(factory=list)
    # What the Python environments that were built, and the containers that were tried, will run.
    built: dict[str, Versions] = attrs.field(factory=dict)
    # The nodes that were seen to share the folder of `shared_storage`.
    storage_proven: set[str] = attrs.field(factory=set)
    # A lock for each machine on which several workers start.
    shared_machines: dict[str, asyncio.Lock]
    _began: float = attrs.field(factory=now, init=False)

    @functools.cached_property
    def requests(self) -> MachineRequests:
        return MachineRequests(self.provider, self.snapshot.layout.config)

    @functools.cached_property
    def jobs(self) -> KeepingJobs:
        return KeepingJobs(self)

    @property
    def snapshot(self) -> Snapshot:
        return self.diff.snapshot

    @property
    def states(self) -> dict[str, NodeState]:
        """The nodes as they are now, whereas the snapshot has them as the plan saw them."""
        return self.records.states

    @property
    def limits(self) -> UpdateConfig:
        return self.snapshot.layout.config.update

    @property
    def cluster(self) -> str:
        return self.diff.plan.cluster

    def elapsed(self) -> float:
        return now() - self._began

    def node(self, name: str, *, stopping: bool = False) -> Node:
        """A node that is `stopping` still belongs to the old head, until a new one is ready."""
        head = self.head
        facts = head.former if stopping and not head.ready.is_set() else head.facts
        return Node(self.snapshot.specs[name], self.states[name], facts)

    async def refresh(self, name: str, lease: Lease | None = None) -> NodeState:
        """Look at a node again; by default, on the machine that it had."""
        lease = lease or self.states[name].lease
        state = await observe(self.provider, self.snapshot.specs[name], lease)
        # Only we write the record now, and a provider may not yet have had a place to put it.
        state = attrs.evolve(state, record=self.states[name].record)
        self.states[name] = state
        return state

    async def api(self) -> RayApi | None:
        """That of the old head, for as long as a head that is to restart has not stopped."""
        head = self.snapshot.gcs_node if self.head.former_runs else self.head.node
        return await api_of(self.provider, head)

    def notice(self, name: str, message: str) -> None:
        self.emit(Notice(self.cluster, name, self.redact(message)))
