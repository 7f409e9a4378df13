"""The runner for this machine."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sysconfig
from collections.abc import AsyncIterable, Sequence
from pathlib import Path

from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.runners.protocol import Address, Sink
from raycluster_sdk.runners.streams import CHUNK, alongside, feed, gather, pump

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
_EXIT_GRACE_S = 5


class ProcessRunner:
    """Runs subprocesses in the home directory, each in a session of its own."""

    def __init__(self, name: str = "this machine") -> None:
        self._name = name

    async def open(self, *, fresh: bool = False) -> None:
        """There is nothing to connect to."""

    async def execute(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        loop = asyncio.get_running_loop()
        try:
            transport, streams = await loop.subprocess_exec(
                lambda: _Streams(loop),
                *argv,
                cwd=Path.home() if Path.home().is_dir() else None,
                env=_environment(),
                start_new_session=True,
            )
        except FileNotFoundError:
            await stderr(f"{argv[0]}: command not found\n".encode())
            return 127
        except OSError as error:
            raise UnreachableError(self._name, f"cannot start {argv[0]}: {error}") from None
        assert streams.stdin and streams.stdout and streams.stderr
        try:
            output = gather(pump(streams.stdout, stdout), pump(streams.stderr, stderr))
            await alongside(output, _feed(stdin, streams.stdin))
            await streams.exited.wait()
        finally:
            for descriptor in range(3):
                pipe = transport.get_pipe_transport(descriptor)
                if pipe is not None:
                    pipe.close()
            try:
                # Closing the transport kills, so let the process act on its closed input first.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(streams.exited.wait(), _EXIT_GRACE_S)
            finally:
                transport.close()
        status = transport.get_returncode()
        assert status is not None
        return status if status >= 0 else 128 - status

    async def relay(self, address: Address, incoming: AsyncIterable[bytes], outgoing: Sink) -> None:
        try:
            if isinstance(address, str):
                reader, writer = await asyncio.open_unix_connection(address, limit=CHUNK)
            else:
                reader, writer = await asyncio.open_connection(*address, limit=CHUNK)
            with contextlib.closing(writer):
                await alongside(pump(reader, outgoing), _feed(incoming, writer))
        except OSError as error:
            raise UnreachableError(self._name, f"{address}: {error}") from None

    async def close(self) -> None:
        """There is nothing to disconnect from."""


class _Streams(asyncio.subprocess.SubprocessStreamProtocol):
    """Tells when the process ends; `Process.wait` also waits for whoever inherited its pipes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(CHUNK, loop)
        self.exited = asyncio.Event()

    def process_exited(self) -> None:
        super().process_exited()
        self.exited.set()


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
