"""Running a script that moves files on a node."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import shlex
from collections.abc import AsyncGenerator, AsyncIterator, Iterable

from raycluster_sdk.errors import CommandError
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.model.tree import PARTIAL
from raycluster_sdk.runners.helper.runner import for_bulk
from raycluster_sdk.runners.script import ERROR_TAIL, load_script, stream_script
from raycluster_sdk.runners.streams import Buffer, chunks

# The last member of an archive that is sent to a node: tar takes some cut streams for whole ones.
LAST_MEMBER = PARTIAL + "end"
# More bytes than this are worth the round trips for a channel.
BULK = 1024 * 1024
_DISK_FULL = (b"No space left on device", b"Disk quota exceeded")


def scripts(*names: str) -> str:
    """Join the named files of `scripts/`."""
    return "".join(load_script("files", name) for name in names)


class Reply:
    """A sink for a script that answers before it reads on. An answer ends with the record `end`.

    Attributes:
        first: The first answer, once it is whole.
    """

    def __init__(self) -> None:
        self.first: bytes | None = None
        self._data = bytearray(b"\0")
        self._answers: asyncio.Queue[bytes] = asyncio.Queue()

    async def __call__(self, chunk: bytes) -> None:
        self._data += chunk
        if self._data.endswith(b"\0end\0"):
            answer = bytes(self._data[1 : -len(b"end\0")])
            del self._data[1:]
            self.first = answer if self.first is None else self.first
            self._answers.put_nowait(answer)

    @property
    def rest(self) -> bytes:
        """What has come after the last answer."""
        return bytes(self._data[1:])

    async def wait(self) -> bytes:
        """Return the next answer's records before the last, each ending in a NUL."""
        return await self._answers.get()


def assign(**values: object) -> str:
    """Bash that sets variables to exactly these texts."""
    return "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())


def assign_arrays(**arrays: Iterable[bytes]) -> str:
    """Bash that sets arrays to these records, sorted."""
    script = ""
    for name, records in arrays.items():
        words = (each.decode(errors="surrogateescape") for each in sorted(records))
        script += f"{name}=({shlex.join(words)})\n"
    return script


def partial_name(tag: str = "") -> str:
    return PARTIAL + tag + secrets.token_hex(6)


async def run_transfer(
    filesystem: RemoteFilesystem,
    step: str,
    paths: str,
    script: str,
    stdout: Sink,
    stdin: AsyncGenerator[bytes] | None = None,
    *,
    bulk: bool = False,
) -> None:
    """Run `script` to its end, or raise `CommandError` for `step` on `paths`.

    One that may move `bulk` gets a channel of its own, where it holds up no other command.
    """
    runner = for_bulk(filesystem.runner) if bulk else filesystem.runner
    stderr = Buffer(ERROR_TAIL)

    def disk_is_full() -> bool:
        return any(message in stderr.data for message in _DISK_FULL)

    async def source() -> AsyncIterator[bytes]:
        async for chunk in stdin or chunks():
            if disk_is_full():
                return  # tar would go on through the whole stream.
            yield chunk

    script = scripts("strict") + assign(owner=filesystem.owner or "") + script
    async with contextlib.AsyncExitStack() as stack:
        if stdin is not None:
            stack.push_async_callback(stdin.aclose)
        status = await stream_script(runner, filesystem.node, script, stdout, stderr, source())
    if status != 0:
        output = "\n".join(stderr.text().splitlines()[-12:])
        if disk_is_full():
            output += "\nNo space left: the disk is full. Free some space on it and try again."
        raise CommandError(filesystem.node, step, paths, status, output)
