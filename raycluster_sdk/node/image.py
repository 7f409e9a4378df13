"""A node's image: which build its name means, and getting it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from raycluster_sdk.errors import EngineError
from raycluster_sdk.files.courier import Courier
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.callers_image import callers_image, is_same_build
from raycluster_sdk.runners.engine import objects
from raycluster_sdk.runners.engine.client import Engine, EngineRefusal
from raycluster_sdk.runners.engine.pulling import pull, registry_digest, repo_digests
from raycluster_sdk.runners.engine.registry import split_image

_HINT = ". The calling machine has this image; `docker.image_source: caller` sends it from there"


async def inspect_image(engine: Engine, spec: NodeSpec) -> Any:
    """The wanted image as the engine holds it, or None."""
    return await objects.inspect_image(engine, spec.image_id or spec.settings.image or "")


def image_id(container: Any) -> str:
    """The id of an inspected container's image."""
    return "sha256:" + str(container["Image"]).removeprefix("sha256:")


async def wanted_build(engine: Engine, spec: NodeSpec, container: Any, since: float) -> str | None:
    """The id of the image that an inspected container should have.

    For a build that is not here yet, it is the registry's digest or the caller's id. Nodes that
    share the engine share one answer of the registry, if it was asked after `since`.
    """
    running_id = image_id(container)
    if comes_from_caller(spec):
        async with callers_image(spec) as source:
            # A client without the image, such as one that only scales, goes by the host's.
            if not isinstance(source, str):
                running = await objects.inspect_image(engine, running_id)
                same = is_same_build(source.details, running)
                return running_id if same else str(source.details["Id"])
    local = await inspect_image(engine, spec)
    held = local or await objects.inspect_image(engine, running_id)
    if newer := await _newer_in_registry(engine, spec, held, since):
        return newer
    if local is None:
        return None
    if local["Id"] != running_id and await _has_manifest_of(engine, local, container):
        return running_id
    return str(local["Id"])


async def ensure_image(
    engine: Engine,
    spec: NodeSpec,
    progress: Callable[[int, int], None],
    courier: Courier | None = None,
) -> None:
    """Fetch the image if it is missing or outdated. Once serves all nodes of the engine."""
    image = spec.settings.image
    assert image is not None

    async def ensure() -> None:
        local = await inspect_image(engine, spec)
        if local is None and spec.image_id:
            raise EngineError(f"{spec.name} no longer has the build of {image} that it ran before")
        if local is None and is_never_fetched(spec):
            raise EngineError(f"{spec.name}: {lacking(image)}")
        if comes_from_caller(spec):
            await _send(engine, spec, local, progress, courier)
        elif local is None or await _newer_in_registry(engine, spec, local):
            await _pull(engine, spec, progress)

    source = spec.config.docker and spec.config.docker.image_source
    key = ("pull", image, spec.image_id, _follows_registry(spec), source)
    await engine.batcher.run(key, ensure)


def comes_from_caller(spec: NodeSpec) -> bool:
    docker = spec.config.docker
    return bool(docker and docker.image_source == "caller" and not spec.image_id)


def is_never_fetched(spec: NodeSpec) -> bool:
    return bool(spec.config.docker and spec.config.docker.image_source == "engine")


def lacking(image: str) -> str:
    return (
        f"the engine does not have {image}, and may not pull it (docker.image_source: engine, or"
        " imagePullPolicy: Never). Build, load or pull it there"
    )


async def callers_offer(spec: NodeSpec) -> str:
    """A hint for an image that no registry has; empty unless the calling machine has it."""
    async with callers_image(spec) as source:
        return "" if isinstance(source, str) else _HINT


async def _send(
    engine: Engine,
    spec: NodeSpec,
    local: Any,
    progress: Callable[[int, int], None],
    courier: Courier | None,
) -> None:
    async with callers_image(spec) as source:
        if not isinstance(source, str):
            if not is_same_build(source.details, local):
                await source.send(engine, progress, courier)
        elif local is None:
            raise EngineError(
                f"{spec.name} lacks {spec.settings.image}, and the calling machine cannot send it"
                f" (docker.image_source is caller): {source}"
            )


async def _pull(engine: Engine, spec: NodeSpec, progress: Callable[[int, int], None]) -> None:
    try:
        await pull(engine, spec.settings.image or "", progress)
    except EngineRefusal as refusal:
        if await inspect_image(engine, spec) is None and (hint := await callers_offer(spec)):
            raise EngineRefusal(f"{refusal}{hint}", refusal.status, refusal.reason) from None
        raise


def _follows_registry(spec: NodeSpec) -> bool:
    docker = spec.config.docker
    follows = docker and docker.pull_before_run and docker.image_source == "registry"
    return bool(follows and not spec.image_id)


async def _newer_in_registry(
    engine: Engine, spec: NodeSpec, held: Any, since: float | None = None
) -> str | None:
    """An image that was built on the host, and never pushed, is left as it is."""
    image = spec.settings.image
    known = repo_digests(held) if held else set()
    if not (image and known and _follows_registry(spec)):
        return None

    async def ask(name: str) -> str | None:
        key = ("digest", name)
        return await engine.batcher.run(key, lambda: registry_digest(engine, name), since=since)

    remote = await ask(image)
    if remote is None or remote in known:
        return None
    # The containerd image store gives every image its id as a digest, pushed or not. It says
    # itself where the image came from as of API 1.53; before that, only the registry knows.
    if held["Id"] in known and not (held.get("Identity") or {}).get("Pull"):
        return remote if await ask(f"{split_image(image)[0]}@{held['Id']}") else None
    return remote


async def _has_manifest_of(engine: Engine, image: Any, container: Any) -> bool:
    """Whether the image differs from the container's only in its attestations.

    In the containerd image store an id covers those, so that every build gets a new one.
    """
    if manifest := container.get("ImageManifestDescriptor"):
        # aiodocker's `images.inspect` takes no parameters.
        path, params = f"images/{image['Id']}/json", {"manifests": "true"}
        found = await engine.request("GET", path, params=params, missing_ok=True) or {}
        return manifest["digest"] in (each["ID"] for each in found.get("Manifests") or ())
    # Before API 1.48, the container does not name its manifest.
    old = await objects.inspect_image(engine, image_id(container))
    in_containerd = image["Id"] in repo_digests(image)
    content = ("RootFS", "Config", "Created")
    return in_containerd and bool(old) and all(old.get(key) == image.get(key) for key in content)
