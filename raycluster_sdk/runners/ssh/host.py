"""The connections to one host, and the commands and sockets that travel on them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterable, Callable, Coroutine, Iterator, Sequence
from typing import Any

import asyncssh

from raycluster_sdk.concurrency import Shared, cancel, gather, now
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.runners.protocol import Address
from raycluster_sdk.runners.script import load_script
from raycluster_sdk.runners.ssh.channel import PACKET, WINDOW, Channel, CommandChannel
from raycluster_sdk.runners.ssh.command import LONGEST_LINE, command_line
from raycluster_sdk.runners.ssh.connection import Connection
from raycluster_sdk.runners.streams import Buffer, chunks

# With every session taken and none freed for this long, another connection is opened.
_SESSION_WAIT_S = 0.25
_SPARE_IDLE_S = 30
# Longer than it takes to notice a dead link, so that one is not blamed on the shell.
_SHELL_START_S = 20
_SIZES: dict[str, Any] = {"window": WINDOW, "max_pktsize": PACKET}
_FORBIDDEN = (
    "sshd forbids forwarding; set AllowTcpForwarding and AllowStreamLocalForwarding to yes in "
    "sshd_config, and check DisableForwarding, PermitOpen and the key's line in authorized_keys"
)
# The exit statuses of examine_socket.sh.
_SOCKET_FAULTS = {
    10: "there is no such socket",
    11: "permission denied",
    12: _FORBIDDEN,
    13: "connection refused",
}


class SshHost:
    """One connection, plus spares while more commands run than sshd allows on one."""

    def __init__(
        self,
        name: str,
        dial: Callable[[], Coroutine[Any, Any, Connection]],
        connect_timeout_s: float,
    ) -> None:
        self._name = name
        self._dial = dial
        self._shell_start_s = max(_SHELL_START_S, connect_timeout_s)
        self._connections: list[Connection] = []
        self._dialing: Shared[Connection] = Shared()
        self._openings: set[asyncio.Task[Any]] = set()
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()
        self._last_freed = 0.0
        self._failure: tuple[float, Exception] | None = None
        self._generation = 0
        self._closed = False

    @property
    def connected(self) -> bool:
        return bool(self._usable())

    async def open(self, *, fresh: bool = False) -> None:
        if fresh:
            self._generation += 1
            for connection in self._connections:
                self._close_if_spare(connection)
        await self.connection()

    async def connection(self) -> Connection:
        while not (usable := self._usable()):
            await self._connect()
        return usable[0]

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        line = command_line(argv)
        if len(line) > LONGEST_LINE:
            await stderr(f"{argv[0]}: Argument list too long\n".encode(errors="replace"))
            return 126
        connection, channel = await self._start(line)
        with self._using(connection), contextlib.closing(channel):
            await channel.copy(stdin, stdout, stderr, until_closed=True)
        if channel.shell_timed_out:
            raise UnreachableError(
                self._name,
                "its login shell did not get through its start-up files in "
                f"{self._shell_start_s:g} s; ~/.bashrc (or ~/.zshenv, ~/.cshrc) must not wait for "
                "anything when the shell is not interactive. If it is only slow, raise "
                "auth.connect_timeout_s",
            )
        if not channel.closed_by_peer:
            raise self._lost(connection)
        if channel.status is None:
            raise UnreachableError(self._name, "sshd ended a command without an exit status")
        return channel.status

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        connection, channel = await self._forward(address)
        with self._using(connection), contextlib.closing(channel):
            await channel.copy(incoming, outgoing, outgoing, until_closed=False)
        if not (channel.ended or channel.closed_by_peer):
            raise self._lost(connection)

    async def close(self) -> None:
        self._closed = True
        self._freed.set()
        await self._dialing.stop()
        await gather(*(connection.close() for connection in self._connections))
        await cancel(*self._openings)

    async def _start(self, line: str) -> tuple[Connection, CommandChannel]:
        may_redial, refusals = True, 0
        while True:
            connection = await self._take_session()
            channel = CommandChannel(connection.ssh, self._shell_start_s)
            opening = connection.ssh.create_session(
                channel.factory, f"echo {channel.mark}; {line}", encoding=None, **_SIZES
            )
            try:
                await self._open(connection, channel, opening, is_session=True)
            except (asyncssh.Error, OSError):
                if not connection.alive:
                    # A connection can die unnoticed. Before the channel opens, nothing has run.
                    if channel.opened or connection.keepalive_failed or not may_redial:
                        raise self._lost(connection) from None
                    may_redial = False
                    continue
                refusals += 1
                if channel.opened or (refusals > 4 and not connection.sessions):
                    reason = "sshd refuses to run commands; check MaxSessions in sshd_config"
                    raise UnreachableError(self._name, reason) from None
                # sshd frees a closed session a moment late, so one refusal proves nothing.
                if refusals > 1 and connection.sessions:
                    connection.max_sessions = min(connection.max_sessions, connection.sessions)
                    refusals = 0
                await asyncio.sleep(0.01 * refusals**2)
            else:
                return connection, channel

    async def _forward(self, address: Address) -> tuple[Connection, Channel]:
        may_redial = True
        while True:
            connection = await self.connection()
            channel = Channel(connection.ssh)
            opening: Coroutine[Any, Any, object] = (
                connection.ssh.create_unix_connection(channel.factory, address, **_SIZES)
                if isinstance(address, str)
                else connection.ssh.create_connection(channel.factory, *address, **_SIZES)
            )
            try:
                await self._open(connection, channel, opening, is_session=False)
            except (asyncssh.Error, OSError) as error:
                if connection.alive:
                    raise UnreachableError(
                        self._name, await self._explain_refusal(address, error)
                    ) from None
                if connection.keepalive_failed or not may_redial:
                    raise self._lost(connection) from None
                may_redial = False
            else:
                return connection, channel

    async def _open(
        self,
        connection: Connection,
        channel: Channel,
        opening: Coroutine[Any, Any, object],
        *,
        is_session: bool,
    ) -> None:
        """Open a channel in a task of its own: cancelled halfway, asyncssh would leak it."""

        def free() -> None:
            if is_session:
                connection.sessions -= 1
                if channel.opened:
                    self._last_freed = now()
                self._freed.set()

        def finished(task: asyncio.Task[object]) -> None:
            self._openings.discard(task)
            if (task.cancelled() or task.exception()) and not channel.opened:
                free()

        channel.on_closed = free
        task = asyncio.create_task(opening)
        self._openings.add(task)
        task.add_done_callback(finished)
        with self._using(connection):
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                channel.close()
                raise
        if task.cancelled():
            raise ConnectionAbortedError
        task.result()

    async def _explain_refusal(self, address: Address, error: Exception) -> str:
        if not isinstance(address, str):
            return f"{address[0]} port {address[1]}: {refusal(error)}"
        # sshd gives one answer for every failure to reach a Unix socket, so the host is asked.
        ignored = Buffer(1)
        argv = ["/bin/sh", "-c", load_script("runners", "examine_socket"), "sh", address]
        status = await self.execute(argv, chunks(), ignored, ignored)
        return f"{address}: {_SOCKET_FAULTS.get(status, f'nothing listens there, or {_FORBIDDEN}')}"

    async def _take_session(self) -> Connection:
        arrived = now()
        async with self._queue:
            while True:
                usable = self._usable()
                for connection in usable:
                    if connection.sessions < connection.max_sessions:
                        connection.sessions += 1
                        return connection
                wait_s = max(arrived, self._last_freed) + _SESSION_WAIT_S - now()
                if usable and wait_s > 0:
                    self._freed.clear()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(wait_s):
                            await self._freed.wait()
                elif self._failure and self._failure[0] > arrived:
                    # The attempt that this call queued behind was its attempt too.
                    raise self._failure[1]
                else:
                    await self._connect()

    def _usable(self) -> list[Connection]:
        if self._closed:
            raise self._closed_here()
        return [c for c in self._connections if c.alive and c.generation == self._generation]

    async def _connect(self) -> None:
        connection = await self._dialing.join(self._add_connection, self._closed_here())
        if not connection.alive and connection.generation == self._generation:
            raise self._lost(connection)

    async def _add_connection(self) -> Connection:
        generation = self._generation
        try:
            connection = await self._dial()
        except Exception as error:
            self._failure = now(), error
            raise
        connection.generation = generation
        self._connections = [c for c in self._connections if not c.finished] + [connection]
        self._close_if_spare(connection)
        return connection

    @contextlib.contextmanager
    def _using(self, connection: Connection) -> Iterator[None]:
        connection.users += 1
        connection.close_after(None)
        try:
            yield
        finally:
            connection.users -= 1
            self._close_if_spare(connection)

    def _close_if_spare(self, connection: Connection) -> None:
        if connection.users or self._closed:
            return
        if connection.generation != self._generation:
            connection.close_after(0)
        elif connection not in self._usable()[:1]:
            connection.close_after(_SPARE_IDLE_S)

    def _lost(self, connection: Connection) -> UnreachableError:
        if self._closed:
            return self._closed_here()
        if connection.keepalive_failed:
            return UnreachableError(self._name, "it stopped answering; check it and the network")
        return UnreachableError(self._name, "the SSH connection was lost")

    def _closed_here(self) -> UnreachableError:
        return UnreachableError(self._name, "the connection was closed on this side")


def refusal(error: Exception) -> str:
    """Why sshd did not connect to a TCP address for us."""
    if not isinstance(error, asyncssh.ChannelOpenError):
        return str(error)
    if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
        return _FORBIDDEN
    return error.reason
