"""Real drivers on the machines of a source."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Generic, TypeVar

from raycluster_sdk.concurrency import Latest
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.lease import Forecast
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Node
from raycluster_sdk.node.connections import Connections, RunnerFactory
from raycluster_sdk.node.driver import NodeDriver
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.node.real_driver import RealDriver
from raycluster_sdk.node.routes import Routes
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.providers.source import HostSource

T = TypeVar("T")


class SourceProvider(Provider):
    """Runs nodes on the machines that a `HostSource` obtains.

    On a machine, all works as on a listed host. Give it to `Cluster` with a config whose
    `provider.type` is `custom`, or return it from an entry point. Its methods are those of
    `Provider`.

    Args:
        source: What obtains the machines.

    Raises:
        ConfigError: The source lacks a method of `HostSource`.
    """

    def __init__(self, source: HostSource) -> None:
        methods = ("machines", "acquire", "release", "hold", "forecast")
        if lacking := [name for name in methods if not callable(getattr(source, name, None))]:
            raise ConfigError(
                f"{type(source).__name__} is no HostSource, as it lacks {', '.join(lacking)}; only"
                " a subclass of HostSource may leave out forecast"
            )
        self._compose(lambda connections: source)

    def _compose(
        self,
        make_source: Callable[[Connections], HostSource],
        runner_factory: RunnerFactory | None = None,
    ) -> None:
        """A source of ours shares the drivers' connections, and is made anew with them."""
        self._make_source, self._runner_factory = make_source, runner_factory
        self._users = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._renew()

    def _renew(self) -> None:
        self._connections = Connections(self._runner_factory)
        self._routes = Routes(self._connections)
        self._source = self._make_source(self._connections)

    async def open(self) -> None:
        dead = None
        if self._loop is not None and self._loop.is_closed():
            # The connections died with the loop of an earlier `asyncio.run`.
            self._users, dead = 0, self._routes
            self._renew()
        self._users += 1
        self._loop = asyncio.get_running_loop()
        if dead:
            await dead.abandon()

    async def close(self) -> None:
        self._users = max(0, self._users - 1)
        if self._users == 0:
            routes, connections = self._routes, self._connections
            self._renew()
            try:
                await routes.close()
            finally:
                await connections.close()

    def driver(self, node: Node) -> NodeDriver:
        return RealDriver(node, self._connections, self._routes)

    async def machines(self, config: ClusterConfig) -> Mapping[str, Machine]:
        return await self._source.machines(config)

    async def acquire(self, specs: Sequence[NodeSpec], *, force: bool) -> None:
        await self._source.acquire(specs, force=force)

    async def release(self, spec: NodeSpec) -> None:
        await self._routes.leave(spec)
        await self._connections.leave(spec)
        await self._source.release(spec)

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        await self._source.hold(spec, holder, acquired)

    async def forecast(self, specs: Sequence[NodeSpec]) -> Forecast:
        return await self._source.forecast(specs)


class ByCluster(Generic[T]):
    """The latest answer for each cluster, for as long as it is asked with the same config."""

    def __init__(self, ask: Callable[[ClusterConfig], Awaitable[T]]) -> None:
        self._ask = ask
        self._known: dict[str, tuple[ClusterConfig, Latest[T]]] = {}

    def of(self, config: ClusterConfig) -> Latest[T]:
        known = self._known.get(config.cluster_name)
        if known is None or (known[0] is not config and known[0] != config):
            known = config, Latest(lambda: self._ask(config))
        self._known[config.cluster_name] = config, known[1]
        return known[1]
