"""The runner for a node's job: channels to its keeper, over one long `srun`."""

from __future__ import annotations

import asyncio
import errno
import itertools
import json
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

from raycluster_sdk.concurrency import Shared, alongside, cancel, deadline
from raycluster_sdk.errors import RayClusterError, UnreachableError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.providers.slurm import keeper
from raycluster_sdk.runners.protocol import Address
from raycluster_sdk.runners.script import ERROR_TAIL
from raycluster_sdk.runners.streams import Buffer

# Runs the keeper's bridge with this input, output and error output, until it ends.
Bridge = Callable[[AsyncIterable[bytes], Sink, Sink], Coroutine[Any, Any, int]]
_CONNECT_S = 60
_WIND_DOWN_S = 2


class _Refused(Exception):
    """The keeper could not start the program or reach the address; with errno and reason."""


class KeeperRunner:
    """A `CommandRunner`. `obstacle` says why the job cannot answer for now, if it cannot."""

    def __init__(self, name: str, bridge: Bridge, obstacle: Callable[[], str] = str) -> None:
        self._name, self._bridge, self._obstacle = name, bridge, obstacle
        self._link: _Link | None = None
        self._connecting: Shared[_Link] = Shared()

    async def open(self, *, fresh: bool = False) -> None:
        """A job keeps the groups that it began with, so there is no fresh login to be had."""
        await self._connected()

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        try:
            return await (await self._connected()).carry(keeper.RUN, argv, stdin, stdout, stderr)
        except _Refused as refusal:
            number, reason = refusal.args
        await stderr(f"{argv[0]}: {reason}\n".encode(errors="replace"))
        return 127 if number == errno.ENOENT else 126

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        link = await self._connected()
        try:
            await link.carry(keeper.DIAL, address, incoming, outgoing, outgoing)
        except _Refused as refusal:
            place = address if isinstance(address, str) else f"{address[0]} port {address[1]}"
            raise UnreachableError(self._name, f"{place}: {refusal.args[1]}") from None

    async def close(self) -> None:
        await self._connecting.stop()
        link, self._link = self._link, None
        if link is not None:
            await link.close()

    async def _connected(self) -> _Link:
        if obstacle := self._obstacle():
            raise UnreachableError(self._name, obstacle)
        if self._link is not None and not self._link.failure:
            return self._link
        closed = UnreachableError(self._name, "the connection was closed on this side")
        return await self._connecting.join(self._connect, closed)

    async def _connect(self) -> _Link:
        link = _Link(self._name, self._bridge)
        slow = f"srun did not reach its job in {_CONNECT_S} s"
        try:
            async with deadline(_CONNECT_S, lambda: UnreachableError(self._name, slow)):
                await link.settled.wait()
            if link.failure:
                raise UnreachableError(self._name, link.failure)
        except BaseException:
            await link.close()
            raise
        self._link = link
        return link


class _Link:
    """One run of the bridge."""

    def __init__(self, name: str, bridge: Bridge) -> None:
        self._name = name
        # Set once the keeper has greeted, or the bridge has ended with a `failure`.
        self.settled = asyncio.Event()
        self.failure = ""
        self._buffer = bytearray()
        # The windows keep these short. None is the end.
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._inboxes: dict[int, asyncio.Queue[tuple[int, bytes] | None]] = {}
        self._credits: dict[int, asyncio.Semaphore] = {}
        self._numbers = itertools.count()
        self._task = asyncio.create_task(self._run(bridge))

    async def carry(
        self, kind: int, request: object, source: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        if self.failure:
            raise UnreachableError(self._name, self.failure)
        number = next(self._numbers)
        inbox = self._inboxes[number] = asyncio.Queue()
        credit = self._credits[number] = asyncio.Semaphore(keeper.WINDOW)

        async def send() -> None:
            async for chunk in source:
                for start in range(0, len(chunk), keeper.LARGEST):
                    await credit.acquire()
                    self._send(keeper.DATA, number, chunk[start : start + keeper.LARGEST])
            self._send(keeper.EOF, number)

        async def receive() -> int:
            while message := await inbox.get():
                what, data = message
                if what == keeper.EXIT:
                    return int(data)
                if what == keeper.REFUSED:
                    raise _Refused(*json.loads(data))
                await (stdout if what == keeper.DATA else stderr)(data)
                self._send(keeper.TAKEN, number)
            raise UnreachableError(self._name, self.failure)

        self._send(kind, number, json.dumps(request).encode())
        try:
            return await alongside(receive(), send())
        finally:
            del self._inboxes[number], self._credits[number]
            self._send(keeper.CLOSE, number)

    async def close(self) -> None:
        """The end of its input ends the step, which would otherwise linger."""
        self.failure = self.failure or "the connection was closed on this side"
        self._outbox.put_nowait(None)
        try:
            await asyncio.wait([self._task], timeout=_WIND_DOWN_S)
        finally:
            await cancel(self._task)

    def _send(self, kind: int, number: int, data: bytes = b"") -> None:
        self._outbox.put_nowait(keeper.frame(kind, number, data))

    async def _run(self, bridge: Bridge) -> None:
        async def outgoing() -> AsyncIterator[bytes]:
            while data := await self._outbox.get():
                yield data

        errors, reason = Buffer(ERROR_TAIL), "the connection was closed on this side"
        try:
            status = await bridge(outgoing(), self._receive, errors)
            said = "; ".join(errors.text().strip().splitlines()[-3:])
            reason = f"srun ended with status {status}" + (f": {said}" if said else "")
        except RayClusterError as error:
            reason = str(error)
        finally:
            self.failure = self.failure or reason
            self.settled.set()
            for inbox in self._inboxes.values():
                inbox.put_nowait(None)

    async def _receive(self, chunk: bytes) -> None:
        self._buffer += chunk
        if not self.settled.is_set():
            # A site's prolog may print first.
            _, greeted, rest = self._buffer.partition(keeper.GREETING)
            if not greeted:
                return
            self._buffer = rest
            self.settled.set()
        while found := keeper.split(self._buffer):
            kind, number, data = found
            if kind == keeper.TAKEN and number in self._credits:
                self._credits[number].release()
            elif number in self._inboxes:
                self._inboxes[number].put_nowait((kind, data))
