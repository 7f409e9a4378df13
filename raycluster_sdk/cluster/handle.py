"""The one owner of what a `Cluster` knows between calls: its config, its hosts and its nodes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import cast

from raycluster_sdk.cluster.kept_jobs import KeptJobs
from raycluster_sdk.concurrency import gather, now
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    ConfigError,
    NotRunningError,
    RayClusterError,
    UnreachableError,
    some,
)
from raycluster_sdk.handover import calls
from raycluster_sdk.handover.jobs import BothHeads
from raycluster_sdk.model.handover import HandoverPhase
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.ray_api import RayApi
from raycluster_sdk.model.record import Roster
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.intent import Converge, Look
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.sides import side_of_roster
from raycluster_sdk.updater.decide.snapshot import Snapshot, where_head_is
from raycluster_sdk.updater.observe.nodes import find, observe
from raycluster_sdk.updater.observe.ray import api_of
from raycluster_sdk.updater.operations import Operation
from raycluster_sdk.updater.session import Session

# Spares a run of commands a round trip each, and still follows changes made by others.
_FRESH_S = 10
_ASKING_WORKERS_S = 20


class ClusterHandle:
    """The way to one cluster, for its changes, commands and jobs."""

    def __init__(self, session: Session, config: ClusterConfig) -> None:
        self.session = session
        self.provider = session.provider
        # Before Ray first answers, a failure is more likely a wrong login than a passing fault.
        self.has_reached_ray = False
        # It leads back to the cluster even if a new config shares no host with it.
        self._roster: Roster | None = None
        self._layout: Layout | None = None
        self.kept_jobs = KeptJobs(self)
        self.adopt(config)

    @property
    def config(self) -> ClusterConfig:
        return self._config

    @property
    def is_changing(self) -> bool:
        return self.session.is_changing(self._config.cluster_name)

    @contextlib.asynccontextmanager
    async def changing(self, config: ClusterConfig | None = None) -> AsyncIterator[Operation]:
        """Wait for this change's turn. A new `config` becomes the cluster's once it is accepted.

        Without one, the change gets whichever config is the cluster's when its turn comes.
        """
        async with self.session.turn(self._config.cluster_name):
            wanted = config or self._config
            operation = Operation(self.session, wanted, self._roster, lambda: self.adopt(wanted))
            self.forget()
            try:
                yield operation
            finally:
                self._remember(operation)
                self.forget()

    def operation(self, config: ClusterConfig | None = None) -> Operation:
        """For looking and planning, which need no turn."""
        return Operation(self.session, config or self._config, self._roster)

    async def plan(self, config: ClusterConfig | None, intent: Converge) -> Plan:
        operation = self.operation(config)
        plan = await calls.plan(operation, intent)
        self._remember(operation)
        return plan

    async def converge(
        self, config: ClusterConfig | None, intent: Converge, name: str, consent: Consent
    ) -> ApplyResult:
        """A handover that is undone leaves the cluster with the config that it had."""
        back = functools.partial(self.adopt, self._config)
        return await calls.converge(self.changing, config, intent, name, consent, back)

    async def tend_handover(self) -> None:
        async with self.changing() as operation:
            await calls.tend(operation, functools.partial(self.adopt, self._config))

    async def snapshot(self) -> Snapshot:
        operation = self.operation()
        snapshot = await operation.look(Look())
        self._remember(operation)
        return snapshot

    def adopt(self, config: ClusterConfig) -> None:
        self._config = config
        self.forget()

    def _remember(self, operation: Operation) -> None:
        """A config that was only planned, or was refused, may have led to another cluster."""
        if operation.config is self._config:
            self._roster = operation.roster

    def forget(self) -> None:
        """Look at each node anew when it is next needed."""
        self._seen: dict[str, tuple[float, Node]] = {}
        # During a handover, the head that is not live.
        self._other_head: Node | None = None

    def redactor(self, head: Head) -> Redactor:
        return Redactor.of(self.config, head.token)

    async def layout(self) -> Layout:
        await self.session.open()
        while self._layout is None or self._layout.config is not self.config:
            self._layout = await self.session.layout(self.config, Look())
        return self._layout

    async def node(self, name: str) -> Node:
        if not isinstance(name, str):
            raise ConfigError(f'node must be "head" or a name from status(), not {name!r}')
        layout = await self.layout()
        name = layout.head if name == HEAD and HEAD not in layout.logins else name
        seen = self._seen
        since, node = seen.get(name, (0, None))
        if node is None or now() - since > _FRESH_S:
            node = await self._find(layout, name)
            if node.state.raylet is not None:
                seen[name] = now(), node
        return node

    async def running_head(self) -> Node:
        head = await self.named_node(HEAD)
        if head.state.head is None:
            name, why = self.config.cluster_name, head.state.ended and f" ({head.state.ended})"
            raise NotRunningError(f"cluster {name} is not running{why}; call up()")
        return head

    async def named_node(self, name: str) -> Node:
        """As `node`, but `head` never stands for a host that the cluster's head has left."""
        layout = await self.layout()
        if name != HEAD or layout.counted:
            return await self.node(name)
        try:
            head = await self.node(name)
        except UnreachableError as error:
            if moved := await self._ask_workers(layout):
                raise UnreachableError(error.node, f"it does not answer, and {moved}") from error
            raise
        if head.state.head is None:
            record = head.state.record
            if record and record.roster.head != layout.head:
                raise NotRunningError(where_head_is(layout, record.roster))
            if not (record and record.fields) and (moved := await self._ask_workers(layout)):
                raise NotRunningError(moved)
        return head

    async def _ask_workers(self, layout: Layout) -> str:
        """Where the head has moved to, if they know of that."""
        if len(layout.logins) > 1 or self._roster:
            with contextlib.suppress(RayClusterError, TimeoutError):
                async with asyncio.timeout(_ASKING_WORKERS_S):
                    return (await self.operation().look(Look(skip=layout.head))).moved_head
        return ""

    async def head_with_dashboard(self) -> Node:
        head = await self.running_head()
        if head.head.dashboard is None:
            self.forget()
            if head.state.record and head.state.record.has_dashboard:
                raise NotRunningError(
                    f"{head.name}: Ray's dashboard has stopped, so jobs cannot be reached."
                    " status() tells why, and up() starts the head again"
                )
            raise NotRunningError(
                f"{head.name}: Ray's dashboard is not running. It needs ray[default] on the head,"
                " and no --include-dashboard=false"
            )
        self.has_reached_ray = True
        return head

    async def api(self) -> RayApi:
        api = await self.provider.driver(await self.head_with_dashboard()).ray_api()
        other = await api_of(self.provider, self._other_head)
        return cast(RayApi, BothHeads(api, other)) if other else api

    async def _look(self, spec: NodeSpec) -> NodeState:
        """While a node runs where it did, its source need not be asked, and may be down."""
        _, known = self._seen.get(spec.name, (0, None))
        if known is not None:
            state = await observe(self.provider, spec, known.state.lease)
            if state.raylet is not None or state.lease is None:
                return state
        return await find(self.provider, spec)

    async def _find(self, layout: Layout, name: str) -> Node:
        snapshot = None
        if layout.allows(name):
            layout = layout.on(side_of_roster(self._roster))
            specs = {each: layout.spec(each) for each in (layout.head, name)}
            try:
                found = await gather(*(self._look(spec) for spec in specs.values()))
                states = dict(zip(specs, found, strict=True))
            except UnreachableError as error:
                # A worker can be reached without its head.
                if error.node == name or name == layout.head:
                    raise
                states = {name: await self._look(specs[name])}
            snapshot = Snapshot(layout=layout, specs=specs, states=states)
        if snapshot is None or _may_be_the_wrong_side(snapshot):
            snapshot = await self.snapshot()
            if name in snapshot.unreachable:
                raise snapshot.unreachable[name]
        if name == layout.head:
            has_jobs = snapshot.handover and snapshot.handover.phase is not HandoverPhase.STARTING
            self._other_head = snapshot.other.gcs_node if snapshot.other and has_jobs else None
        snapshot = snapshot.side_of(name)
        if name not in snapshot.states or (layout.counted and not snapshot.states[name].present):
            problem = f"has no node {name!r}"
            if name == layout.head:
                problem = "is not running; call up()"
            elif snapshot.members:
                problem += f"; it has {some(sorted(snapshot.members))}"
            raise NotRunningError(f"cluster {self.config.cluster_name} {problem}")
        return snapshot.node(name, snapshot.head_facts())


def _may_be_the_wrong_side(snapshot: Snapshot) -> bool:
    has_two = any(state.has_other_side for state in snapshot.states.values())
    return has_two or (snapshot.layout.side == "b" and not snapshot.has_things)
