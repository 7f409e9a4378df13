"""The provider for listed hosts."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import AuthConfig, ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.container import NodeContainer
from raycluster_sdk.node.driver import NodeDriver
from raycluster_sdk.node.lock import hold_lock
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.providers.real import RealProvider
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.platform import require_posix
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.protocol import CommandRunner

Connect = Callable[[Login, AuthConfig], CommandRunner]


class LocalProvider(RealProvider):
    """The provider for `provider: {type: local}`: Ray nodes on hosts that the config lists.

    A host is reached over SSH, or as a subprocess if its address is a loopback one. Ray runs on
    the host itself or, with `docker`, in a container on the host's network. `Cluster` makes this
    provider by itself, so construct one only to share connections or to pass `runner_factory`.

    Args:
        runner_factory: Makes the `CommandRunner` for a host, in place of SSH. It is called once
            for each host, and the provider closes what it returns.
    """

    def __init__(self, *, runner_factory: Callable[[Login], CommandRunner] | None = None) -> None:
        self._runner_factory = runner_factory
        super().__init__()

    def _reset(self) -> None:
        super()._reset()
        self._runners: dict[Login, CommandRunner] = {}

    def _another(self, spec: NodeSpec) -> RealProvider | None:
        return None if self._runner_factory else LocalProvider()

    async def discover(self, config: ClusterConfig) -> Sequence[str]:
        return ()

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        await hold_lock(NodeShell(spec, self._runner(spec)), holder, acquired)

    def _runner(self, spec: NodeSpec) -> CommandRunner:
        login = spec.login
        if login is None:
            raise ConfigError(
                f"LocalProvider needs hosts, and the node {spec.name!r} has none. Give"
                " provider.head_ip and worker_ips or, if the cluster was started from a pool,"
                " `provider.type: pool`"
            )
        return self._connect(login, spec.config.auth)

    def _connect(self, login: Login, auth: AuthConfig) -> CommandRunner:
        if self._runner_factory is None and not login.direct:
            return self._ssh.runner(login, auth)
        if login not in self._runners:
            make = self._runner_factory or _this_machine
            self._runners[login] = make(login)
            self._resources.push_async_callback(self._runners[login].close)
        return self._runners[login]

    def _driver(self, spec: NodeSpec) -> NodeDriver:
        runner = self._runner(spec)
        sudo = bool(spec.config.docker and spec.config.docker.sudo)

        async def container_on(kind: str) -> NodeContainer:
            engine = await self._engine(
                (id(runner), kind, sudo),
                lambda: Engine.on_host(runner, spec.name, podman=kind == "podman", sudo=sudo),
            )
            return NodeContainer(spec, engine, kind, runner)

        return NodeDriver(spec, NodeShell(spec, runner), container_on, _host_networking)


def _this_machine(login: Login) -> CommandRunner:
    require_posix("Running a node on the calling machine")
    if sys.platform != "linux":
        raise ConfigError(
            f"{login.name} is this machine, and nodes must run Linux; list hosts to reach over "
            "SSH, or use `provider: {type: docker}`"
        )
    return ProcessRunner(login.name)


async def _host_networking() -> Mapping[str, Any]:
    return {"HostConfig": {"NetworkMode": "host"}}
