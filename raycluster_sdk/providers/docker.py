"""The provider for a whole cluster on one container engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.cluster_network import nodes_on
from raycluster_sdk.node.connections import Connections
from raycluster_sdk.node.engine_lock import hold_engine_lock
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.providers.source import HostSource
from raycluster_sdk.providers.sourced import SourceProvider
from raycluster_sdk.runners.engine.client import Engine


class DockerProvider(SourceProvider):
    """Runs a whole cluster on one Docker or Podman engine, for `provider.type: docker`.

    Each node is a container on a network of the cluster's own, and is found again by its labels.
    The engine is the config's `provider.host`, or else the one that the Docker CLI would use.
    One instance may serve several clusters.
    """

    def __init__(self) -> None:
        self._compose(OneEngine)


class OneEngine(HostSource):
    """The engine has room for every node, so there is nothing to obtain."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def machines(self, config: ClusterConfig) -> Mapping[str, Machine]:
        found = await nodes_on(await self._engine(config), config.cluster_name)
        return dict.fromkeys((HEAD, *found), Machine(id="engine", is_engine=True))

    async def acquire(self, specs: Sequence[NodeSpec], *, force: bool) -> None:
        return

    async def release(self, spec: NodeSpec) -> None:
        return

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        await hold_engine_lock(await self._engine(spec.config), spec.cluster, holder, acquired)

    async def _engine(self, config: ClusterConfig) -> Engine:
        if config.provider.head_ip is not None or config.docker is None:
            raise ConfigError("DockerProvider needs docker.image and worker counts, not hosts")
        return await self._connections.engine_of(config)
