"""A runner on top of another, on which a command costs one round trip and no login shell."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import NoReturn

from raycluster_sdk.concurrency import Shared, gather
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.model.requests import Sink, discard
from raycluster_sdk.runners.helper.multiplexer import Multiplexer, helper_source
from raycluster_sdk.runners.protocol import Address, CommandRunner
from raycluster_sdk.runners.script import load_script

# A shell that a start-up file has put in our place exits on this, and if a start-up file has read
# some of the input, it is not whole. The plain runner's scripts then name the fault.
_GUARD = b"exit 97\n" * 3
_LOADER = (
    f"import sys; i = sys.stdin.buffer; i.read({len(_GUARD)}) == {_GUARD!r}"
    " and exec(eval(i.readline()))"
)
_START_S = 60
_WIND_DOWN_S = 0.1
# Each takes up to four of the helper's descriptors, of which it usually has 1024.
_MOST_CALLS = 200


class _Ended(UnreachableError):
    """The helper has exited, over a connection that may be sound."""


class HelperRunner:
    """Runs commands through a helper that `plain` starts, or where that fails, on `plain` itself.

    The helper writes nothing on the machine, and ends with its input. Sockets stay on `plain`.
    """

    def __init__(self, plain: CommandRunner, name: str) -> None:
        self.plain, self._name = plain, name
        self._current: Multiplexer | None = None
        self._all: list[Multiplexer] = []
        self._starting: Shared[None] = Shared()
        self._unavailable = False
        self._closings = self._waiting = 0

    async def open(self, *, fresh: bool = False) -> None:
        if fresh:
            self._current, self._unavailable = None, False
            for helper in self._all:
                helper.retire()
        await self.plain.open(fresh=fresh)

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        closings = self._closings

        async def reconnect() -> Multiplexer | None:
            return await self.helper() if closings == self._closings else None

        helper = await self.helper()
        if helper is None or len(helper.calls) >= _MOST_CALLS:
            return await self.plain.execute(argv, stdin, stdout, stderr)
        return await helper.execute(argv, stdin, stdout, stderr, reconnect)

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        await self.plain.relay(address, incoming, outgoing)

    async def close(self) -> None:
        self._closings += 1
        try:
            await self._starting.stop()
            helpers, self._all, self._current, self._unavailable = self._all, [], None, False
            await gather(*(helper.close(_WIND_DOWN_S) for helper in helpers))
        finally:
            await self.plain.close()

    async def helper(self) -> Multiplexer | None:
        """The running helper, or a new one. None if the machine cannot run it."""
        closings = self._closings
        closed = UnreachableError(self._name, "the connection was closed on this side")
        while not self._unavailable and (self._current is None or self._current.failure):
            self._waiting += 1
            try:
                await self._starting.join(self._start, closed)
            finally:
                self._waiting -= 1
                if not self._waiting:
                    # Or a login shell that hangs would outlast the call that gave up on it.
                    starting, self._starting = self._starting, Shared()
                    await starting.stop()
            if closings != self._closings:
                raise closed
            if self._current is not None:
                break
        return self._current

    async def _start(self) -> None:
        self._current = None
        await self.plain.open()
        helper = Multiplexer(self._name, self._transport)
        self._all = [*(each for each in self._all if not each.failure), helper]
        try:
            async with asyncio.timeout(_START_S):
                await helper.settled.wait()
        except TimeoutError:
            pass
        finally:
            failure = helper.failure
            if not helper.greeted:
                await helper.close(0)
        if helper.retired:
            return
        if helper.greeted:
            self._current = helper
        elif failure is None or isinstance(failure, _Ended):
            self._unavailable = True
        else:
            raise failure

    async def _transport(self, frames: AsyncIterable[bytes], stdout: Sink) -> NoReturn:
        async def stdin() -> AsyncIterator[bytes]:
            yield _GUARD + f"{helper_source()!a}\n".encode()
            async for data in frames:
                yield data

        argv = ["bash", "--norc", "-c", load_script("runners", "start_helper"), "bash", _LOADER]
        status = await self.plain.execute(argv, stdin(), stdout, discard)
        raise _Ended(self._name, f"the process that ran its commands ended with status {status}")


def for_bulk(runner: CommandRunner) -> CommandRunner:
    """The runner for a large copy, which should have a channel of its own and hold up nothing."""
    return runner.plain if isinstance(runner, HelperRunner) else runner
