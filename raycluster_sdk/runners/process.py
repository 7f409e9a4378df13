"""The runner for this machine."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import os
import subprocess
import sysconfig
import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path

from raycluster_sdk.concurrency import alongside, gather
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.runners.platform import kill_with_children, require_posix
from raycluster_sdk.runners.protocol import Address, CommandRunner
from raycluster_sdk.runners.streams import CHUNK, feed, hang_up, pump

# These describe the caller's own Ray or login, and would mislead a node.
_NOT_INHERITED = (
    "RAYCLUSTER_",
    "RAY_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_AUTH_",
    "RAY_CLUSTER_NAME",
    "RAY_DASHBOARD_ADDRESS",
    "RAY_HEAD_IP",
    "RAY_JOB_",
    "RAY_OVERRIDE_",
    "RAY_RAYLET_",
    "RAY_REDIS_ADDRESS",
    "RAY_START_",
    "RAY_gcs_storage",
    "SSH_CONNECTION",
)
_EXIT_GRACE_S = 0.25
# What a shell, and so any other runner, gives for a program that cannot be run.
_SHELL_STATUS = {errno.ENOENT: 127} | dict.fromkeys(
    (errno.EACCES, errno.ENOEXEC, errno.ENOTDIR, errno.E2BIG), 126
)


class ProcessRunner(CommandRunner):
    """The `CommandRunner` for this machine.

    Commands are subprocesses that start in the home directory, each in a session of its own. They
    inherit the environment, without the variables that describe the caller's own Ray.

    Args:
        name: What errors call the machine.
    """

    def __init__(self, name: str = "this machine") -> None:
        self._name = name

    async def open(self, *, fresh: bool = False) -> None:
        """There is nothing to connect to, `fresh` or not."""

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        require_posix("ProcessRunner")
        try:
            # Not asyncio's subprocesses: closing one of those kills it.
            process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=Path.home() if Path.home().is_dir() else None,
                env=_environment(),
                start_new_session=True,
            )
        except OSError as error:
            if error.errno not in _SHELL_STATUS:
                raise UnreachableError(self._name, f"cannot start {argv[0]}: {error}") from None
            reason = "command not found" if error.errno == errno.ENOENT else error.strerror
            await stderr(f"{argv[0]}: {reason}\n".encode(errors="replace"))
            return _SHELL_STATUS[error.errno]
        exited = watch_exit(process)
        try:
            async with _pipes(process) as (writer, out, err):

                async def finish() -> None:
                    await gather(pump(out, stdout), pump(err, stderr))
                    await exited.wait()

                await alongside(finish(), _feed(stdin, writer))
        finally:
            # Most processes end when their input does; let them be gone when the call is.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_GRACE_S):
                    await exited.wait()
        return process.returncode if process.returncode >= 0 else 128 - process.returncode

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        with self._reaching(address):
            if isinstance(address, str):
                require_posix("Connecting to a Unix socket")
                reader, writer = await asyncio.open_unix_connection(address, limit=CHUNK)
            else:
                reader, writer = await asyncio.open_connection(*address, limit=CHUNK)

        async def receive() -> None:
            while True:
                with self._reaching(address):
                    chunk = await reader.read(CHUNK)
                if not chunk:
                    return
                await outgoing(chunk)

        try:
            await alongside(receive(), _feed(incoming, writer))
        finally:
            hang_up(writer)

    async def close(self) -> None:
        """There is nothing to disconnect from."""

    @contextlib.contextmanager
    def _reaching(self, address: Address) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = address if isinstance(address, str) else f"{address[0]} port {address[1]}"
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise UnreachableError(self._name, f"{place}: {reason}") from None


async def capture(
    argv: Sequence[str],
    stdin: bytes = b"",
    *,
    cwd: Path | None = None,
    variables: Mapping[str, str] | None = None,
    stderr: int = subprocess.DEVNULL,
) -> subprocess.CompletedProcess[bytes]:
    """Run a helper program on any caller. Cancelling kills it, and what it started.

    Raises `OSError` if it cannot be started.
    """
    # Not asyncio's subprocesses, which the event loop of Jupyter on Windows lacks.
    process = subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        cwd=cwd,
        env={**_environment(), **(variables or {})},
        start_new_session=True,
    )
    talking = asyncio.get_running_loop().run_in_executor(None, process.communicate, stdin)
    try:
        output, errors = await asyncio.shield(talking)
    finally:
        kill_with_children(process)
    return subprocess.CompletedProcess(argv, process.returncode, output, errors)


def watch_exit(process: subprocess.Popen[bytes]) -> asyncio.Event:
    """Reap the process whenever it ends, even after its caller and the event loop have."""
    loop, exited = asyncio.get_running_loop(), asyncio.Event()

    def wait() -> None:
        process.wait()
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(exited.set)

    threading.Thread(target=wait, name="raycluster-process", daemon=True).start()
    return exited


@contextlib.asynccontextmanager
async def _pipes(
    process: subprocess.Popen[bytes],
) -> AsyncIterator[tuple[asyncio.StreamWriter, asyncio.StreamReader, asyncio.StreamReader]]:
    loop = asyncio.get_running_loop()
    out, err = asyncio.StreamReader(CHUNK), asyncio.StreamReader(CHUNK)
    assert process.stdin and process.stdout and process.stderr
    unclaimed = [process.stderr, process.stdout, process.stdin]
    with contextlib.ExitStack() as stack:
        try:
            transport, flow = await loop.connect_write_pipe(
                lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), unclaimed.pop()
            )
            writer = asyncio.StreamWriter(transport, flow, None, loop)
            stack.callback(hang_up, writer)
            for reader in (out, err):
                protocol = functools.partial(asyncio.StreamReaderProtocol, reader)
                reading, _ = await loop.connect_read_pipe(protocol, unclaimed.pop())
                stack.callback(reading.close)
        finally:
            for pipe in unclaimed:
                pipe.close()
        yield writer, out, err


async def _feed(source: AsyncIterable[bytes], writer: asyncio.StreamWriter) -> None:
    async def write(chunk: bytes) -> None:
        if writer.is_closing():
            raise BrokenPipeError
        writer.write(chunk)
        await writer.drain()

    await feed(source, write, writer.write_eof)


def _environment() -> dict[str, str]:
    env = {name: text for name, text in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    # Finds the `ray` beside this Python when its virtual environment is not activated.
    env["PATH"] = os.pathsep.join((env.get("PATH", os.defpath), sysconfig.get_path("scripts")))
    return env
