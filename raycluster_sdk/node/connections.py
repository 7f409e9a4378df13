"""All that a provider holds open: runners, engines, and the routes to nodes."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import sys
from collections.abc import Awaitable, Callable, Hashable

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.config.hosts import Login, split_target
from raycluster_sdk.config.model import AuthConfig, ClusterConfig
from raycluster_sdk.errors import ConfigError, NotRunningError
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Node
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.node.place import Place
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.helper.runner import HelperRunner
from raycluster_sdk.runners.platform import require_posix
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.ssh.pool import SshPool, follow

RunnerFactory = Callable[[Login], CommandRunner]


class Connections:
    """They belong to one event loop. Each is made when it is first needed."""

    def __init__(self, runner_factory: RunnerFactory | None = None) -> None:
        self.turns: dict[Hashable, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._runner_factory = runner_factory
        self._resources = contextlib.AsyncExitStack()
        self._ssh = SshPool()
        self._resources.push_async_callback(self._ssh.close)
        self._runners: dict[Login, CommandRunner] = {}
        self._engines: dict[Hashable, Engine] = {}
        # The runners that machines have made, by node and by the machine's id.
        self._made: dict[Hashable, dict[str, CommandRunner]] = {}

    def twin(self) -> Connections:
        """Connections for another loop, which use the secrets of these and ask for none."""
        twin = Connections()
        follow(twin._ssh, self._ssh)
        return twin

    def twin_reaches(self, node: Node) -> bool:
        """Not if that takes the caller's code, which runs on the caller's loop only."""
        machine = machine_of(node)
        return not (self._runner_factory or (machine and machine.connect))

    def place(self, node: Node) -> Place:
        spec, machine = node.spec, machine_of(node)
        if machine is None:
            host = (
                NodeShell(spec, self.runner(spec.login, spec.config.auth)) if spec.login else None
            )
            return Place(spec, host, self)
        if machine.pending:
            raise NotRunningError(f"{node.name} is still pending ({machine.pending})")
        if not machine.usable or node.login is None:
            cause = f": {machine.lost}" if machine.lost else ""
            raise NotRunningError(f"{node.name} has no machine{cause}; call up()")
        login = attrs.evolve(node.login, name=node.name)
        placed = attrs.evolve(spec, name=machine.runs_as or spec.name, login=login)
        made = self._made.setdefault(node_key(spec), {})
        if machine.id not in made and machine.connect:
            made[machine.id] = machine.connect()
        elif machine.id not in made and machine.connect_via:
            made[machine.id] = machine.connect_via(self.runner)
        runner = made.get(machine.id) or self.runner(login, spec.config.auth)
        return Place(placed, NodeShell(placed, runner), self)

    def runner(self, login: Login, auth: AuthConfig) -> CommandRunner:
        if self._runner_factory is None and not login.direct:
            return self._ssh.runner(login, auth)
        if login not in self._runners:
            make = self._runner_factory
            self._runners[login] = (
                HelperRunner(make(login), login.name) if make else _this_machine(login)
            )
            self._resources.push_async_callback(self._runners[login].close)
        return self._runners[login]

    async def engine_on(self, runner: CommandRunner, spec: NodeSpec, kind: str) -> Engine:
        """The engine of a kind on a node's host."""
        sudo = bool(spec.config.docker and spec.config.docker.sudo)
        return await self._engine(
            (id(runner), kind, sudo),
            lambda: Engine.on_host(runner, spec.name, podman=kind == "podman", sudo=sudo),
        )

    async def engine_of(self, config: ClusterConfig) -> Engine:
        """The config's `provider.host`, or else the engine that the Docker CLI would use."""
        host, podman = config.provider.host, bool(config.docker and config.docker.use_podman)
        sudo, auth = bool(config.docker and config.docker.sudo), config.auth

        def ssh(destination: str) -> CommandRunner:
            user, address, port = split_target(destination)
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

    async def leave(self, spec: NodeSpec) -> None:
        """Close what the node's machines have made."""
        await gather(*(each.close() for each in self._made.pop(node_key(spec), {}).values()))

    async def close(self) -> None:
        made, self._made = self._made, {}
        async with self._resources:
            await gather(*(each.close() for runners in made.values() for each in runners.values()))

    async def _engine(self, key: Hashable, connect: Callable[[], Awaitable[Engine]]) -> Engine:
        async with self.turns[key]:
            if key not in self._engines:
                self._engines[key] = await connect()
                self._resources.push_async_callback(self._engines[key].close)
        return self._engines[key]


def machine_of(node: Node) -> Machine | None:
    """None for a node that obtains none."""
    lease = node.state.lease
    return lease if lease is None or isinstance(lease, Machine) else Machine()


def node_key(spec: NodeSpec) -> Hashable:
    return spec.cluster, spec.name, spec.login, spec.config.provider.host


def _this_machine(login: Login) -> CommandRunner:
    require_posix("Running a node on the calling machine")
    if sys.platform != "linux":
        raise ConfigError(
            f"{login.name} is this machine, and nodes must run Linux; list hosts to reach over "
            "SSH, or use `provider: {type: docker}`"
        )
    return ProcessRunner(login.name)
