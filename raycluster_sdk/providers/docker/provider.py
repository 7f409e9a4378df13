"""The provider for a whole cluster on one container engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.config.hosts import Login, split_target
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.names import slug
from raycluster_sdk.model.requests import StepContext
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node.container import NodeContainer
from raycluster_sdk.node.driver import NodeDriver
from raycluster_sdk.node.labels import NODE_LABEL, cluster_labels
from raycluster_sdk.providers.docker.lease import hold_lease
from raycluster_sdk.providers.docker.network import ClusterNetwork
from raycluster_sdk.providers.real import RealProvider
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.engine.objects import list_containers, list_volumes
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.protocol import CommandRunner

_DASHBOARD_PORT = 8265


class DockerProvider(RealProvider):
    """Runs a whole cluster on one Docker or Podman engine, for `provider.type: docker`.

    Each node is a container on a network of the cluster's own, and is found again by its labels.
    The engine is the config's `provider.host`, or else the one that the Docker CLI would use.
    One instance may serve several clusters.
    """

    async def discover(self, config: ClusterConfig) -> Sequence[str]:
        """Find the cluster's nodes that have a container or a volume on the engine.

        Args:
            config: Names the cluster and its engine.

        Returns:
            The nodes' names, sorted.

        Raises:
            EngineError: The engine is missing, or is closed to us.
            UnreachableError: The engine, or the host that it is on, does not answer.
        """
        engine = await self._engine_of(config)
        labels = cluster_labels(config.cluster_name, counted=True)
        found = await gather(list_containers(engine, labels), list_volumes(engine, labels))
        return sorted({each["Labels"][NODE_LABEL] for things in found for each in things})

    async def observe(self, spec: NodeSpec, *, thorough: bool) -> NodeState:
        """Read a node's state. The cluster's network counts as a part of the head.

        Args:
            spec: The node.
            thorough: Also look at its mounted files and its image.

        Returns:
            Its record and live facts.

        Raises:
            ConfigError: The config lists hosts, or has no image.
            EngineError: The engine refused a request.
            UnreachableError: The engine does not answer.
        """
        state = await super().observe(spec, thorough=thorough)
        if not spec.is_head or (state.container and state.container.running):
            return state
        # The head's address is reserved for as long as the network exists.
        network = await self._network(spec.config)
        address = await network.head_address()
        if address is None and not await network.exists_of_either_kind():
            return state
        return attrs.evolve(state, address=address or state.address, damaged=state.record is None)

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        """Hold the cluster's lock until cancelled, as a lease that lapses 15 s after its holder.

        Args:
            spec: Any node of the cluster.
            holder: What others are told of who has the lock.
            acquired: Is called once the lock is held. The call returns if the lock is then lost.

        Raises:
            ClusterBusyError: Someone else holds it.
        """
        await hold_lease(await self._engine_of(spec.config), spec.cluster, holder, acquired)

    async def perform(self, node: Node, step: Step, context: StepContext) -> None:
        """Carry out a step. The cluster's network goes with the head, which is removed last.

        Args:
            node: The node, as it was last observed.
            step: What to do.
            context: The step's command, and where its output and progress go.

        Raises:
            CommandError: A command failed.
            EngineError: The engine refused a request.
            UnreachableError: The engine does not answer.
        """
        await super().perform(node, step, context)
        config = node.spec.config
        if step is Step.REMOVE and node.spec.is_head and not await self.discover(config):
            await (await self._network(config)).remove()

    def _another(self, spec: NodeSpec) -> RealProvider:
        return DockerProvider()

    def _driver(self, spec: NodeSpec) -> NodeDriver:
        if spec.login is not None or spec.settings.image is None:
            raise ConfigError("DockerProvider needs docker.image and worker counts, not hosts")

        async def container_on(kind: str) -> NodeContainer:
            return NodeContainer(spec, await self._engine_of(spec.config), kind, ProcessRunner())

        return NodeDriver(spec, None, container_on, lambda: self._networking(spec))

    async def _networking(self, spec: NodeSpec) -> Mapping[str, Any]:
        network = await self._network(spec.config)
        async with self._turns[network.name]:
            head_address = await network.ensure()
        body: dict[str, Any] = {
            "Hostname": slug(spec.name),
            "HostConfig": {"NetworkMode": network.name},
        }
        if not spec.is_head:
            return body
        fixed = {"IPAMConfig": {"IPv4Address": head_address}}
        body["NetworkingConfig"] = {"EndpointsConfig": {network.name: fixed}}
        if not network.internal:
            wanted = spec.settings.dashboard_port
            port = f"{wanted if isinstance(wanted, int) else _DASHBOARD_PORT}/tcp"
            body["ExposedPorts"] = {port: {}}
            body["HostConfig"]["PortBindings"] = {port: [{"HostIp": "127.0.0.1", "HostPort": ""}]}
        return body

    async def _network(self, config: ClusterConfig) -> ClusterNetwork:
        engine = await self._engine_of(config)
        return ClusterNetwork(engine, config.cluster_name, config.provider.internal_network)

    async def _engine_of(self, config: ClusterConfig) -> Engine:
        host, podman = config.provider.host, bool(config.docker and config.docker.use_podman)
        sudo = bool(config.docker and config.docker.sudo)

        def ssh(destination: str) -> CommandRunner:
            user, address, port = split_target(destination)
            auth = config.auth
            login = Login(
                name=destination,
                address=address,
                user=user or auth.ssh_user,
                port=port or auth.ssh_port,
                key=auth.ssh_private_key,
                jump_host=auth.jump_host,
            )
            return self._ssh.runner(login, auth)

        return await self._engine(
            (host, podman, sudo),
            lambda: Engine.from_client(host, podman=podman, ssh=ssh, sudo=sudo),
        )
