"""Tar streams: a container's files, and an image out of one engine and into another."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import io
import json
import posixpath
from collections.abc import AsyncIterator, Callable, Mapping
from typing import IO, Any

from raycluster_sdk.errors import EngineError, RayClusterError
from raycluster_sdk.runners.engine.client import Engine, EngineRefusal
from raycluster_sdk.runners.engine.registry import split_image
from raycluster_sdk.runners.engine.replies import error_in, json_object, only_file
from raycluster_sdk.runners.streams import CHUNK

# An engine says nothing while it packs or unpacks the layers.
_SILENCE_S = 1800
_MOST_LINKS = 8
# Bits of Go's file mode.
_SYMLINK = 1 << 27
_DIRECTORY = 1 << 31


async def read_file(
    engine: Engine, container: str, path: str, *, limit: int = 2**26
) -> bytes | None:
    """A file of a running or stopped container; None if it is missing, or over `limit`."""
    archive = io.BytesIO()

    def wanted(stat: Mapping[str, Any]) -> bool:
        return not stat["mode"] & _DIRECTORY and stat["size"] <= limit

    if await read_archive(engine, container, path, archive, wanted):
        return await asyncio.to_thread(only_file, archive.getvalue())
    return None


async def has_path(engine: Engine, container: str, path: str) -> bool:
    """Whether a running or stopped container has this file or folder."""
    found: list[object] = []

    def note(stat: Mapping[str, Any]) -> bool:
        found.append(stat)
        return False

    await read_archive(engine, container, path, io.BytesIO(), note)
    return bool(found)


async def read_archive(
    engine: Engine,
    container: str,
    path: str,
    archive: IO[bytes],
    wanted: Callable[[Mapping[str, Any]], bool] = lambda stat: True,
) -> bool:
    """Write a file or folder of a container to `archive`, as a tar. False if there is none.

    aiodocker's `get_archive` holds everything in memory, and hides the header with the stat.
    """
    url = f"containers/{container}/archive"
    for _ in range(_MOST_LINKS):
        try:
            async with engine.response(
                "GET", url, {"path": path}, timeout=None, silence=60
            ) as response:
                header = response.headers["X-Docker-Container-Path-Stat"]
                stat = json.loads(base64.urlsafe_b64decode(header))
                if not stat["mode"] & _SYMLINK:
                    if not wanted(stat):
                        return False
                    async for chunk in response.content.iter_chunked(CHUNK):
                        await asyncio.to_thread(archive.write, chunk)
                    return True
        except EngineRefusal as refusal:
            if refusal.status == 404 or "not a directory" in refusal.reason:
                return False
            raise
        path = posixpath.join(posixpath.dirname(path), stat["linkTarget"])
    return False


@contextlib.asynccontextmanager
async def saved_image(engine: Engine, image: str) -> AsyncIterator[AsyncIterator[bytes]]:
    """What `docker save` would write. Without a tag, that would be every tag of the repository."""
    name = image if "@" in image else ":".join(split_image(image))
    path = f"images/{name}/get"
    async with engine.response("GET", path, timeout=None, silence=_SILENCE_S) as response:
        yield response.content.iter_chunked(CHUNK)


async def load_image(engine: Engine, image: str, archive: AsyncIterator[bytes]) -> None:
    """Do as `docker load`. `image` is for errors.

    aiodocker's `export_image` and `import_image` would not tell which of two engines failed.
    """
    broken: list[Exception] = []

    async def watched() -> AsyncIterator[bytes]:
        try:
            async for chunk in archive:
                yield chunk
        except Exception as error:
            broken.append(error)
            raise

    try:
        async with engine.response(
            "POST",
            "images/load",
            {"quiet": "1"},
            stream=watched(),
            headers={"Content-Type": "application/x-tar"},
            timeout=None,
            silence=_SILENCE_S,
        ) as response:
            async for line in response.content:
                if (reason := error_in(json_object(line))) is not None:
                    raise EngineError(f"the engine on {engine.name} refused {image}: {reason}")
    except RayClusterError:
        # The receiving engine would otherwise get the blame.
        if broken:
            raise EngineError(f"the engine that was sending {image} broke off") from broken[0]
        raise
