"""Images from the engine on the calling machine, for hosts that no registry serves."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import shlex
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

import attrs

from raycluster_sdk.errors import EngineError, UnreachableError
from raycluster_sdk.files.courier import Courier
from raycluster_sdk.files.depot import Parcel
from raycluster_sdk.files.local import BLOCK
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.runners.engine import objects
from raycluster_sdk.runners.engine.archives import load_image, saved_image
from raycluster_sdk.runners.engine.client import Engine

# An engine may make a copy of its own for each stream, and all share the caller's uplink.
_STREAMS_AT_ONCE = 4
_streams: weakref.WeakKeyDictionary[object, asyncio.Semaphore] = weakref.WeakKeyDictionary()
_SETTINGS = ("Env", "Cmd", "Entrypoint", "User", "WorkingDir", "Labels", "Volumes")


@attrs.frozen
class CallersImage:
    """An inspected image, and the open engine that has it."""

    engine: Engine
    name: str
    details: Any
    podman: bool

    async def send(
        self, target: Engine, progress: Callable[[int, int], None], courier: Courier | None
    ) -> None:
        """Stream it into another engine. Its size is only known roughly until the end."""
        await self._check_architecture(target)
        size, done = int(self.details.get("Size") or 0), 0
        if courier and await self._send_by(courier, target, size, progress):
            return

        async def counted(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
            nonlocal done
            async for chunk in chunks:
                yield chunk
                done += len(chunk)
                progress(done, max(size, done + 1))

        loop = asyncio.get_running_loop()
        turns = _streams.setdefault(loop, asyncio.Semaphore(_STREAMS_AT_ONCE))
        async with turns, saved_image(self.engine, self.name) as chunks:
            await load_image(target, self.name, counted(chunks))
        progress(done, done)
        if not is_same_build(self.details, await objects.inspect_image(target, self.name)):
            raise EngineError(
                f"{self.name} was sent to {target.name}, but the name means another build there."
                " Was it rebuilt meanwhile? It must be named by a tag, not by a digest"
            )

    async def _send_by(
        self, courier: Courier, target: Engine, size: int, progress: Callable[[int, int], None]
    ) -> bool:
        """Tell whether the engine has got the image by way of another host."""
        parcel = Parcel(
            name=self.name,
            key=(self.name, self.details["Id"]),
            size=size,
            is_for=lambda spec: spec.settings.image == self.name,
            blocks=self._blocks,
        )
        taker = f"take() {{ {shlex.join(target.cli)} load --quiet; }}\nundo() {{ :; }}\n"
        if not await courier.deliver(parcel, taker, lambda n: progress(n, max(size, n + 1))):
            return False
        progress(size, size)
        return is_same_build(self.details, await objects.inspect_image(target, self.name))

    async def _blocks(self) -> AsyncGenerator[bytes]:
        """Over a connection of its own, since the stream may outlast the node that asked first."""
        engine, block = await Engine.from_client(None, podman=self.podman), bytearray()
        try:
            async with saved_image(engine, self.name) as chunks:
                async for chunk in chunks:
                    block += chunk
                    if len(block) >= BLOCK:
                        yield bytes(block)
                        block.clear()
            yield bytes(block)
        finally:
            await engine.close()

    async def _check_architecture(self, target: Engine) -> None:
        async with target.api("to tell its version") as docker:
            theirs = (await docker.version()).get("Arch")
        ours = self.details.get("Architecture")
        if ours and theirs and ours != theirs:
            raise EngineError(
                f"{self.name} on the calling machine is for {ours}, but {target.name} is {theirs};"
                f" build it with `--platform linux/{theirs}`"
            )


@contextlib.asynccontextmanager
async def callers_image(spec: NodeSpec) -> AsyncIterator[CallersImage | str]:
    """The node's image as the calling machine has it, or else why it does not."""
    name, reasons = spec.settings.image or "", []
    # Images for hosts with Podman are often built with Docker.
    for podman in dict.fromkeys((spec.settings.use_podman, False)):
        async with contextlib.AsyncExitStack() as stack:
            try:
                engine = await Engine.from_client(None, podman=podman)
                stack.push_async_callback(engine.close)
                details = await objects.inspect_image(engine, name)
            except (EngineError, UnreachableError) as error:
                reasons.append(str(error))
                continue
            if details:
                yield CallersImage(engine, name, details, podman)
                return
            reasons.append(f"its engine has no such image; build or pull {name} there")
    yield reasons[0]


def is_same_build(image: Any, other: Any) -> bool:
    """Engines with different image stores give one build different ids."""
    return bool(other) and (image["Id"] == other["Id"] or _content(image) == _content(other))


def _content(image: Any) -> object:
    settings, created = image.get("Config") or {}, image.get("Created")
    return (
        image["RootFS"].get("Layers"),
        created and datetime.datetime.fromisoformat(created),
        [settings.get(key) or None for key in _SETTINGS],
    )
