"""The runner for hosts behind SSH. The modules that import asyncssh are loaded on first use."""

from __future__ import annotations

import asyncio
import importlib
from collections.abc import AsyncIterable, Sequence
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.concurrency import Shared, gather
from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import DEFAULT_GROUP, AuthConfig
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.runners.helper.runner import HelperRunner
from raycluster_sdk.runners.protocol import Address, CommandRunner

if TYPE_CHECKING:
    from raycluster_sdk.runners.ssh.connector import Connector


class SshPool:
    """Hands out SSH runners that share connections, jump hosts and parsed keys.

    Whoever makes a pool calls `close` when done with all of its runners.
    """

    def __init__(self) -> None:
        # Lists, because a secret's callback need not be hashable.
        self._runners: dict[Login, list[tuple[AuthConfig, CommandRunner]]] = {}
        self._connector: Connector | None = None
        self._importing: Shared[None] = Shared()
        self._first: SshPool | None = None

    def runner(self, login: Login, auth: AuthConfig) -> CommandRunner:
        """Return the runner for a host. It connects when it is first used.

        Args:
            login: The host's address, user, port, key and jump host.
            auth: The cluster's SSH settings.

        Returns:
            The same runner for equal arguments.
        """
        login = attrs.evolve(login, ray_ip=None, group=DEFAULT_GROUP)
        known = self._runners.setdefault(login, [])
        for its_auth, runner in known:
            if its_auth == auth:
                return runner
        known.append((auth, HelperRunner(_SshRunner(self, login, auth), login.name)))
        return known[-1][1]

    async def close(self) -> None:
        """Disconnect from everything. A runner that is used again connects again."""
        await self._importing.stop()
        await gather(*(runner.close() for known in self._runners.values() for _, runner in known))
        connector, self._connector = self._connector, None
        if connector is not None:
            await connector.close()

    async def _connect(self, login: Login, auth: AuthConfig) -> CommandRunner:
        closed = UnreachableError(login.name, "the connection was closed on this side")
        if self._connector is None:
            await self._importing.join(lambda: asyncio.to_thread(_import_connector), closed)
        from raycluster_sdk.runners.ssh.connector import Connector

        if self._connector is None:
            first = self._first._connector if self._first else None
            if self._first and first is None:
                raise closed
            self._connector = Connector(first)
        return self._connector.runner(login, auth)


def follow(second: SshPool, first: SshPool) -> None:
    """Make `second`, which may be on another loop, use the secrets of `first` and ask for none."""
    second._first = first


def _import_connector() -> None:
    for module in ("loading", "connector"):
        importlib.import_module(f"raycluster_sdk.runners.ssh.{module}")


class _SshRunner:
    def __init__(self, pool: SshPool, login: Login, auth: AuthConfig) -> None:
        self._pool, self._login, self._auth = pool, login, auth
        self._host: CommandRunner | None = None

    async def open(self, *, fresh: bool = False) -> None:
        await (await self._loaded()).open(fresh=fresh)

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        return await (await self._loaded()).execute(argv, stdin, stdout, stderr)

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        await (await self._loaded()).relay(address, incoming, outgoing)

    async def close(self) -> None:
        host, self._host = self._host, None
        if host is not None:
            await host.close()

    async def _loaded(self) -> CommandRunner:
        if self._host is None:
            host = await self._pool._connect(self._login, self._auth)
            self._host = self._host or host
        return self._host
