"""An image as a stream, out of one engine and into another.

aiodocker's `export_image` and `import_image` would not tell which of two engines failed.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator

from raycluster_sdk.errors import EngineError, RayClusterError
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.engine.registry import split_image
from raycluster_sdk.runners.engine.replies import json_object
from raycluster_sdk.runners.streams import CHUNK

# An engine says nothing while it packs or unpacks the layers.
_SILENCE_S = 1800


@contextlib.asynccontextmanager
async def saved_image(engine: Engine, image: str) -> AsyncIterator[AsyncIterator[bytes]]:
    """What `docker save` would write. Without a tag, that would be every tag of the repository."""
    name = image if "@" in image else ":".join(split_image(image))
    path = f"images/{name}/get"
    async with engine.response("GET", path, timeout=None, silence=_SILENCE_S) as response:
        yield response.content.iter_chunked(CHUNK)


async def load_image(engine: Engine, image: str, archive: AsyncIterator[bytes]) -> None:
    """Do as `docker load`. `image` is for errors."""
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
                match json_object(line):
                    case {"errorDetail": {"message": str(reason)}} | {"error": str(reason)}:
                        raise EngineError(f"the engine on {engine.name} refused {image}: {reason}")
    except RayClusterError:
        # The receiving engine would otherwise get the blame.
        if broken:
            raise EngineError(f"the engine that was sending {image} broke off") from broken[0]
        raise
