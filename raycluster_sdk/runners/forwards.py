"""Forwards that flow while the caller's event loop is blocked, as it is by a notebook's cell.

A connection belongs to one loop. So such a forward listens on the background loop, where the node
is reached anew when the first client comes. Where that fails, as with a password that is good
only once, the client is passed on to an ordinary tunnel on the caller's loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterable, Awaitable, Callable

from raycluster_sdk.background import Loop, background
from raycluster_sdk.concurrency import now
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.protocol import Address, CommandRunner
from raycluster_sdk.runners.tunnel import Carrier, Tunnel

_log = logging.getLogger("raycluster_sdk")
# Hosts block a source whose logins keep failing.
_RETRY_LOGIN_S = 300
_PROMPT_S = 3

# Called on the background loop, for a runner that belongs there.
Reach = Callable[[], Awaitable[CommandRunner]]


class Forwards:
    """One provider's share of the background loop. It takes none until a forward listens.

    Args:
        disconnect: Closes, on the background loop, what the `Reach` functions have opened.
    """

    def __init__(self, disconnect: Callable[[], Awaitable[None]]) -> None:
        self._disconnect = disconnect
        self._borrowed = contextlib.AsyncExitStack()
        self._loop: Loop | None = None
        self._fronts: set[Tunnel] = set()

    def tunnel(self, runner: Carrier, target: Address, reach: Reach) -> Tunnel:
        """A tunnel through `reach`, or failing that through `runner`, which is the caller's."""
        if asyncio.get_running_loop() is background.loop:
            return Tunnel(runner, target)
        return _SteadyTunnel(runner, target, reach, self)

    async def listen(self, front: Tunnel, port: int) -> int:
        self._loop = self._loop or background.borrow(self._borrowed)
        self._fronts.add(front)
        return await self._loop.run(front.listen_tcp(port))

    async def stop(self, front: Tunnel) -> None:
        if self._loop is not None and front in self._fronts:
            self._fronts.remove(front)
            await self._loop.run(front.close())

    async def close(self) -> None:
        """Close everything on the background loop. Any loop may call this."""
        loop, fronts = self._loop, self._fronts
        self._loop, self._fronts = None, set()

        async def close() -> None:
            for front in fronts:
                await front.close()
            await self._disconnect()

        async with self._borrowed:
            if loop is not None and not loop.is_closed():
                await loop.run(close())


class _SteadyTunnel(Tunnel):
    """The ordinary tunnel, behind one on the background loop that clients connect to."""

    def __init__(self, runner: Carrier, target: Address, reach: Reach, on: Forwards) -> None:
        super().__init__(runner, target)
        self._reach, self._forwards = reach, on
        self._front: Tunnel | None = None

    async def listen_tcp(self, port: int = 0) -> int:
        carrier = _Carrier(self._reach, await super().listen_tcp())
        self._front = Tunnel(carrier, self._target)
        try:
            return await self._forwards.listen(self._front, port)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        try:
            if self._front is not None:
                await self._forwards.stop(self._front)
        finally:
            await super().close()


class _Carrier:
    """Chooses, on the background loop, the way for each client."""

    def __init__(self, reach: Reach, ordinary_port: int) -> None:
        self._reach = reach
        self._ordinary = "127.0.0.1", ordinary_port
        self._next_try = 0.0

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        if now() < self._next_try:
            await ProcessRunner().relay(self._ordinary, incoming, outgoing)
            return
        try:
            runner = await self._reach()
            await runner.open()
        except Exception as error:
            await self._fall_back(error, incoming, outgoing)
        else:
            await runner.relay(address, incoming, outgoing)

    async def _fall_back(
        self, error: Exception, incoming: AsyncIterable[bytes], outgoing: Sink
    ) -> None:
        """A prompt answer shows that the node is not just away, and that trying is no use."""
        failed = now()

        async def pass_on(chunk: bytes) -> None:
            if self._next_try < failed and now() < failed + _PROMPT_S:
                self._next_try = failed + _RETRY_LOGIN_S
                _log.warning(
                    "a forward has no connection of its own (%s), so it stalls while the event loop"
                    " is blocked; raycluster_sdk.blocking needs no second connection",
                    error,
                )
            await outgoing(chunk)

        await ProcessRunner().relay(self._ordinary, incoming, pass_on)
