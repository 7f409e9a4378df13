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
    from raycluster_sdk.runners.ssh.dialer import Dialer
    from raycluster_sdk.runners.ssh.link import Link


class SshPool:
    """Hands out SSH runners that share connections, jump hosts and parsed keys.

    Whoever makes a pool calls `close` when done with all of its runners.
    """

    def __init__(self) -> None:
        # Lists, because a secret's callback need not be hashable.
        self._runners: dict[Login, list[tuple[AuthConfig, CommandRunner]]] = {}
        self._dialer: Dialer | None = None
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
        dialer, self._dialer = self._dialer, None
        if dialer is not None:
            await dialer.close()

    async def _link(self, login: Login, auth: AuthConfig) -> Link:
        closed = UnreachableError(login.name, "the connection was closed on this side")
        if self._dialer is None:
            await self._importing.join(lambda: asyncio.to_thread(_import_dialer), closed)
        from raycluster_sdk.runners.ssh.dialer import Dialer

        if self._dialer is None:
            first = self._first._dialer if self._first else None
            if self._first and first is None:
                raise closed
            self._dialer = Dialer(first)
        return self._dialer.link(login, auth)


def follow(second: SshPool, first: SshPool) -> None:
    """Make `second`, which may be on another loop, use the secrets of `first` and ask for none."""
    second._first = first


def _import_dialer() -> None:
    for module in ("loading", "dialer"):
        importlib.import_module(f"raycluster_sdk.runners.ssh.{module}")


class _SshRunner:
    def __init__(self, pool: SshPool, login: Login, auth: AuthConfig) -> None:
        self._pool, self._login, self._auth = pool, login, auth
        self._link: Link | None = None

    async def open(self, *, fresh: bool = False) -> None:
        await (await self._linked()).open(fresh=fresh)

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        return await (await self._linked()).execute(argv, stdin, stdout, stderr)

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        await (await self._linked()).relay(address, incoming, outgoing)

    async def close(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            await link.close()

    async def _linked(self) -> Link:
        if self._link is None:
            link = await self._pool._link(self._login, self._auth)
            self._link = self._link or link
        return self._link
