"""A node's image: which build its name means, and getting it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from raycluster_sdk.errors import EngineError
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.runners.engine.client import Engine, repo_digests


async def inspect_image(engine: Engine, spec: NodeSpec) -> Any:
    name = spec.image_id or spec.settings.image
    return await engine.request("GET", f"images/{name}/json", missing_ok=True)


async def wanted_build(engine: Engine, spec: NodeSpec, running_id: str) -> str | None:
    """An image id; or the registry's digest, if that is of a build which is not here yet."""
    local = await inspect_image(engine, spec)
    held = local or await engine.request("GET", f"images/{running_id}/json", missing_ok=True)
    return await _newer_in_registry(engine, spec, held) or (local["Id"] if local else None)


async def ensure_image(
    engine: Engine, spec: NodeSpec, progress: Callable[[int, int], None]
) -> None:
    image = spec.settings.image
    assert image is not None
    local = await inspect_image(engine, spec)
    if local is None and spec.image_id:
        raise EngineError(f"{spec.name} no longer has the build of {image} that it ran before")
    if local is None or await _newer_in_registry(engine, spec, local):
        await engine.pull(image, progress)


async def _newer_in_registry(engine: Engine, spec: NodeSpec, held: Any) -> str | None:
    """An image that was built on the host, and never pushed, is left as it is."""
    docker, image = spec.config.docker, spec.settings.image
    known = repo_digests(held) if held else set()
    if not (docker and docker.pull_before_run and image and known) or spec.image_id:
        return None
    remote = await engine.registry_digest(image)
    return remote if remote and remote not in known else None
