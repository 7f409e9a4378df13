"""Where a real node lives: on a host, with or without a container, or in a container alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from raycluster_sdk.errors import EngineError, NotRunningError
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.model.requests import Where
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.node.cluster_network import ClusterNetwork
from raycluster_sdk.node.container import NodeContainer
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.runners.process import ProcessRunner

if TYPE_CHECKING:
    from raycluster_sdk.node.connections import Connections


@attrs.frozen
class Place:
    """The spec has the login of the node's host, whether that is listed or was obtained."""

    spec: NodeSpec
    host: NodeShell | None
    connections: Connections

    async def container_on(self, kind: str | None = None) -> NodeContainer:
        """The node's container on the engine of a kind; by default, on the wanted one."""
        spec, kind = self.spec, kind or self.spec.settings.engine or "docker"
        if self.host is None:
            engine = await self.connections.engine_of(spec.config)
            return NodeContainer(spec, engine, kind, ProcessRunner())
        engine = await self.connections.engine_on(self.host.runner, spec, kind)
        return NodeContainer(spec, engine, kind, self.host.runner)

    async def containers(self, state: NodeState) -> list[NodeContainer]:
        """Its container on each engine that it uses or has used."""
        kinds = (self.spec.settings.engine, *(state.record.engines if state.record else ()))
        found = []
        for kind in dict.fromkeys(filter(None, kinds)):
            try:
                found.append(await self.container_on(kind))
            except EngineError:
                # Nothing was ever made on an engine that is not there.
                if state.container and state.container.engine == kind:
                    raise
        return found

    async def shell(self, state: NodeState, where: Where = "auto") -> NodeShell:
        """By default, where Ray runs."""
        name, container = self.spec.name, state.container
        if where == "host":
            if self.host is None:
                raise NotRunningError(f"{name} is a container of the docker provider, with no host")
            return self.host
        if container is not None and container.running:
            return (await self.container_on(container.engine)).shell(container.id)
        bare = container is None and (state.raylet or not self.spec.settings.image)
        if self.host is not None and bare and where == "auto":
            return self.host
        remedy = '; where="host" reaches its host' if self.host else ""
        raise NotRunningError(f"{name} has no running container{remedy}")

    async def filesystem(self, state: NodeState, where: Where = "auto") -> RemoteFilesystem:
        shell = await self.shell(state, where)
        if not shell.in_container and state.host_home:
            state = attrs.evolve(state, home=state.host_home)
        return shell.filesystem(state)

    async def networking(self) -> Mapping[str, Any]:
        """How a new container joins its network."""
        if self.host is not None:
            return {"HostConfig": {"NetworkMode": "host"}}
        network = await self.network()
        async with self.connections.turns[network.name]:
            return await network.join(self.spec)

    async def network(self) -> ClusterNetwork:
        """That of containers without hosts."""
        config = self.spec.config
        engine = await self.connections.engine_of(config)
        return ClusterNetwork(engine, config.cluster_name, config.provider.internal_network)
