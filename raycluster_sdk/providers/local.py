"""The provider for listed hosts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.connections import Connections
from raycluster_sdk.node.lock import hold_lock
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.providers.source import HostSource
from raycluster_sdk.providers.sourced import SourceProvider
from raycluster_sdk.runners.protocol import CommandRunner

_NO_HOSTS = (
    "LocalProvider needs hosts, and the config lists none. Give provider.head_ip and worker_ips"
    " or, if the cluster was started from a pool, `provider.type: pool`"
)


class LocalProvider(SourceProvider):
    """The provider for `provider: {type: local}`: Ray nodes on hosts that the config lists.

    A host is reached over SSH, or as a subprocess if its address is a loopback one. Ray runs on
    the host itself or, with `docker`, in a container on the host's network. `Cluster` makes this
    provider by itself, so construct one only to share connections or to pass `runner_factory`.

    Args:
        runner_factory: Makes the `CommandRunner` for a host, in place of SSH. It is called once
            for each host, and the provider closes what it returns.
    """

    def __init__(self, *, runner_factory: Callable[[Login], CommandRunner] | None = None) -> None:
        self._compose(ListedHosts, runner_factory)


class ListedHosts(HostSource):
    """The hosts are in the config, so there is nothing to obtain."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def machines(self, config: ClusterConfig) -> Mapping[str, Machine]:
        if config.provider.head_ip is None:
            raise ConfigError(_NO_HOSTS)
        return {}

    async def acquire(self, specs: Sequence[NodeSpec], *, force: bool) -> None:
        raise ConfigError(_NO_HOSTS)

    async def release(self, spec: NodeSpec) -> None:
        return

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        if spec.login is None:
            raise ConfigError(_NO_HOSTS)
        runner = self._connections.runner(spec.login, spec.config.auth)
        await hold_lock(NodeShell(spec, runner), holder, acquired)
