"""The CommandRunner protocol."""

from __future__ import annotations

from collections.abc import AsyncIterable, Sequence
from typing import Protocol, runtime_checkable

from raycluster_sdk.model.requests import Sink

# A TCP host and port, or the path of a Unix socket.
Address = tuple[str, int] | str


@runtime_checkable
class CommandRunner(Protocol):
    """Carries bytes to and from processes and sockets on one machine.

    Every method may be called concurrently. A broken link raises `UnreachableError`, and the next
    call connects again.
    """

    async def open(self, *, fresh: bool = False) -> None:
        """Connect, unless connected. With `fresh`, later calls use a new login session, so that
        changed group memberships apply; calls in flight carry on."""

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        """Run `argv` without a terminal and return its exit status (128 + n for signal n).

        Input is closed when `stdin` ends; the process may finish before that. Output is awaited
        into the sinks as it comes. If the call is cancelled, or a sink or `stdin` raises, the
        process's input and output are closed, but it is not signalled.
        """

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        """Connect to `address` as seen from the machine, and copy both ways until it closes.

        The end of `incoming` is passed on as a half-close. A refusal raises `UnreachableError`.
        """

    async def close(self) -> None:
        """Disconnect. Safe to repeat."""
