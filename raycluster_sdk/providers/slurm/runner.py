"""The runner for a node's job: channels to the job's helper, over one long `srun`."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from typing import NoReturn

from raycluster_sdk.concurrency import Shared, deadline
from raycluster_sdk.errors import RayClusterError, UnreachableError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.runners.helper.multiplexer import Multiplexer
from raycluster_sdk.runners.protocol import Address
from raycluster_sdk.runners.script import ERROR_TAIL
from raycluster_sdk.runners.streams import Buffer

# Runs the helper's bridge with this input, output and error output, until it ends.
Bridge = Callable[[AsyncIterable[bytes], Sink, Sink], Awaitable[int]]
_CONNECT_S = 60
# The end of its input ends the step, which would otherwise linger.
_WIND_DOWN_S = 2


class JobRunner:
    """A `CommandRunner`. `obstacle` says why the job cannot answer for now, if it cannot."""

    def __init__(self, name: str, bridge: Bridge, obstacle: Callable[[], str] = str) -> None:
        self._name, self._bridge, self._obstacle = name, bridge, obstacle
        self._helper: Multiplexer | None = None
        self._connecting: Shared[Multiplexer] = Shared()

    async def open(self, *, fresh: bool = False) -> None:
        """A job keeps the groups that it began with, so there is no fresh login to be had."""
        await self._connected()

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        return await (await self._connected()).execute(argv, stdin, stdout, stderr)

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        await (await self._connected()).relay(address, incoming, outgoing)

    async def close(self) -> None:
        await self._connecting.stop()
        helper, self._helper = self._helper, None
        if helper is not None:
            await helper.close(_WIND_DOWN_S)

    async def _connected(self) -> Multiplexer:
        if obstacle := self._obstacle():
            raise UnreachableError(self._name, obstacle)
        if self._helper is not None and not self._helper.failure:
            return self._helper
        closed = UnreachableError(self._name, "the connection was closed on this side")
        return await self._connecting.join(self._connect, closed)

    async def _connect(self) -> Multiplexer:
        helper = Multiplexer(self._name, self._transport)
        slow = f"srun did not reach its job in {_CONNECT_S} s"
        try:
            async with deadline(_CONNECT_S, lambda: UnreachableError(self._name, slow)):
                await helper.settled.wait()
            if helper.failure:
                raise helper.failure
        except BaseException:
            await helper.close(_WIND_DOWN_S)
            raise
        self._helper = helper
        return helper

    async def _transport(self, stdin: AsyncIterable[bytes], stdout: Sink) -> NoReturn:
        errors = Buffer(ERROR_TAIL)
        try:
            status = await self._bridge(stdin, stdout, errors)
        except RayClusterError as error:
            raise UnreachableError(self._name, str(error)) from None
        said = "; ".join(errors.text().strip().splitlines()[-3:])
        reason = f"srun ended with status {status}" + (f": {said}" if said else "")
        raise UnreachableError(self._name, reason)
