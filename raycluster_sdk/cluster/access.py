"""Finding the nodes and the Ray of a running cluster, for commands and jobs."""

from __future__ import annotations

import time

from raycluster_sdk.concurrency import gather
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError, NotRunningError, UnreachableError
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.ray_api import RayApi
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.state import Head, Node
from raycluster_sdk.updater.decide.intent import Intent
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.survey import observe
from raycluster_sdk.updater.session import Session

# Spares a run of commands a round trip each, and still follows changes made by others.
_FRESH_S = 10
_GLANCE = Intent(glance=True)


class Access:
    def __init__(self, session: Session, config: ClusterConfig) -> None:
        self.session = session
        self.provider = session.provider
        # Until then, a failure is more likely a wrong login than a passing fault.
        self.has_reached_ray = False
        self.use(config)

    def use(self, config: ClusterConfig) -> None:
        self.config = config
        self._layout: Layout | None = None
        self.forget()

    def forget(self) -> None:
        self._seen: dict[str, tuple[float, Node]] = {}

    def redactor(self, head: Head) -> Redactor:
        return Redactor.of(self.config, head.token)

    async def snapshot(self) -> Snapshot:
        return await self.session.look(self.config, _GLANCE)

    async def node(self, name: str) -> Node:
        if not isinstance(name, str):
            raise ConfigError(f'node must be "head" or a name from status(), not {name!r}')
        await self.session.open()
        layout = self._layout = self._layout or await self.session.layout(self.config, _GLANCE)
        name = layout.head if name == HEAD and HEAD not in layout.logins else name
        seen = self._seen
        since, node = seen.get(name, (0, None))
        if node is None or time.monotonic() - since > _FRESH_S:
            node = await self._find(layout, name)
            if node.state.raylet is not None:
                seen[name] = time.monotonic(), node
        return node

    async def running_head(self) -> Node:
        head = await self.node(HEAD)
        if head.state.head is None:
            raise NotRunningError(f"cluster {self.config.cluster_name} is not running; call up()")
        return head

    async def head_with_dashboard(self) -> Node:
        head = await self.running_head()
        if head.head.dashboard is None:
            self.forget()
            raise NotRunningError(
                f"{head.name}: Ray's dashboard is not running. It needs ray[default] on the head,"
                " and no --include-dashboard=false"
            )
        self.has_reached_ray = True
        return head

    async def api(self) -> RayApi:
        return await self.provider.ray_api(await self.head_with_dashboard())

    async def _find(self, layout: Layout, name: str) -> Node:
        if layout.allows(name):
            snapshot = Snapshot(layout=layout)
            snapshot.specs = {each: layout.spec(each) for each in (layout.head, name)}
            try:
                states = await gather(*(observe(self.provider, s) for s in snapshot.specs.values()))
            except UnreachableError as error:
                # A worker can be reached without its head.
                if error.node == name or name == layout.head:
                    raise
                snapshot.states[name] = await observe(self.provider, snapshot.specs[name])
            else:
                snapshot.states = dict(zip(snapshot.specs, states, strict=True))
        else:
            snapshot = await self.snapshot()
            if name in snapshot.unreachable:
                raise snapshot.unreachable[name]
        if name not in snapshot.states or (layout.counted and not snapshot.states[name].present):
            problem = f"has no node {name!r}"
            if name == layout.head:
                problem = "is not running; call up()"
            elif snapshot.members:
                problem += f"; it has {', '.join(sorted(snapshot.members)[:20])}"
            raise NotRunningError(f"cluster {self.config.cluster_name} {problem}")
        return snapshot.node(name, snapshot.head_facts())
