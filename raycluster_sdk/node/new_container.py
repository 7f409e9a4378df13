"""Making a node's container, or one like it for a trial, with what it gets without asking."""

from __future__ import annotations

import contextlib
import json
import shlex
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from raycluster_sdk.config.run_options.merge import merge_bodies
from raycluster_sdk.errors import CommandError, ConflictError, EngineError
from raycluster_sdk.files.courier import Courier
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.files.remote import scripts
from raycluster_sdk.model.requests import discard
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.volume import RESULTS_TARGET, STATE_TARGET, Volume
from raycluster_sdk.node import gpus
from raycluster_sdk.node.container import ENV_LABEL, TARGETS_LABEL, NodeContainer, env_digest
from raycluster_sdk.node.image import ensure_image
from raycluster_sdk.node.labels import container_labels
from raycluster_sdk.node.node_shell import NodeShell, node_script, state_volume_path
from raycluster_sdk.node.side_containers import base_body, probe, temporary, volume_mount
from raycluster_sdk.node.steps import Reporter
from raycluster_sdk.runners.engine import objects
from raycluster_sdk.runners.engine.client import EngineRefusal
from raycluster_sdk.runners.script import run_script
from raycluster_sdk.runners.streams import chunks

_LARGEST_SHM = 200 * 10**9


async def prepare(box: NodeContainer, reporter: Reporter, courier: Courier | None = None) -> None:
    """Get the image, and raise what can be known while the old container still runs."""
    devices = _cdi_devices(box, await box.options())
    await ensure_image(box.engine, box.spec, reporter.progress, courier)
    if devices and (reason := await _refusal_of(box, devices)):
        raise EngineError(
            f"{box.spec.name}: Podman cannot give a container {', '.join(devices)} ({reason})."
            f" For NVIDIA's GPUs, {gpus.CDI_REMEDY}"
        )
    if warning := await _linger_warning(box):
        reporter.notice(warning)


async def create(
    box: NodeContainer,
    networking: Mapping[str, Any],
    state: NodeState,
    notice: Callable[[str], None],
) -> list[Volume]:
    """Make and start the container, with the volumes that the node already has. Returns those."""
    options = await box.options()
    home, paths, folders = await _mount_points(box)
    volumes = await box.volumes.provide(state, paths, home)
    labels = {
        **container_labels(box.spec),
        ENV_LABEL: env_digest(options),
        TARGETS_LABEL: json.dumps({volume.name: volume.target for volume in volumes}),
    }
    ours = {"Labels": labels, "HostConfig": {"Mounts": list(map(volume_mount, volumes))}}
    if devices := _cdi_devices(box, options):
        options = gpus.with_cdi_devices(options, devices)
    detected = await _detected(box, options, notice)
    body = merge_bodies(base_body(box), networking, detected, options, await box.storage(), ours)
    if body["HostConfig"].get("IpcMode") == "host":
        body["HostConfig"].pop("ShmSize", None)
    try:
        container_id = await objects.create_container(box.engine, box.name, body)
    except EngineRefusal as refusal:
        if refusal.status != 409:
            raise
        raise ConflictError(f"{box.spec.name}: {refusal.reason}") from None
    await box.start(container_id, folders, node_script("new_container", home=home))
    return volumes


@contextlib.asynccontextmanager
async def trial(box: NodeContainer, networking: Mapping[str, Any]) -> AsyncIterator[NodeShell]:
    """A throwaway container like the wanted one, without its volumes, name and ports."""
    options = await box.options()
    if devices := _cdi_devices(box, options):
        options = gpus.with_cdi_devices(options, devices)
    detected = await _detected(box, options, lambda _: None)
    body = merge_bodies(base_body(box), networking, detected, options, await box.storage())
    for key in ("ExposedPorts", "NetworkingConfig", "Hostname"):
        body.pop(key, None)
    for key in ("PortBindings", "RestartPolicy", "ShmSize"):
        body["HostConfig"].pop(key, None)
    async with temporary(box, body) as name:
        await box.start(name)
        yield box.shell(name)


