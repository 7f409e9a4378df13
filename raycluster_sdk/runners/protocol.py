"""The CommandRunner protocol."""

from __future__ import annotations

from collections.abc import AsyncIterable, Sequence
from typing import Protocol, runtime_checkable

from raycluster_sdk.model.requests import Sink

Address = tuple[str, int] | str
"""A TCP host and port, or the path of a Unix socket."""


@runtime_checkable
class CommandRunner(Protocol):
    """Carries bytes to and from processes and sockets on one machine.

    Every method may be called concurrently. A broken link raises `UnreachableError`, and the next
    call connects again.
    """

    async def open(self, *, fresh: bool = False) -> None:
        """Connect, unless connected.

        Args:
            fresh: Have later calls use a new login session, so that changed group memberships
                apply. Calls in flight carry on.

        Raises:
            UnreachableError: The machine does not answer, or refuses the login.
        """

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        """Run a program without a terminal.

        If the call is cancelled, or a sink or `stdin` raises, the process's input and output are
        closed, but it is not signalled.

        Args:
            argv: The program and its exact arguments.
            stdin: Its input, which is closed when this ends. The process may finish before that.
            stdout: Is awaited with each piece of its output, as it comes.
            stderr: The same, for its standard error.

        Returns:
            Its exit status; 128 + n for signal n.

        Raises:
            UnreachableError: The link broke, so the outcome is unknown.
        """

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        """Connect to a socket, and copy both ways until it closes.

        Args:
            address: A TCP host and port, or the path of a Unix socket, as the machine sees it.
            incoming: What to send. Its end is passed on as a half-close.
            outgoing: Is awaited with each piece that is received.

        Raises:
            UnreachableError: The connection was refused, or the link broke.
        """

    async def close(self) -> None:
        """Disconnect. Safe to repeat."""
