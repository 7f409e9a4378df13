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
from raycluster_sdk.runners.engine.socket import EngineSocket
from raycluster_sdk.runners.protocol import Address
from raycluster_sdk.runners.script import ERROR_TAIL, Frame
from raycluster_sdk.runners.streams import Buffer

# -p keeps the image's BASH_ENV out of our own scripts.
_BASH = ("bash", "--norc", "-p", "-c")

# A bare exec falls short of the protocol in three ways, which this script makes up for.
# - A cut stream looks like a finished one. So both outputs end with a mark and the exit status.
# - The engine swallows output for ever once we hang up. So it passes through two `cat`s, and
#   ending those closes it.
# - Two seconds after an exec ends, Docker drops the output that it has not buffered yet. So much
#   output is followed by padding, which pushes the marks out of the pipes.
# Reading the input to its end keeps the engine from resetting a connection that we still read.
_WRAPPER = r"""
_rc_mark=$1; shift
_rc_say() { printf "\036$_rc_mark$1" "${@:2}"; printf "\036$_rc_mark$1" "${@:2}" >&4; }
command -v cat >/dev/null || { echo 'cat: not found'; exit 127; }
command -v setsid >/dev/null && set -- setsid "$@"
exec 4>&2 2>/dev/null
_rc_say '<'
{
    (exec -- "$@") 2>&1 >&3 3>&- 4>&- | _rc_pipe=$_rc_mark cat >&4 3>&-
    exit "${PIPESTATUS[0]}"
} 3>&1 | _rc_pipe=$_rc_mark cat
_rc_say '>%03d' "${PIPESTATUS[0]}"
{ read -r; read -r _ _rc_written; } </proc/$$/io
if ((${_rc_written:-500000} >= 500000)); then printf %500000s; printf %500000s >&4; fi
exec cat >/dev/null
"""
_CLOSE_PIPES = r"""
for file in $(grep -lsF "_rc_pipe=$1" /proc/[0-9]*/environ); do kill "${file//[^0-9]}"; done
"""
# bash can neither half-close a socket nor open a Unix one, so those take Perl or Python.
_CONNECT_TCP = 'exec 3<>"/dev/tcp/$2/$3" || exit\n'
_CONNECT_UNIX = r"""
if command -v perl >/dev/null; then
    exec perl -MSocket -e '$^F = 3; socket(S, AF_UNIX, SOCK_STREAM, 0);
        connect(S, pack_sockaddr_un(shift)) or die "$!\n"; exec @ARGV' "$@"
fi
exec "$(command -v python3 || echo python)" -c 'import os, socket, sys
link = socket.socket(socket.AF_UNIX)
if error := link.connect_ex(sys.argv[1]): sys.exit(os.strerror(error))
link.set_inheritable(True)
os.execvp(sys.argv[2], sys.argv[2:])' "$@"
"""
_COPY = r"""
{
    _rc_pipe=$1 cat >&3
    perl -e 'shutdown(STDIN, 1)' <&3 || "$(command -v python3 || echo python)" -S -c \
        'import socket; socket.socket(fileno=3).shutdown(socket.SHUT_WR)'
} <&0 >/dev/null 2>&1 &
_rc_pipe=$1 cat <&3
status=$?
printf '\0' >&2
wait
exit $status
"""

# How long an abandoned process may take to end by itself, which saves a second exec.
_GRACE_S = 0.25
_CLEAN_UP_S = 5
_HEADER = struct.Struct(">BxxxL")
_LARGEST_MESSAGE = 16 * 1024 * 1024


class ContainerRunner:
    """Runs processes in a container, in its working directory. The engine stays the caller's."""

    def __init__(self, engine: Engine, container: str, name: str, user: str | None = None) -> None:
        self._engine = engine
        self._container = container
        self._name = name
        self._user = user

    async def open(self, *, fresh: bool = False) -> None:
        """Checks that the container runs. Every exec is a fresh login."""
        path = f"containers/{self._container}/json"
        found = await self._engine.request("GET", path, missing_ok=True)
        if found is None or not found["State"]["Running"]:
            state = "does not exist" if found is None else "is not running"
            raise UnreachableError(self._name, f"container {self._container} {state}")

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        return await self._run(secrets.token_hex(8), argv, stdin, stdout, stderr, asyncio.Event())

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        mark, peer_closed, said = secrets.token_hex(8), asyncio.Event(), Buffer(ERROR_TAIL)
        if isinstance(address, str):
            place = address
            argv = [*_BASH, _CONNECT_UNIX, "relay", address, *_BASH, _COPY, "relay", mark]
        else:
            place = f"{address[0]}:{address[1]}"
            argv = [*_BASH, _CONNECT_TCP + _COPY, "relay", mark, address[0], str(address[1])]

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
        link = await self._start([*_BASH, _WRAPPER, "raycluster", mark, *argv])
        process = _Process(self._name, link, mark, stdout, stderr)
        try:
            return await alongside(process.read(), process.feed(stdin, enough_input))
        except BaseException:
            await self._abandon(process, mark)
            raise
        finally:
            link.close()

    async def _start(self, argv: Sequence[str]) -> EngineSocket:
        body = {f"Attach{stream}": True for stream in ("Stdin", "Stdout", "Stderr")}
        path = f"containers/{self._container}/exec"
        try:
            created = await self._engine.request(
                "POST", path, body={**body, "Cmd": argv, "User": self._user or ""}
            )
            start = {"Detach": False, "Tty": False}
            return await self._engine.attach(f"exec/{created['Id']}/start", start)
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
                link = await self._start([*_BASH, _CLOSE_PIPES, "raycluster", mark])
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


def _failure_to_start(node: str, reason: str) -> RayClusterError:
    if "not found" in reason or "unable to find" in reason:
        return EngineError(
            f"cannot start a process on {node}: {reason}. The image needs bash and cat on its "
            "PATH, and the user that the container runs as"
        )
    return UnreachableError(node, reason)
