"""What the local and the docker provider have in common."""

from __future__ import annotations

import abc
import asyncio
import collections
import contextlib
import importlib
from collections.abc import Awaitable, Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.config.hosts import is_loopback
from raycluster_sdk.files import transfer
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.model.names import join_address
from raycluster_sdk.model.ray_api import RayApi
from raycluster_sdk.model.record import Record, Versions
from raycluster_sdk.model.requests import Command, StepContext, VersionSource, Where
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.tree import Tree
from raycluster_sdk.node import uv
from raycluster_sdk.node.driver import NodeDriver
from raycluster_sdk.node.stopped import download_stopped
from raycluster_sdk.providers.forwards import Forwards
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.protocol import Address, CommandRunner
from raycluster_sdk.runners.ssh.pool import SshPool, follow
from raycluster_sdk.runners.tunnel import Tunnel

if TYPE_CHECKING:
    import aiohttp


@attrs.define
class _Forward:
    """A tunnel, its local port, and the container that it leads into; None for a host."""

    tunnel: Tunnel
    port: int
    container_id: str | None
    state: NodeState


class RealProvider(Provider, abc.ABC):
    """Owns the connections, and hands each call to the node's driver.

    Its methods are those of `Provider`, which has their full contracts.
    """

    def __init__(self) -> None:
        self._users = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._reset()

    def _reset(self) -> None:
        self._resources = contextlib.AsyncExitStack()
        self._ssh = SshPool()
        self._resources.push_async_callback(self._ssh.close)
        self._engines: dict[Hashable, Engine] = {}
        # By node, and then by the address and the local port that was asked for.
        self._forwards: dict[Hashable, dict[Hashable, _Forward]] = {}
        self._turns: dict[Hashable, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._session: aiohttp.ClientSession | None = None
        self._second: tuple[RealProvider, Forwards] | None = None

    @abc.abstractmethod
    def _driver(self, spec: NodeSpec) -> NodeDriver: ...

    def _another(self, spec: NodeSpec) -> RealProvider | None:
        """A new provider that reaches this node too, to carry forwards on the background loop.

        None if reaching it takes the caller's code, which runs on the caller's loop only.
        """
        return None

    async def open(self) -> None:
        second = None
        if self._loop is not None and self._loop.is_closed():
            # The connections died with the loop of an earlier `asyncio.run`.
            self._users, second = 0, self._second
            self._reset()
        self._users += 1
        self._loop = asyncio.get_running_loop()
        if second:
            await second[1].close()

    async def close(self) -> None:
        self._users = max(0, self._users - 1)
        if self._users == 0:
            resources = self._resources
            self._reset()
            await resources.aclose()

    async def observe(self, spec: NodeSpec, *, thorough: bool) -> NodeState:
        state = await self._driver(spec).observe(thorough=thorough)
        if state.container and state.container.running:
            await self._follow_container(spec, state)
        return state

    async def versions(self, node: Node, source: VersionSource) -> Versions | None:
        return await self._driver(node.spec).versions(node, source)

    async def save(self, node: Node, record: Record) -> None:
        await self._driver(node.spec).save(node.state, record)

    async def perform(self, node: Node, step: Step, context: StepContext) -> None:
        if step is Step.RESOLVE:
            assert context.unresolved is not None
            context.pinned(await uv.resolve(context.unresolved))
        elif step is Step.COPY_FROM_HEAD:
            assert context.head is not None
            paths = node.spec.settings.cluster_synced_files
            await transfer.copy_between(
                await self._filesystem(context.head), await self._filesystem(node), paths
            )
        else:
            await self._driver(node.spec).perform(node, step, context)
        if step is Step.REMOVE and node.spec.login is None:
            # The node is gone for good, so its local ports are free for others.
            forwards = self._forwards.pop(node_key(node.spec), {})
            await gather(*(each.tunnel.close() for each in forwards.values()))

    async def run(self, node: Node, command: Command) -> int:
        return await self._driver(node.spec).run(node, command)

    async def upload(self, node: Node, tree: Tree, target: str) -> None:
        await transfer.upload(await self._filesystem(node), tree, target)

    async def download(self, node: Node, source: str, target: Path, *, into: bool) -> None:
        container = node.state.container
        if container and not container.running and source == node.state.logs:
            box = await self._driver(node.spec).container_on(container.engine)
            await download_stopped(box, container.id, source, target)
        else:
            await transfer.download(await self._filesystem(node), source, target, into=into)

    async def forward(self, node: Node, address: tuple[str, int], port: int) -> tuple[str, int]:
        return (await self._route(node, address, port, steady=True))[0]

    async def ray_api(self, head: Node) -> RayApi:
        assert head.head.dashboard is not None
        if self._session is None:
            await asyncio.to_thread(importlib.import_module, "raycluster_sdk.ray_http.client")
        from raycluster_sdk.ray_http.client import Dashboard
        from raycluster_sdk.ray_http.http import Http, new_session

        address, tunnel = await self._route(head, head.head.dashboard, 0)
        if self._session is None:
            self._session = new_session()
            self._resources.push_async_callback(self._session.close)
        url, token = f"http://{join_address(*address)}", head.head.token
        http = Http(
            self._session, head.name, url, token, lambda: tunnel.last_error if tunnel else None
        )
        return Dashboard(http)

    async def _route(
        self, node: Node, address: tuple[str, int], port: int, *, steady: bool = False
    ) -> tuple[tuple[str, int], Tunnel | None]:
        """A direct way to the address where there is one, else a tunnel."""
        spec, container, driver = node.spec, node.state.container, self._driver(node.spec)
        own_network = container is not None and (bool(container.address) or driver.host is None)
        if port == 0 and spec.login and spec.login.direct and not own_network:
            return address, None
        if port == 0 and container and address[1] in container.published:
            engine = (await driver.container_on(container.engine)).engine
            if engine.is_local and not is_loopback(address[0]):
                return ("127.0.0.1", container.published[address[1]]), None
        key, inside = (address, port, steady), container.id if container and own_network else None
        async with self._turns[node_key(spec), key]:
            forwards = self._forwards.setdefault(node_key(spec), {})
            if key not in forwards or forwards[key].container_id != inside:
                runner = (await driver.shell(node.state, "auto" if own_network else "host")).runner
                if key not in forwards:
                    tunnel = Tunnel(runner, address)
                    if steady:
                        tunnel = (
                            self._steady(runner, address, spec, lambda: forwards[key]) or tunnel
                        )
                    self._resources.push_async_callback(tunnel.close)
                    forwards[key] = _Forward(
                        tunnel, await tunnel.listen_tcp(port), inside, node.state
                    )
                forwards[key].state = node.state
                forwards[key].tunnel.runner, forwards[key].container_id = runner, inside
            return ("127.0.0.1", forwards[key].port), forwards[key].tunnel

    def _steady(
        self, runner: CommandRunner, address: Address, spec: NodeSpec, now: Callable[[], _Forward]
    ) -> Tunnel | None:
        """A tunnel that does not depend on the caller's loop, if this provider can have one."""
        if (another := self._another(spec)) is None:
            return None
        if self._second is None:
            follow(another._ssh, self._ssh)
            self._second = another, Forwards(another.close)
            self._resources.push_async_callback(self._second[1].close)
        second, forwards = self._second

        async def reach() -> CommandRunner:
            where: Where = "auto" if now().container_id else "host"
            return (await second._driver(spec).shell(now().state, where)).runner

        return forwards.tunnel(runner, address, reach)

    async def _follow_container(self, spec: NodeSpec, state: NodeState) -> None:
        """Lead the tunnels into a node's former container to the one that has replaced it."""
        assert state.container is not None
        for each in list(self._forwards.get(node_key(spec), {}).values()):
            if each.container_id not in (None, state.container.id):
                each.tunnel.runner = (await self._driver(spec).shell(state)).runner
                each.state, each.container_id = state, state.container.id

    async def _filesystem(self, node: Node) -> RemoteFilesystem:
        return (await self._driver(node.spec).shell(node.state)).filesystem(node.state)

    async def _engine(self, key: Hashable, connect: Callable[[], Awaitable[Engine]]) -> Engine:
        async with self._turns[key]:
            if key not in self._engines:
                self._engines[key] = await connect()
                self._resources.push_async_callback(self._engines[key].close)
        return self._engines[key]


def node_key(spec: NodeSpec) -> Hashable:
    return spec.cluster, spec.name, spec.login, spec.config.provider.host