async def _linger_warning(box: NodeContainer) -> str | None:
    """What to tell the user if the engine is rootless and ends with their last session."""
    if not _is_beside_engine(box):
        return None
    info = await objects.engine_info(box.engine)
    if "name=rootless" not in (info.get("SecurityOptions") or ()):
        return None
    with contextlib.suppress(CommandError):
        script = node_script("lacks_linger")
        said = await run_script(box.host_runner, box.spec.name, "checking linger", script)
        if user := said.decode(errors="replace"):
            return (
                f"its container engine is rootless, so Ray will stop when {user}'s last session"
                f" there ends; run `sudo loginctl enable-linger {user}` on the host"
            )
    return None


def _is_beside_engine(box: NodeContainer) -> bool:
    """Whether `host_runner` runs on the engine's machine."""
    return box.spec.login is not None or box.engine.is_local


async def _detected(
    box: NodeContainer, options: Mapping[str, Any], notice: Callable[[str], None]
) -> dict[str, Any]:
    """The shared memory and the GPUs that a container gets without asking."""
    settings, podman = box.spec.settings, box.engine.podman_version
    info = await objects.engine_info(box.engine)
    host: dict[str, Any] = {}
    if not settings.disable_shm_size_detection:
        host["ShmSize"] = min(info["MemTotal"] * 33 // 100, _LARGEST_SHM)
    body = {"HostConfig": host}
    if settings.disable_automatic_runtime_detection:
        return body
    if podman is None:
        listed = "nvidia-container-runtime" in json.dumps(info.get("Runtimes"))
        if listed and (not _is_beside_engine(box) or await _host_has_gpus(box)):
            host["Runtime"] = "nvidia"
    elif not gpus.asks_for_gpus(options) and await _host_has_gpus(box):
        if podman < gpus.OLDEST_PODMAN_WITH_CDI:
            notice("the host has GPUs, but only Podman 5.4 or later can pass them on")
        elif await _refusal_of(box, [gpus.ALL_GPUS]):
            notice(f"the host has GPUs, but the container gets none; {gpus.CDI_REMEDY}")
        else:
            return gpus.with_cdi_devices(body, [gpus.ALL_GPUS])
    return body


async def _host_has_gpus(box: NodeContainer) -> bool:
    if not _is_beside_engine(box):
        return False
    return await box.host_runner.execute(["nvidia-smi"], chunks(), discard, discard) == 0


def _cdi_devices(box: NodeContainer, options: Mapping[str, Any]) -> list[str]:
    """The devices that Podman must be asked for by their CDI names; none on Docker."""
    podman = box.engine.podman_version
    if podman is None or not (names := gpus.cdi_devices(options)):
        return []
    gpus.require_cdi(box.spec.name, podman, names)
    return names


async def _refusal_of(box: NodeContainer, devices: Sequence[str]) -> str | None:
    """Why the engine starts no container with these CDI devices; None if it does."""
    try:
        async with probe(box, devices):
            return None
    except EngineRefusal as refusal:
        return refusal.reason


async def _mount_points(box: NodeContainer) -> tuple[str, dict[str, str], list[str]]:
    """The user's home, the path for each volume's target, and the folders to give them.

    The engine makes the missing parents of a mount point as root. That would close
    `~/.cache` to the user once `~/.cache/models` is mounted.
    """
    mounts = box.spec.settings.file_mounts
    folders = [each.rstrip("/") or "/" for each, mount in mounts.items() if mount.tree.is_dir]
    paths = (f".{each[1:]}" if each.startswith("~") else each for each in folders)
    script = f"set -- {shlex.join(paths)}\n{scripts('lasting')}{node_script('mount_parents')}"
    async with probe(box, with_storage=True) as shell:
        output = await shell.script("looking at the mount points", script)
    home, lasting, *parents = output.decode(errors="surrogateescape").split("\0")[:-1]
    filesystem = RemoteFilesystem(box.host_runner, box.spec.name, home)
    targets = {filesystem.resolve(target): target for target in folders}
    results = filesystem.resolve(RESULTS_TARGET)
    if not (lasting or any(map(PurePosixPath(results).is_relative_to, targets))):
        targets[results] = RESULTS_TARGET
    # A folder between two nested mounts lies in the outer volume, which is the user's.
    between = (
        str(parent)
        for path in targets
        for parent in PurePosixPath(path).parents
        if any(map(parent.is_relative_to, targets))
    )
    places = {STATE_TARGET: state_volume_path(box.spec)}
    places |= {target: path for path, target in targets.items()}
    return home, places, list(dict.fromkeys((*parents, *between, *targets)))
