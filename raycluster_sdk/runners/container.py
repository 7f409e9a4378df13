"""The runner for a container, through the engine's exec."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import struct
from collections.abc import AsyncIterable, Sequence

from raycluster_sdk.concurrency import alongside, cancel
from raycluster_sdk.errors import EngineError, RayClusterError, UnreachableError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.runners.engine.client import Engine, EngineRefusal
from raycluster_sdk.runners.engine.objects import inspect_container
from raycluster_sdk.runners.engine.socket import EngineSocket
from raycluster_sdk.runners.protocol import Address
from raycluster_sdk.runners.script import ERROR_TAIL, Frame, load_script
from raycluster_sdk.runners.streams import Buffer

# -p keeps the image's BASH_ENV out of our own scripts.
_BASH = ("bash", "--norc", "-p", "-c")

_CONNECT_TCP = 'exec 3<>"/dev/tcp/$2/$3" || exit\n'
# How long an abandoned process may take to end by itself, which saves a second exec.
_GRACE_S = 0.25
_CLEAN_UP_S = 5
_HEADER = struct.Struct(">BxxxL")
_LARGEST_MESSAGE = 16 * 1024 * 1024


class ContainerRunner:
    """A `CommandRunner` for a running container. Processes start in its working directory.

    Args:
        engine: The container's engine. It stays the caller's to close.
        container: The container's name or id.
        name: The node's name, for errors.
        user: Whom to run as, such as `0:0`; by default the image's user.
    """

    def __init__(self, engine: Engine, container: str, name: str, user: str | None = None) -> None:
        self._engine = engine
        self._container = container
        self._name = name
        self._user = user

    async def open(self, *, fresh: bool = False) -> None:
        """Raise `UnreachableError` unless the container runs. Every exec is a fresh login."""
        found = await inspect_container(self._engine, self._container)
        if found is None or not found["State"]["Running"]:
            state = "does not exist" if found is None else "is not running"
            raise UnreachableError(self._name, f"container {self._container} {state}")

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        """Run `argv` in the container and return its exit status; see `CommandRunner`."""
        return await self._run(secrets.token_hex(8), argv, stdin, stdout, stderr, asyncio.Event())

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        """Connect to `address` from inside the container, and copy both ways."""
        mark, peer_closed, said = secrets.token_hex(8), asyncio.Event(), Buffer(ERROR_TAIL)
        copy = _script("copy_socket")
        if isinstance(address, str):
            place = address
            argv = [*_BASH, _script("connect_unix"), "relay", address, *_BASH, copy, "relay", mark]
        else:
            place = f"{address[0]}:{address[1]}"
            argv = [*_BASH, _CONNECT_TCP + copy, "relay", mark, address[0], str(address[1])]

        async def stderr(chunk: bytes) -> None:
            if b"\0" in chunk:
                peer_closed.set()
            await said(chunk.replace(b"\0", b""))

        if await self._run(mark, argv, incoming, outgoing, stderr, peer_closed) != 0:
            cause = said.text().strip().rpartition(": ")[2] or "the connection broke"
            raise UnreachableError(self._name, f"{place}: {cause}")

    async def close(self) -> None:
        """Each call has a connection of its own, so there is nothing to disconnect from."""

    async def _run(
        self,
        mark: str,
        argv: Sequence[str],
        stdin: AsyncIterable[bytes],
        stdout: Sink,
        stderr: Sink,
        enough_input: asyncio.Event,
    ) -> int:
        link = await self._start([*_BASH, _script("wrap_exec"), "raycluster", mark, *argv])
        process = _Process(self._name, link, mark, stdout, stderr)
        try:
            return await alongside(process.read(), process.feed(stdin, enough_input))
        except BaseException:
            await self._abandon(process, mark)
            raise
        finally:
            link.close()

    async def _start(self, argv: Sequence[str]) -> EngineSocket:
        try:
            async with self._engine.api("to run a command") as docker:
                container = docker.containers.container(self._container)
                created = await container.exec(argv, stdin=True, user=self._user or "")
            start = {"Detach": False, "Tty": False}
            return await self._engine.attach(f"exec/{created.id}/start", start)
        except EngineRefusal as refusal:
            raise _failure_to_start(self._name, refusal.reason) from None

    async def _abandon(self, process: _Process, mark: str) -> None:
        """Closes the input and output of a process that may still run, if the link allows."""
        with contextlib.suppress(OSError, RayClusterError):
            async with asyncio.timeout(_GRACE_S):
                await process.discard()
        if process.ended:
            return
        with contextlib.suppress(OSError, RayClusterError):
            async with asyncio.timeout(_CLEAN_UP_S):
                link = await self._start([*_BASH, _script("close_pipes"), "raycluster", mark])
                with contextlib.closing(link):
                    # It prints nothing, so this waits for its end.
                    await link.read(_LARGEST_MESSAGE)


class _Process:
    """The stream of one wrapped exec."""

    def __init__(self, node: str, link: EngineSocket, mark: str, *sinks: Sink) -> None:
        self._node = node
        self._link = link
        self._discarding = False
        self._header: tuple[int, int] | None = None
        self._frames = [Frame(f"\x1e{mark}".encode(), self._guarded(sink)) for sink in sinks]

    @property
    def ended(self) -> bool:
        return all(frame.status is not None for frame in self._frames)

    async def read(self) -> int:
        while not self.ended:
            try:
                # Kept, so that `discard` can carry on where a cancelled read left off.
                self._header = self._header or _HEADER.unpack(await self._link.read(_HEADER.size))
                stream, size = self._header
                if size > _LARGEST_MESSAGE:
                    raise ConnectionError("the engine sent something other than output")
                message, self._header = await self._link.read(size), None
            except OSError as error:
                raise self._cut_off(error) from None
            await self._frames[stream != 1].take(message)
        assert self._frames[0].status is not None
        return self._frames[0].status

    async def feed(self, source: AsyncIterable[bytes], enough: asyncio.Event) -> None:
        tasks = [asyncio.create_task(self._copy(source)), asyncio.create_task(enough.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(*tasks)
        for task in done:
            task.result()
        await self._close_input()

    async def discard(self) -> None:
        self._discarding = True
        await self._close_input()
        await self.read()

    async def _copy(self, source: AsyncIterable[bytes]) -> None:
        async for chunk in source:
            try:
                await self._link.write(chunk)
            except OSError:
                return

    async def _close_input(self) -> None:
        with contextlib.suppress(OSError):
            await self._link.write_eof()

    def _guarded(self, sink: Sink) -> Sink:
        async def receive(chunk: bytes) -> None:
            if not self._discarding:
                await sink(chunk)

        return receive

    def _cut_off(self, error: OSError) -> RayClusterError:
        said = "".join(frame.before.text() for frame in self._frames).strip()
        if said and not self._frames[0].opened:
            return _failure_to_start(self._node, said)
        reason = f"a command was cut off; the container stopped or the link broke ({error})"
        return UnreachableError(self._node, reason)


def _script(name: str) -> str:
    return load_script("runners", name)


def _failure_to_start(node: str, reason: str) -> RayClusterError:
    if "not found" in reason or "unable to find" in reason:
        return EngineError(
            f"cannot start a process on {node}: {reason}. The image needs bash and cat on its "
            "PATH, and the user that the container runs as"
        )
    return UnreachableError(node, reason)
