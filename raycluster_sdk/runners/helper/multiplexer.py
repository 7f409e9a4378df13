"""The caller's end of one helper's stream, and the calls that travel on it."""

from __future__ import annotations

import asyncio
import collections
import errno
import functools
import itertools
import json
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from importlib import resources
from typing import NoReturn

from raycluster_sdk.concurrency import alongside, cancel
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.runners.helper import program
from raycluster_sdk.runners.protocol import Address

# Runs the helper with this input and output, and raises what ended it.
Transport = Callable[[AsyncIterable[bytes], Sink], Awaitable[NoReturn]]
Reconnect = Callable[[], Awaitable["Multiplexer | None"]]
# A connection that was dead already fails at the first packet. One that fails later went silent.
_DEAD_ALREADY_S = 5


@functools.cache
def helper_source() -> str:
    return (resources.files(__package__) / "program.py").read_text()


class _Refused(Exception):
    """The helper could not start the program or reach the address; with errno and reason."""


class Multiplexer:
    """One run of the helper.

    Attributes:
        settled: Set once the helper has greeted, or there is a `failure`.
        failure: What ended the stream.
        received: The bytes that have come so far.
    """

    def __init__(self, name: str, transport: Transport) -> None:
        self.name = name
        self.settled = asyncio.Event()
        self.greeted = False
        self.received = 0
        self.failure: Exception | None = None
        self.calls: dict[int, _Call] = {}
        self._buffer = bytearray()
        # The windows keep this short. None is the end.
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._numbers = itertools.count()
        self.retired = False
        self._task = asyncio.create_task(self._run(transport))

    async def execute(
        self,
        argv: Sequence[str],
        stdin: AsyncIterable[bytes],
        stdout: Sink,
        stderr: Sink,
        reconnect: Reconnect | None = None,
    ) -> int:
        """With `reconnect`, a command that a dead stream never delivered goes to the next one."""
        try:
            return await _Call(self, program.RUN, list(argv), reconnect).run(stdin, stdout, stderr)
        except _Refused as refusal:
            number, reason = refusal.args
        missing = number == errno.ENOENT
        message = f"{argv[0]}: {'command not found' if missing else reason}\n"
        await stderr(message.encode(errors="replace"))
        return 127 if missing else 126

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        try:
            await _Call(self, program.DIAL, address, None).run(incoming, outgoing, outgoing)
        except _Refused as refusal:
            place = address if isinstance(address, str) else f"{address[0]} port {address[1]}"
            raise UnreachableError(self.name, f"{place}: {refusal.args[1]}") from None

    def retire(self) -> None:
        """Let the helper end with the last of its calls."""
        self.retired = True
        if not self.calls:
            self._outbox.put_nowait(None)

    async def close(self, wait_s: float) -> None:
        """End the helper's input, and give it `wait_s` to go."""
        for number in self.calls:
            self.send(program.CLOSE, number)
        self.fail(self._closed_here())
        self._outbox.put_nowait(None)
        try:
            await asyncio.wait([self._task], timeout=wait_s)
        finally:
            await cancel(self._task)

    def add(self, call: _Call) -> int:
        if self.failure:
            call.inbox.put_nowait(None)
        self.calls[number := next(self._numbers)] = call
        return number

    def remove(self, number: int) -> None:
        self.calls.pop(number, None)
        self.send(program.CLOSE, number)
        if self.retired:
            self.retire()

    def send(self, kind: int, number: int, data: bytes = b"") -> None:
        self._outbox.put_nowait(program.frame(kind, number, data))

    async def _run(self, transport: Transport) -> None:
        try:
            await transport(self._outgoing(), self._receive)
        except Exception as error:
            self.fail(error)
        finally:
            self.fail(self._closed_here())

    def _closed_here(self) -> UnreachableError:
        return UnreachableError(self.name, "the connection was closed on this side")

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.settled.set()
        for call in self.calls.values():
            call.inbox.put_nowait(None)

    async def _outgoing(self) -> AsyncIterator[bytes]:
        """Frames that wait together share a packet."""
        while True:
            frames = [await self._outbox.get()]
            frames += (self._outbox.get_nowait() for _ in range(self._outbox.qsize()))
            if data := b"".join(filter(None, itertools.takewhile(bool, frames))):
                yield data
            if None in frames:
                return

    async def _receive(self, chunk: bytes) -> None:
        self._buffer += chunk
        self.received += len(chunk)
        if not self.greeted:
            # A login shell or a site's prolog may print first.
            _, greeting, rest = self._buffer.partition(program.GREETING)
            if not greeting:
                del self._buffer[: -len(program.GREETING)]
                return
            self._buffer, self.greeted = rest, True
            self.settled.set()
        while found := program.split(self._buffer):
            kind, number, data = found
            if number in self.calls:
                self.calls[number].receive(kind, data)


