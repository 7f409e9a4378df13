"""The user's open `ControlMaster` connection, in the place of a login of our own.

All that goes to a host travels through a helper in one session of it. So it takes one of sshd's
`MaxSessions` whatever runs, and leaves the user's connection as it was.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import sys
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence

from raycluster_sdk.concurrency import Shared, alongside, cancel
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.model.requests import Sink, discard
from raycluster_sdk.runners.helper.multiplexer import Multiplexer
from raycluster_sdk.runners.helper.runner import HelperRunner
from raycluster_sdk.runners.process import ProcessRunner, capture
from raycluster_sdk.runners.protocol import Address
from raycluster_sdk.runners.ssh import login
from raycluster_sdk.runners.ssh.command import command_line
from raycluster_sdk.runners.ssh.config import Target
from raycluster_sdk.runners.ssh.host import SshHost
from raycluster_sdk.runners.ssh.proxy import ProxyCommand
from raycluster_sdk.runners.streams import chunks

_CHECK_S = 5
_START_S = 20


async def find_master(target: Target) -> list[str] | None:
    """The start of an `ssh` command that uses the host's open connection, if it has one."""
    path = target.settings.value("controlpath")
    if sys.platform == "win32" or not os.path.exists(path):
        return None
    # Without the proxy command, ssh would log in by itself when the master refuses.
    ssh = ["ssh", "-F", os.devnull, "-oProxyCommand=false", "-S", path.replace("%", "%%")]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CHECK_S):
            if (await capture([*ssh, "-Ocheck", "host"])).returncode == 0:
                return [*ssh, "-A"] if target.forwarded_agent else ssh
    return None


def jump_command(master: Sequence[str], target: Target) -> ProxyCommand:
    """Leads to the target through a jump host's open connection."""
    place = f"[{target.options.host}]:{target.options.port}"
    return ProxyCommand(shlex.join([*master, "-W", place, "host"]))


class _MasterSessions(ProcessRunner):
    """Enough of a runner to start the helper. ssh's own failures look like the status 255."""

    def __init__(self, name: str, master: Sequence[str]) -> None:
        super().__init__(name)
        self._master = master

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        ssh = [*self._master, "-T", "host", command_line(argv)]
        await super().execute(ssh, stdin, stdout, stderr)
        raise UnreachableError(self._name, "the ControlMaster connection was lost")


class SharingHost:
    """The runner for a host: through the master that `find` gives, or else on `own` connections."""

    def __init__(
        self, name: str, find: Callable[[], Awaitable[list[str] | None]], own: SshHost
    ) -> None:
        self._name, self._find, self._own = name, find, own
        self._shared: Multiplexer | None = None
        self._watch: asyncio.Task[None] | None = None
        self._choosing: Shared[None] = Shared()

    async def open(self, *, fresh: bool = False) -> None:
        if await self._way() is self._own:
            await self._own.open(fresh=fresh)
        elif fresh:
            # The master keeps the groups that it began with, but may be the only way in.
            with contextlib.suppress(UnreachableError):
                await self._own.open(fresh=True)

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        return await (await self._way()).execute(argv, stdin, stdout, stderr)

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        await (await self._way()).relay(address, incoming, outgoing)

    async def close(self) -> None:
        try:
            await self._choosing.stop()
            if self._watch is not None:
                await cancel(self._watch)
        finally:
            await self._own.close()

    async def _way(self) -> SshHost | Multiplexer:
        if not self._own.connected and (self._shared is None or self._shared.failure):
            closed = UnreachableError(self._name, "the connection was closed on this side")
            await self._choosing.join(self._join_master, closed)
        return self._own if self._own.connected or self._shared is None else self._shared

    async def _join_master(self) -> None:
        self._shared = None
        if self._watch is not None:
            await cancel(self._watch)
        if (master := await self._find()) is None:
            return
        runner = HelperRunner(_MasterSessions(self._name, master), self._name)
        with contextlib.suppress(UnreachableError, TimeoutError):
            async with asyncio.timeout(_START_S):
                self._shared = await runner.helper()
        if self._shared is not None:
            self._watch = asyncio.create_task(_keep_alive(self._shared))


async def _keep_alive(helper: Multiplexer) -> None:
    """A master may never notice that its link is dead, and the holder of a lock has to."""

    async def ask() -> None:
        with contextlib.suppress(UnreachableError):
            while True:
                await asyncio.sleep(login.KEEPALIVE_INTERVAL_S)
                await helper.execute(["true"], chunks(), discard, discard)

    async def listen() -> None:
        silences = 0
        while silences <= login.KEEPALIVE_COUNT and not helper.failure:
            before = helper.received
            await asyncio.sleep(login.KEEPALIVE_INTERVAL_S)
            silences = silences + 1 if helper.received == before else 0
        helper.fail(UnreachableError(helper.name, "it stopped answering; check it and the network"))

    try:
        await alongside(listen(), ask())
    finally:
        await helper.close(0.1)
