"""A node's container on one engine. Both providers use this."""

from __future__ import annotations

import contextlib
import json
import math
import secrets
import shlex
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.config.run_options.merge import merge_bodies
from raycluster_sdk.errors import (
    CommandError,
    ConfigError,
    ConflictError,
    EngineError,
    UnreachableError,
)
from raycluster_sdk.files.courier import Courier
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.model.requests import StepContext, discard
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Container, NodeState
from raycluster_sdk.model.volume import STATE_TARGET, Volume
from raycluster_sdk.node import gpus
from raycluster_sdk.node.image import ensure_image, image_id, inspect_image
from raycluster_sdk.node.labels import NODE_LABEL, node_labels, shared_labels
from raycluster_sdk.node.node_shell import NodeShell, container_folder, node_script
from raycluster_sdk.node.volumes import NodeVolumes
from raycluster_sdk.runners.container import ContainerRunner
from raycluster_sdk.runners.engine import objects
from raycluster_sdk.runners.engine.client import Engine, EngineRefusal
from raycluster_sdk.runners.engine.options import expand_run_options
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script
from raycluster_sdk.runners.streams import chunks

_ENV_LABEL = "raycluster.env"
_PROBE_LABEL = "raycluster.probe"
# JSON: the mount target that each of the container's volumes serves.
_TARGETS_LABEL = "raycluster.targets"
_LARGEST_SHM = 200 * 10**9
_PROBE_LIFETIME_S = 180
# The host settings that a probe takes over: those that decide what it sees, and may start with.
_PROBED = (
    "Binds",
    "Mounts",
    "Tmpfs",
    "VolumesFrom",
    "GroupAdd",
    "SecurityOpt",
    "UsernsMode",
    "Ulimits",
)
_NETWORK = ("NetworkMode", "Dns", "DnsOptions", "DnsSearch", "ExtraHosts")


@attrs.frozen
class Found:
    """What an engine has for a node.

    Attributes:
        container: The node's own container.
        foreign: The name that the node wants, if someone else's container has it.
        mounted: The volumes of the node's container.
        details: The engine's own description of the node's container.
    """

    container: Container | None
    foreign: str | None
    mounted: tuple[Volume, ...] = ()
    details: Any = attrs.field(default=None, repr=False)