class _Call:
    """One command or connection. Until the helper answers, it can move to another stream."""

    def __init__(
        self, stream: Multiplexer, kind: int, request: object, reconnect: Reconnect | None
    ) -> None:
        self.inbox: asyncio.Queue[tuple[int, bytes] | None] = asyncio.Queue()
        self._stream, self._number = stream, stream.add(self)
        self._reconnect = reconnect
        self._unanswered: list[tuple[int, bytes]] = []
        self._untaken: collections.deque[int] = collections.deque()
        self._room, self._taken = program.WINDOW, asyncio.Event()
        # The host's claim goes on ageing while this machine sleeps, as only the wall clock does.
        self._began = time.time()
        if reconnect:
            self._send(program.CLAIM, secrets.token_hex(12).encode())
        self._send(kind, json.dumps(request).encode())

    async def run(self, source: AsyncIterable[bytes], stdout: Sink, stderr: Sink) -> int:
        try:
            return await alongside(self._deliver(stdout, stderr), self._feed(source))
        finally:
            self._stream.remove(self._number)

    def receive(self, kind: int, data: bytes) -> None:
        self._reconnect = None
        self._unanswered.clear()
        if kind == program.CLAIM:
            self._send(program.CLAIM)
        elif kind == program.TAKEN:
            self._room += self._untaken.popleft()
            self._taken.set()
        else:
            self.inbox.put_nowait((kind, data))

    def _send(self, kind: int, data: bytes = b"") -> None:
        if self._reconnect:
            self._unanswered.append((kind, data))
        self._stream.send(kind, self._number, data)

    async def _feed(self, source: AsyncIterable[bytes]) -> None:
        async for chunk in source:
            for start in range(0, len(chunk), program.LARGEST):
                while self._room <= 0:
                    self._taken.clear()
                    await self._taken.wait()
                data = chunk[start : start + program.LARGEST]
                self._untaken.append(len(data))
                self._room -= len(data)
                self._send(program.DATA, data)
        self._send(program.EOF)

    async def _deliver(self, stdout: Sink, stderr: Sink) -> int:
        while True:
            if (message := await self.inbox.get()) is None:
                await self._move()
                continue
            kind, data = message
            if kind == program.EXIT:
                return int(data)
            if kind == program.REFUSED:
                raise _Refused(*json.loads(data))
            if kind == program.CLAIMED:
                raise UnreachableError(self._stream.name, "the connection was lost")
            await (stdout if kind == program.DATA else stderr)(data)
            self._send(program.TAKEN)

    async def _move(self) -> None:
        """Go on over a new stream, once. The claim stops a command that did arrive."""
        old, stream = self._stream, None
        assert old.failure is not None
        if self._reconnect and time.time() < self._began + _DEAD_ALREADY_S:
            stream = await self._reconnect()
        if stream is None or time.time() > self._began + program.CLAIM_KEPT_S - _DEAD_ALREADY_S:
            raise old.failure
        old.remove(self._number)
        self._reconnect, self.inbox = None, asyncio.Queue()
        self._stream, self._number = stream, stream.add(self)
        for kind, data in self._unanswered:
            self._send(kind, data)
