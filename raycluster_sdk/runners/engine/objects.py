"""Containers, volumes and images on an engine, as the engine's own JSON."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.runners.engine.client import Engine, EngineRefusal

# The engine walks through every file of every volume, and a plan should not wait long for that.
_SIZES_TIMEOUT_S = 15


async def engine_info(engine: Engine) -> Any:
    """The reply of `docker info`."""
    async with engine.api("to describe itself") as docker:
        return await docker.system.info()


async def inspect_image(engine: Engine, name: str) -> Any:
    """The image with this name or id, or None."""
    async with engine.api(f"to inspect {name}", missing_ok=True) as docker:
        return await docker.images.inspect(quote(name, safe="/:@"))
    return None


async def inspect_container(engine: Engine, name: str) -> Any:
    """The container with this name or id, or None."""
    async with engine.api(f"to inspect {name}", missing_ok=True) as docker:
        return await docker.containers.container(quote(name)).show()
    return None


async def list_containers(engine: Engine, labels: Mapping[str, str]) -> list[Any]:
    """The containers that have all these labels, running or not."""

    async def fetch() -> list[Any]:
        async with engine.api("to list containers") as docker:
            return await docker.containers.list(all=True, filters=_label_filter(labels))

    return await engine.batcher.run(("containers", *labels.items()), fetch)


async def create_container(engine: Engine, name: str, body: Mapping[str, Any]) -> str:
    """Make a container from the body of a create request, and return its id."""
    async with engine.api(f"to create {name}") as docker:
        return (await docker.containers.create(body, name=name)).id


async def start_container(engine: Engine, name: str, *, paused: bool = False) -> None:
    """Start a container that is new, stopped or `paused`."""
    async with engine.api(f"to start {name}") as docker:
        container = docker.containers.container(name)
        await (container.unpause() if paused else container.start())


async def delete_container(engine: Engine, name: str, *, anonymous_volumes: bool) -> None:
    """Kill and delete a container, if there is one. Its named volumes stay."""
    try:
        async with engine.api(f"to delete {name}", missing_ok=True) as docker:
            await docker.containers.container(name).delete(force=True, v=anonymous_volumes)
    except EngineRefusal as refusal:
        # It is already being removed.
        if refusal.status != 409:
            raise
        async with engine.api(f"to wait for {name}", missing_ok=True) as docker:
            await docker.containers.container(name).wait(condition="removed")


async def list_volumes(engine: Engine, labels: Mapping[str, str]) -> list[Any]:
    """The volumes that have all these labels."""

    async def fetch() -> list[Any]:
        async with engine.api("to list volumes") as docker:
            reply = await docker.volumes.list(filters=_label_filter(labels))  # type: ignore[no-untyped-call]
        # Podman takes several label filters as alternatives.
        return [each for each in reply["Volumes"] or () if labels.items() <= each["Labels"].items()]

    return await engine.batcher.run(("volumes", *labels.items()), fetch)


async def create_volume(
    engine: Engine, name: str, labels: Mapping[str, str], *, timeout: float = 60
) -> None:
    """Make a volume. One that has the name already stays as it is, with its own labels."""
    async with engine.api(f"to create the volume {name}", timeout=timeout) as docker:
        await docker.volumes.create({"Name": name, "Labels": dict(labels)})  # type: ignore[no-untyped-call]


async def delete_volume(engine: Engine, name: str) -> None:
    """Delete a volume, if there is one."""
    from aiodocker.volumes import DockerVolume

    async with engine.api(f"to delete the volume {name}", missing_ok=True) as docker:
        await DockerVolume(docker, name).delete()  # type: ignore[no-untyped-call]


async def volume_sizes(engine: Engine, *, since: float | None = None) -> Mapping[str, int]:
    """Bytes by name, for the volumes whose size the engine tells in time."""

    async def fetch() -> Mapping[str, int]:
        reply = {}
        with contextlib.suppress(TimeoutError, RayClusterError):
            async with asyncio.timeout(_SIZES_TIMEOUT_S):
                # aiodocker has no call for disk usage.
                params = {"type": "volume", "verbose": "1"}
                reply = await engine.request("GET", "system/df", params=params)
        # API 1.52 has moved the list.
        volumes = (reply.get("VolumeUsage") or {}).get("Items") or reply.get("Volumes") or ()
        sizes = {each["Name"]: (each.get("UsageData") or {}).get("Size", -1) for each in volumes}
        return {name: size for name, size in sizes.items() if size >= 0}

    return await engine.batcher.run("sizes", fetch, since=since)


def _label_filter(labels: Mapping[str, str]) -> dict[str, list[str]]:
    return {"label": [f"{name}={value}" for name, value in labels.items()]}