@attrs.frozen
class NodeContainer:
    """Finds, makes and discards a node's container.

    Attributes:
        kind: `docker` or `podman`.
        host_runner: Runs on the node's host; for the docker provider, on the calling machine.
    """

    spec: NodeSpec
    engine: Engine
    kind: str
    host_runner: CommandRunner

    @property
    def name(self) -> str:
        spec = self.spec
        base = spec.settings.container_name or f"raycluster-{slug(spec.cluster)}"
        shares_engine = spec.login is None or (spec.login.direct and not spec.is_head)
        return f"{base}-{slug(spec.name)}" if shares_engine else base

    @property
    def volumes(self) -> NodeVolumes:
        return NodeVolumes(self.spec, self.engine, self.kind)

    def shell(self, container_id: str) -> NodeShell:
        name = self.spec.name
        as_user = ContainerRunner(self.engine, container_id, name)
        return NodeShell(
            self.spec, as_user, ContainerRunner(self.engine, container_id, name, "0:0")
        )

    async def find(self, *, thorough: bool) -> Found:
        """With `thorough`, also tell whether an `--env-file` has changed."""
        named = found = await self._inspect(self.name)
        if not _has_labels(named, node_labels(self.spec)):
            ids = [each["Id"] for each in await self._list() if _PROBE_LABEL not in each["Labels"]]
            found = await self._inspect(ids[0]) if ids else None
        # Another node of this cluster gives up the name before it is needed.
        foreign = self.name if named and not _has_labels(named, shared_labels(self.spec)) else None
        if found is None:
            return Found(None, foreign)
        reads_files = "--env-file" in " ".join(self.spec.settings.run_options)
        networks = found["NetworkSettings"].get("Networks") or {}
        ports = found["NetworkSettings"].get("Ports") or {}
        container = Container(
            id=found["Id"],
            engine=self.kind,
            image_id=image_id(found),
            image=found["Config"]["Image"],
            running=_is_running(found),
            offers_trial=True,
            address=next((each["IPAddress"] for each in networks.values()), ""),
            published={
                int(port.partition("/")[0]): int(binding["HostPort"])
                for port, bindings in ports.items()
                for binding in bindings or ()
                if binding["HostIp"] == "127.0.0.1"
            },
            env_files_changed=thorough
            and reads_files
            and found["Config"]["Labels"].get(_ENV_LABEL) != _env_digest(await self.options()),
        )
        targets = json.loads(found["Config"]["Labels"].get(_TARGETS_LABEL, "{}"))
        mounted = tuple(
            Volume(name=name, engine=self.kind, target=targets.get(name), path=each["Destination"])
            for each in found.get("Mounts") or ()
            if (name := each.get("Name"))
        )
        return Found(container, foreign, mounted, found)

    async def other_nodes(self) -> list[str]:
        """The other nodes of a cluster of this name that have something on the engine."""
        labels = shared_labels(self.spec)
        found = await gather(
            objects.list_containers(self.engine, labels), objects.list_volumes(self.engine, labels)
        )
        names = {each["Labels"].get(NODE_LABEL) for things in found for each in things}
        return sorted(names - {None, self.spec.name})

    async def options(self) -> dict[str, Any]:
        """The run options and engine options, as the body of a create request."""
        settings = self.spec.settings
        host = self.host_runner if self.spec.login else None
        expanded = await expand_run_options(host, self.spec.name, settings.run_options)
        options = merge_bodies(expanded, json.loads(json.dumps(settings.engine_options)))
        if self.spec.login is None and options.get("HostConfig", {}).get("NetworkMode"):
            raise ConfigError(
                "docker.run_options: the docker provider puts nodes on a network of its own;"
                " remove --network"
            )
        return options

    async def prepare(self, context: StepContext, courier: Courier | None = None) -> None:
        """Get the image, and raise what can be known while the old container still runs."""
        devices = self._cdi_devices(await self.options())
        await ensure_image(self.engine, self.spec, context.progress, courier)
        if devices and (reason := await self._refusal_of(devices)):
            raise EngineError(
                f"{self.spec.name}: Podman cannot give a container {', '.join(devices)} ({reason})."
                f" For NVIDIA's GPUs, {gpus.CDI_REMEDY}"
            )
        if warning := await self.linger_warning():
            context.notice(warning)

    async def linger_warning(self) -> str | None:
        """What to tell the user if the engine is rootless and ends with their last session."""
        if not self._is_beside_engine:
            return None
        info = await objects.engine_info(self.engine)
        if "name=rootless" not in (info.get("SecurityOptions") or ()):
            return None
        with contextlib.suppress(CommandError):
            script = node_script("lacks_linger")
            said = await run_script(self.host_runner, self.spec.name, "checking linger", script)
            if user := said.decode(errors="replace"):
                return (
                    f"its container engine is rootless, so Ray will stop when {user}'s last session"
                    f" there ends; run `sudo loginctl enable-linger {user}` on the host"
                )
        return None

    async def create(
        self,
        networking: Mapping[str, Any],
        state: NodeState,
        notice: Callable[[str], None],
    ) -> None:
        """Make and start the container, with the volumes that the node already has."""
        options = await self.options()
        home, paths, folders = await self._mount_points()
        volumes = await self.volumes.provide(state, paths, home)
        labels = {
            **node_labels(self.spec),
            _ENV_LABEL: _env_digest(options),
            _TARGETS_LABEL: json.dumps({volume.name: volume.target for volume in volumes}),
        }
        ours = {"Labels": labels, "HostConfig": {"Mounts": list(map(_mount, volumes))}}
        if devices := self._cdi_devices(options):
            options = gpus.with_cdi_devices(options, devices)
        detected = await self._detected(options, notice)
        body = merge_bodies(self._base(), networking, detected, options, ours)
        if body["HostConfig"].get("IpcMode") == "host":
            body["HostConfig"].pop("ShmSize", None)
        try:
            container_id = await objects.create_container(self.engine, self.name, body)
        except EngineRefusal as refusal:
            if refusal.status != 409:
                raise
            raise ConflictError(f"{self.spec.name}: {refusal.reason}") from None
        await self.start(container_id, folders)

    async def start(self, container_id: str, folders: Iterable[str] = ()) -> None:
        """Start the container, and give its user our folder and these `folders`."""
        found = await self._inspect(container_id)
        paused = bool(found and found["State"].get("Paused"))
        await objects.start_container(self.engine, container_id, paused=paused)
        shell = self.shell(container_id)
        try:
            asking = 'printf %s:%s "$UID" "${GROUPS[0]}"'
            owner = (await shell.script("asking for the user", asking)).decode()
            # A folder may lie in one of the user's own mounts, which need not allow this.
            script = "".join(f"chown -h {owner} {shlex.quote(path)}\n" for path in folders)
            # The folder is in a volume, which may have served an image with another user.
            script += f'chown -R {owner} "$state"'
            await shell.script("preparing the container", 'mkdir -p "$state"\n' + script, root=True)
        except (EngineError, UnreachableError, CommandError):
            found = await self._inspect(container_id)
            if found is None or _is_running(found):
                raise
            raise EngineError(
                f"{self.spec.name}: the container of {self.spec.settings.image} ended at once with"
                f" status {found['State']['ExitCode']}. Its entrypoint must run the `bash` that it"
                f" is given; see `{self.kind} logs {self.name}`"
            ) from None

    async def discard(self) -> None:
        """Delete the node's container, and any probe that was left behind."""
        await gather(*(self._delete(each["Id"]) for each in await self._list()))

    async def discard_foreign(self) -> None:
        """Its anonymous volumes stay, since they may hold someone's data."""
        await objects.delete_container(self.engine, self.name, anonymous_volumes=False)

    @contextlib.asynccontextmanager
    async def probe(self, devices: Sequence[str] = ()) -> AsyncIterator[NodeShell]:
        """A short-lived container of the wanted image, without a network or our volumes."""
        body = await self._idle({}, _PROBED, _PROBE_LIFETIME_S)
        body["HostConfig"]["NetworkMode"] = "none"
        if devices:
            body = gpus.with_cdi_devices(body, devices)
        async with self._temporary(body) as name:
            await objects.start_container(self.engine, name)
            yield self.shell(name)

    @contextlib.asynccontextmanager
    async def trial(self, networking: Mapping[str, Any]) -> AsyncIterator[NodeShell]:
        """A throwaway container like the wanted one, without its volumes, name and ports."""
        options = await self.options()
        if devices := self._cdi_devices(options):
            options = gpus.with_cdi_devices(options, devices)
        detected = await self._detected(options, lambda _: None)
        body = merge_bodies(self._base(), networking, detected, options)
        for key in ("ExposedPorts", "NetworkingConfig", "Hostname"):
            body.pop(key, None)
        for key in ("PortBindings", "RestartPolicy", "ShmSize"):
            body["HostConfig"].pop(key, None)
        async with self._temporary(body) as name:
            await self.start(name)
            yield self.shell(name)

    @contextlib.asynccontextmanager
    async def builder(
        self, networking: Mapping[str, Any], state: NodeState
    ) -> AsyncIterator[tuple[NodeShell, str]]:
        """Like `probe`, but with the node's network and state volume. Also gives the image's id."""
        found = await inspect_image(self.engine, self.spec)
        # The name of a running container's image may be gone.
        image = found["Id"] if found else state.container and state.container.image_id
        place = {STATE_TARGET: container_folder(self.spec)}
        volumes = await self.volumes.provide(state, place, "/")
        seconds = math.ceil(self.spec.config.update.command_timeout_s)
        body = await self._idle(networking, _PROBED + _NETWORK, seconds)
        body["Image"] = image or body["Image"]
        body = merge_bodies(body, {"HostConfig": {"Mounts": list(map(_mount, volumes))}})
        async with self._temporary(body) as name:
            await objects.start_container(self.engine, name)
            yield self.shell(name), body["Image"]

    async def _idle(
        self, networking: Mapping[str, Any], kept: Sequence[str], seconds: int
    ) -> dict[str, Any]:
        """The body of a container that only waits, with the `kept` of the node's host settings."""
        body = merge_bodies(self._base(), networking, await self.options())
        for key in ("ExposedPorts", "NetworkingConfig", "Hostname"):
            body.pop(key, None)
        host = {key: value for key, value in body.get("HostConfig", {}).items() if key in kept}
        waiting = {"Entrypoint": ["sleep"], "Cmd": [str(seconds)]}
        return body | waiting | {"HostConfig": {**host, "AutoRemove": True}}

    def state_reader(self) -> contextlib.AbstractAsyncContextManager[str]:
        """A container that never runs, through which the node's state volume can be read."""
        volume = Volume(name=self.volumes.name_for(STATE_TARGET), path=container_folder(self.spec))
        return self._temporary({**self._base(), "HostConfig": {"Mounts": [_mount(volume)]}})

    @property
    def _is_beside_engine(self) -> bool:
        """Whether `host_runner` runs on the engine's machine."""
        return self.spec.login is not None or self.engine.is_local

    @contextlib.asynccontextmanager
    async def _temporary(self, body: Mapping[str, Any]) -> AsyncIterator[str]:
        name = f"{self.name}-probe-{secrets.token_hex(4)}"
        body = {**body, "Labels": {**node_labels(self.spec), _PROBE_LABEL: "1"}}
        try:
            await objects.create_container(self.engine, name, body)
            yield name
        finally:
            await self._delete(name)

    def _base(self) -> dict[str, Any]:
        # As under Ray's launcher: the image's entrypoint runs a bash that waits on its terminal.
        return {
            "Image": self.spec.image_id or self.spec.settings.image,
            "Cmd": ["bash"],
            "Tty": True,
            "OpenStdin": True,
            "Env": ["LC_ALL=C.UTF-8", "LANG=C.UTF-8"],
        }

    async def _detected(
        self, options: Mapping[str, Any], notice: Callable[[str], None]
    ) -> dict[str, Any]:
        """The shared memory and the GPUs that a container gets without asking."""
        settings, podman = self.spec.settings, self.engine.podman_version
        info = await objects.engine_info(self.engine)
        host: dict[str, Any] = {}
        if not settings.disable_shm_size_detection:
            host["ShmSize"] = min(info["MemTotal"] * 33 // 100, _LARGEST_SHM)
        body = {"HostConfig": host}
        if settings.disable_automatic_runtime_detection:
            return body
        if podman is None:
            listed = "nvidia-container-runtime" in json.dumps(info.get("Runtimes"))
            if listed and (not self._is_beside_engine or await self._host_has_gpus()):
                host["Runtime"] = "nvidia"
        elif not gpus.asks_for_gpus(options) and await self._host_has_gpus():
            if podman < gpus.OLDEST_PODMAN_WITH_CDI:
                notice("the host has GPUs, but only Podman 5.4 or later can pass them on")
            elif await self._refusal_of([gpus.ALL_GPUS]):
                notice(f"the host has GPUs, but the container gets none; {gpus.CDI_REMEDY}")
            else:
                return gpus.with_cdi_devices(body, [gpus.ALL_GPUS])
        return body

    async def _host_has_gpus(self) -> bool:
        if not self._is_beside_engine:
            return False
        return await self.host_runner.execute(["nvidia-smi"], chunks(), discard, discard) == 0

    def _cdi_devices(self, options: Mapping[str, Any]) -> list[str]:
        """The devices that Podman must be asked for by their CDI names; none on Docker."""
        podman = self.engine.podman_version
        if podman is None or not (names := gpus.cdi_devices(options)):
            return []
        gpus.require_cdi(self.spec.name, podman, names)
        return names

    async def _refusal_of(self, devices: Sequence[str]) -> str | None:
        """Why the engine starts no container with these CDI devices; None if it does."""
        try:
            async with self.probe(devices):
                return None
        except EngineRefusal as refusal:
            return refusal.reason

    async def _mount_points(self) -> tuple[str, dict[str, str], list[str]]:
        """The user's home, the path for each volume's target, and the folders to give them.

        The engine makes the missing parents of a mount point as root. That would close
        `~/.cache` to the user once `~/.cache/models` is mounted.
        """
        mounts = self.spec.settings.file_mounts
        folders = [each.rstrip("/") or "/" for each, mount in mounts.items() if mount.tree.is_dir]
        home, parents = "/", list[str]()
        if folders:
            paths = (f".{each[1:]}" if each.startswith("~") else each for each in folders)
            script = f"set -- {shlex.join(paths)}\n{node_script('mount_parents')}"
            async with self.probe() as shell:
                output = await shell.script("looking at the mount points", script)
            home, *parents = output.decode(errors="surrogateescape").split("\0")[:-1]
        filesystem = RemoteFilesystem(self.host_runner, self.spec.name, home)
        targets = {filesystem.resolve(target): target for target in folders}
        # A folder between two nested mounts lies in the outer volume, which is the user's.
        between = (
            str(parent)
            for path in targets
            for parent in PurePosixPath(path).parents
            if any(map(parent.is_relative_to, targets))
        )
        places = {STATE_TARGET: container_folder(self.spec)}
        places |= {target: path for path, target in targets.items()}
        return home, places, list(dict.fromkeys((*parents, *between, *targets)))

    async def _list(self) -> list[Any]:
        # The nodes of one engine share a listing of the whole cluster.
        listed = await objects.list_containers(self.engine, shared_labels(self.spec))
        return [each for each in listed if each["Labels"].get(NODE_LABEL) == self.spec.name]

    async def _inspect(self, name: str) -> Any:
        found = await objects.inspect_container(self.engine, name)
        # The engine also takes the name for the start of an id.
        return found if found and name in (found["Id"], found["Name"].lstrip("/")) else None

    async def _delete(self, name: str) -> None:
        await objects.delete_container(self.engine, name, anonymous_volumes=True)


def _has_labels(found: Any, labels: Mapping[str, str]) -> bool:
    return bool(found) and labels.items() <= (found["Config"]["Labels"] or {}).items()


def _mount(volume: Volume) -> dict[str, Any]:
    place = {"Source": volume.name, "Target": volume.path}
    return {"Type": "volume", **place, "VolumeOptions": {"NoCopy": True}}


def _is_running(found: Any) -> bool:
    state = found["State"]
    return bool(state["Running"] and not state.get("Paused") and not state.get("Restarting"))


def _env_digest(options: Mapping[str, Any]) -> str:
    return digest(options.get("Env", []))
