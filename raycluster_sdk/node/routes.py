"""The ways from this machine to the ports of real nodes."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterable, Hashable
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.config.hosts import is_loopback
from raycluster_sdk.model.facts import Target
from raycluster_sdk.model.names import join_address
from raycluster_sdk.model.ray_api import RayApi
from raycluster_sdk.model.requests import Sink, Where
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Node
from raycluster_sdk.node.connections import Connections, node_key
from raycluster_sdk.runners.forwards import Forwards
from raycluster_sdk.runners.protocol import Address, CommandRunner
from raycluster_sdk.runners.tunnel import Tunnel

if TYPE_CHECKING:
    import aiohttp


@attrs.define
class _Route:
    """Leads to a node where it was last seen, so that it outlives a container or a machine."""

    node: Node
    connections: Connections
    tunnel: Tunnel = attrs.field(init=False)
    port: int = 0

    async def runner(self, connections: Connections) -> CommandRunner:
        node = self.node
        where: Where = "auto" if _has_own_network(node) else "host"
        return (await connections.place(node).shell(node.state, where)).runner

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        await (await self.runner(self.connections)).relay(address, incoming, outgoing)


class Routes:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._resources = contextlib.AsyncExitStack()
        # By node, and then by what was asked for.
        self._routes: dict[Hashable, dict[Hashable, _Route]] = {}
        self._session: aiohttp.ClientSession | None = None
        self._background: tuple[Connections, Forwards] | None = None

    async def forward(self, node: Node, address: Target, port: int) -> Target:
        """For the user's own clients, which may block the caller's loop."""
        return (await self._route(node, address, port, in_background=True))[0]

    async def ray_api(self, head: Node) -> RayApi:
        assert head.head.dashboard is not None
        if self._session is None:
            await asyncio.to_thread(importlib.import_module, "raycluster_sdk.ray_http.client")
        from raycluster_sdk.ray_http.client import Dashboard
        from raycluster_sdk.ray_http.http import Http, new_session

        address, tunnel = await self._route(head, head.head.dashboard, 0, in_background=False)
        if self._session is None:
            self._session = new_session()
            self._resources.push_async_callback(self._session.close)
        url, token = f"http://{join_address(*address)}", head.head.token
        http = Http(
            self._session, head.name, url, token, lambda: tunnel.last_error if tunnel else None
        )
        return Dashboard(http)

    def follow(self, node: Node) -> None:
        """Take in a new look at a node."""
        if node.state.container is None or node.state.container.running:
            for route in self._routes.get(_key(node.spec), {}).values():
                route.node = node

    async def leave(self, spec: NodeSpec) -> None:
        """The node is gone for good, so its local ports are free for others."""
        routes = self._routes.pop(_key(spec), {})
        await gather(*(each.tunnel.close() for each in routes.values()))

    async def close(self) -> None:
        await self._resources.aclose()

    async def abandon(self) -> None:
        """For when the caller's loop has died, and all but the background's share with it."""
        if self._background:
            await self._background[1].close()

    async def _route(
        self, node: Node, address: Target, port: int, *, in_background: bool
    ) -> tuple[Target, Tunnel | None]:
        """A direct way to the address where there is one, else a tunnel."""
        place, container = self._connections.place(node), node.state.container
        if port == 0 and node.login and node.login.direct and not _has_own_network(node):
            return address, None
        if port == 0 and container and address[1] in container.published:
            engine = (await place.container_on(container.engine)).engine
            if engine.is_local and not is_loopback(address[0]):
                return ("127.0.0.1", container.published[address[1]]), None
        key = (address, port, in_background)
        async with self._connections.turns[_key(node.spec), key]:
            routes = self._routes.setdefault(_key(node.spec), {})
            route = routes.get(key) or _Route(node, self._connections)
            route.node = node
            # This raises if the node's container does not run.
            await route.runner(self._connections)
            if key not in routes:
                route.tunnel = Tunnel(route, address)
                if in_background and self._connections.twin_reaches(node):
                    twin, forwards = self._in_background()
                    route.tunnel = forwards.tunnel(route, address, lambda: route.runner(twin))
                self._resources.push_async_callback(route.tunnel.close)
                route.port = await route.tunnel.listen_tcp(port)
                routes[key] = route
        return ("127.0.0.1", route.port), route.tunnel

    def _in_background(self) -> tuple[Connections, Forwards]:
        if self._background is None:
            twin = self._connections.twin()
            self._background = twin, Forwards(twin.close)
            self._resources.push_async_callback(self._background[1].close)
        return self._background


def _key(spec: NodeSpec) -> Hashable:
    return node_key(spec), spec.side


def _has_own_network(node: Node) -> bool:
    container = node.state.container
    return container is not None and (bool(container.address) or not node.has_host)
