"""Short-lived containers of a node's image, which leave the node's own container alone."""

from __future__ import annotations

import contextlib
import math
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any

from raycluster_sdk.config.run_options.merge import merge_bodies
from raycluster_sdk.errors import EngineError
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.volume import STATE_TARGET, Volume
from raycluster_sdk.node import gpus
from raycluster_sdk.node.container import PROBE_LABEL, NodeContainer
from raycluster_sdk.node.image import inspect_image
from raycluster_sdk.node.labels import container_labels
from raycluster_sdk.node.node_shell import NodeShell, state_volume_path
from raycluster_sdk.runners.engine import objects

_PROBE_LIFETIME_S = 180
_STORAGE = ("Binds", "Mounts", "Tmpfs", "VolumesFrom")
# The host settings that a probe takes over: those that decide what it sees, and may start with.
_PROBED = (
    *_STORAGE,
    "GroupAdd",
    "SecurityOpt",
    "UsernsMode",
    "Ulimits",
    "PidsLimit",
)
_NETWORK = ("NetworkMode", "Dns", "DnsOptions", "DnsSearch", "ExtraHosts")


@contextlib.asynccontextmanager
async def probe(
    box: NodeContainer, devices: Sequence[str] = (), *, with_storage: bool = False
) -> AsyncIterator[NodeShell]:
    """A short-lived container of the wanted image, without a network or our volumes."""
    body = await _idle(box, await box.storage() if with_storage else {}, _PROBED, _PROBE_LIFETIME_S)
    body["HostConfig"]["NetworkMode"] = "none"
    if devices:
        body = gpus.with_cdi_devices(body, devices)
    async with temporary(box, body) as name:
        await objects.start_container(box.engine, name)
        yield box.shell(name)


@contextlib.asynccontextmanager
async def builder(
    box: NodeContainer, networking: Mapping[str, Any], state: NodeState
) -> AsyncIterator[tuple[NodeShell, str]]:
    """Like `probe`, but with the node's network and state volume. Also gives the image's id."""
    found = await inspect_image(box.engine, box.spec)
    # The name of a running container's image may be gone.
    image = found["Id"] if found else state.container and state.container.image_id
    place = {STATE_TARGET: state_volume_path(box.spec)}
    volumes = await box.volumes.provide(state, place, "/")
    seconds = math.ceil(box.spec.config.update.command_timeout_s)
    body = await _idle(box, networking, _PROBED + _NETWORK, seconds)
    body["Image"] = image or body["Image"]
    body = merge_bodies(body, {"HostConfig": {"Mounts": list(map(volume_mount, volumes))}})
    async with temporary(box, body) as name:
        await objects.start_container(box.engine, name)
        yield box.shell(name), body["Image"]


@contextlib.asynccontextmanager
async def with_volumes(
    box: NodeContainer, volumes: Sequence[Volume], images: Iterable[str | None]
) -> AsyncIterator[NodeShell]:
    """A container with only these volumes, of the first of `images` that the engine still has."""
    seconds = math.ceil(box.spec.config.update.command_timeout_s)
    body = await _idle(box, {}, [each for each in _PROBED if each not in _STORAGE], seconds)
    body["HostConfig"] |= {"NetworkMode": "none", "Mounts": list(map(volume_mount, volumes))}
    for image in filter(None, dict.fromkeys((*images, body["Image"]))):
        if await objects.inspect_image(box.engine, image):
            async with temporary(box, body | {"Image": image}) as name:
                await objects.start_container(box.engine, name)
                yield box.shell(name)
            return
    raise EngineError(f"{box.spec.name}: the engine no longer has the node's image")


def state_reader(box: NodeContainer) -> contextlib.AbstractAsyncContextManager[str]:
    """A container that never runs, through which the node's state volume can be read."""
    volume = Volume(name=box.volumes.name_for(STATE_TARGET), path=state_volume_path(box.spec))
    return temporary(box, {**base_body(box), "HostConfig": {"Mounts": [volume_mount(volume)]}})


@contextlib.asynccontextmanager
async def temporary(box: NodeContainer, body: Mapping[str, Any]) -> AsyncIterator[str]:
    """Make a container for as long as the block runs, and give its name. It is not started."""
    name = f"{box.name}-probe-{secrets.token_hex(4)}"
    body = {**body, "Labels": {**container_labels(box.spec), PROBE_LABEL: "1"}}
    try:
        await objects.create_container(box.engine, name, body)
        yield name
    finally:
        await objects.delete_container(box.engine, name, anonymous_volumes=True)


def base_body(box: NodeContainer) -> dict[str, Any]:
    """As under Ray's launcher: the image's entrypoint runs a bash that waits on its terminal."""
    # Podman's own limit is 2,048 threads, which Ray passes on a host with many cores.
    limits = {"HostConfig": {"PidsLimit": -1}} if box.engine.podman_version else {}
    return {
        **limits,
        "Image": box.spec.image_id or box.spec.settings.image,
        "Cmd": ["bash"],
        "Tty": True,
        "OpenStdin": True,
        "Env": ["LC_ALL=C.UTF-8", "LANG=C.UTF-8"],
    }


def volume_mount(volume: Volume) -> dict[str, Any]:
    place = {"Source": volume.name, "Target": volume.path}
    return {"Type": "volume", **place, "VolumeOptions": {"NoCopy": True}}


async def _idle(
    box: NodeContainer, more: Mapping[str, Any], kept: Sequence[str], seconds: int
) -> dict[str, Any]:
    """The body of a container that only waits, with the `kept` of the node's host settings."""
    body = merge_bodies(base_body(box), more, await box.options())
    for key in ("ExposedPorts", "NetworkingConfig", "Hostname"):
        body.pop(key, None)
    host = {key: value for key, value in body.get("HostConfig", {}).items() if key in kept}
    waiting = {"Entrypoint": ["sleep"], "Cmd": [str(seconds)]}
    return body | waiting | {"HostConfig": {**host, "AutoRemove": True}}
