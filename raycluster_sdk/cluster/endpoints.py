"""The ways from this machine to a running head: its dashboard, and Ray Client."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import attrs

from raycluster_sdk.background import fulfil, start_thread
from raycluster_sdk.cluster import ray_client
from raycluster_sdk.cluster.handle import ClusterHandle
from raycluster_sdk.config.hosts import is_loopback
from raycluster_sdk.errors import ConfigError, NotRunningError
from raycluster_sdk.events import Notice
from raycluster_sdk.model.names import HEAD, join_address
from raycluster_sdk.model.state import Node

if TYPE_CHECKING:
    from raycluster_sdk.cluster.sign_in import SignIn

_Outcome = concurrent.futures.Future[tuple[ray_client.Connection, bool]]


@attrs.frozen
class Unconnected:
    """Stands in for Ray's `ClientContext` where there is no Ray to connect to."""

    dashboard_url: str | None
    ray_version: str | None
    python_version: str | None

    def disconnect(self) -> None:
        """There is nothing to disconnect from."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class Endpoints:
    def __init__(self, handle: ClusterHandle) -> None:
        self._handle = handle
        self._until_closed = contextlib.AsyncExitStack()
        self._sign_in: SignIn | None = None

    async def close(self) -> None:
        await self._until_closed.aclose()

    async def dashboard_url(self, sign_in: bool) -> str:
        head = await self._handle.head_with_dashboard()
        assert head.head.dashboard is not None
        host, port = await self._handle.provider.driver(head).forward(head.head.dashboard)
        url = f"http://{join_address(host, port)}"
        if not (sign_in and head.head.token and is_loopback(host)):
            return url
        await asyncio.to_thread(importlib.import_module, "raycluster_sdk.cluster.sign_in")
        from raycluster_sdk.cluster.sign_in import SignIn

        if self._sign_in is None or not self._sign_in.usable:
            self._sign_in = SignIn(self._until_closed)
        return await self._sign_in.link(host, url, head.head.token)

    async def serve_url(self) -> str:
        if self._handle.config.serve is None:
            raise ConfigError("the config has no `serve`, so the cluster has no front door")
        door = self._handle.provider.driver(await self._handle.node(HEAD)).door()
        return f"http://{join_address(*await door.forward())}"

    async def client_address(self) -> str:
        self._handle.forget()
        return (
            f"ray://{join_address(*await self._client_server(await self._handle.running_head()))}"
        )

    async def init_ray(self, options: Mapping[str, Any]) -> Any:
        if "address" in options:
            raise ConfigError("init_ray finds the cluster's address by itself; leave `address` out")
        handle = self._handle
        handle.forget()
        head, cluster = await handle.running_head(), handle.config.cluster_name
        host, port = await self._client_server(head)
        versions = await handle.provider.driver(head).versions("running")
        dashboard = None
        if head.head.dashboard:
            dashboard = join_address(
                *await handle.provider.driver(head).forward(head.head.dashboard)
            )
        # The domain that is reserved for names which lead nowhere, as a simulation's do.
        if host.endswith(".invalid"):
            handle.session.hub.emit(Notice(cluster, head.name, "init_ray has no Ray to connect to"))
            await handle.session.hub.flush()
            return Unconnected(dashboard, *(attrs.astuple(versions) if versions else (None, None)))
        start = head.state.raylet.node_id if head.state.raylet else None
        address = f"ray://{join_address(host, port)}"
        server = ray_client.Server(cluster, head.name, start, address, head.head.token, versions)
        connection, is_new = await _connect(server, options)
        self._until_closed.push_async_callback(asyncio.to_thread, connection.close)
        if is_new:
            # Ray gives the address as the head sees it.
            connection.context.dashboard_url = dashboard
        return connection.context

    async def _client_server(self, head: Node) -> tuple[str, int]:
        if head.head.client_port is None:
            raise NotRunningError(f"{head.name} runs no Ray Client server; it needs ray[default]")
        return await self._handle.provider.driver(head).forward(
            (head.head.ip, head.head.client_port)
        )


async def _connect(
    server: ray_client.Server, options: Mapping[str, Any]
) -> tuple[ray_client.Connection, bool]:
    """`ray.init` cannot be cancelled, so it is undone if the caller has given up."""

    def undo(done: _Outcome) -> None:
        if not done.cancelled() and done.exception() is None and done.result()[1]:
            start_thread("raycluster-ray", done.result()[0].close)

    outcome: _Outcome = concurrent.futures.Future()
    # Not the loop's executor, which would hold up the end of the program.
    start_thread(
        "raycluster-ray", lambda: fulfil(outcome, lambda: ray_client.connect(server, options))
    )
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        outcome.add_done_callback(undo)
        raise
