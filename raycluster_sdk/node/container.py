"""A node's container and volumes on one engine. Both providers use this."""

from __future__ import annotations

import contextlib
import json
import secrets
from collections.abc import AsyncIterator, Mapping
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
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Container
from raycluster_sdk.node.node_shell import NodeShell, container_folder
from raycluster_sdk.runners.container import ContainerRunner
from raycluster_sdk.runners.engine.client import Engine, EngineRefusal
from raycluster_sdk.runners.engine.options import expand_run_options
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script

NODE_LABEL = "raycluster.node"
_CLUSTER_LABEL = "raycluster.cluster"
_PROVIDER_LABEL = "raycluster.provider"
_ENV_LABEL = "raycluster.env"
_PROBE_LABEL = "raycluster.probe"
_LARGEST_SHM = 200 * 10**9
_PROBE_LIFE_S = 180


def cluster_labels(cluster: str, *, counted: bool) -> dict[str, str]:
    return {_CLUSTER_LABEL: cluster, _PROVIDER_LABEL: "docker" if counted else "local"}


def label_filter(labels: Mapping[str, str]) -> dict[str, Any]:
    return {"filters": {"label": [f"{name}={value}" for name, value in labels.items()]}}


async def list_volumes(engine: Engine, labels: Mapping[str, str]) -> list[Any]:
    reply = await engine.request("GET", "volumes", params=label_filter(labels))
    # Podman takes several label filters as alternatives.
    return [each for each in reply["Volumes"] or () if labels.items() <= each["Labels"].items()]


async def list_containers(engine: Engine, labels: Mapping[str, str]) -> list[Any]:
    params = {"all": "1", **label_filter(labels)}
    return list(await engine.request("GET", "containers/json", params=params))


@attrs.frozen
class NodeContainer:
    """`host_runner` is on the machine whose variables and files the run options mean."""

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
    def labels(self) -> dict[str, str]:
        counted = self.spec.login is None
        return {**cluster_labels(self.spec.cluster, counted=counted), NODE_LABEL: self.spec.name}

    def volume_name(self, target: str) -> str:
        """For a mount's target as the config writes it; the empty one is the node's own folder."""
        spec, suffix = self.spec, digest([self.labels, target], 8)
        return f"raycluster-{slug(spec.cluster)}-{slug(spec.name)}-{suffix}"

    def shell(self, container_id: str) -> NodeShell:
        name = self.spec.name
        as_user = ContainerRunner(self.engine, container_id, name)
        return NodeShell(
            self.spec, as_user, ContainerRunner(self.engine, container_id, name, "0:0")
        )

    async def find(self, *, thorough: bool) -> tuple[Container | None, str | None]:
        """The node's own container, and the name of a stranger's that has the wanted name."""
        named = found = await self._inspect(self.name)
        if not self._has_labels(named, self.labels):
            listed = await list_containers(self.engine, self.labels)
            ids = [each["Id"] for each in listed if _PROBE_LABEL not in each["Labels"]]
            found = await self._inspect(ids[0]) if ids else None
        # Another node of this cluster gives up the name before it is needed.
        ours = {name: value for name, value in self.labels.items() if name != NODE_LABEL}
        foreign = self.name if named and not self._has_labels(named, ours) else None
        if found is None:
            return None, foreign
        reads_files = "--env-file" in " ".join(self.spec.settings.run_options)
        networks = found["NetworkSettings"].get("Networks") or {}
        ports = found["NetworkSettings"].get("Ports") or {}
        container = Container(
            id=found["Id"],
            engine=self.kind,
            image_id="sha256:" + found["Image"].removeprefix("sha256:"),
            running=_is_running(found),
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
        return container, foreign

    async def options(self) -> dict[str, Any]:
        settings = self.spec.settings
        expanded = await expand_run_options(self.host_runner, self.spec.name, settings.run_options)
        options = merge_bodies(expanded, json.loads(json.dumps(settings.engine_options)))
        if self.spec.login is None and options.get("HostConfig", {}).get("NetworkMode"):
            raise ConfigError(
                "docker.run_options: the docker provider puts nodes on a network of its own;"
                " remove --network"
            )
        return options

    async def create(self, networking: Mapping[str, Any]) -> None:
        """Make and start the container. The node's volumes are reused."""
        options = await self.options()
        mounts = [await self._volume(*pair) for pair in (await self._targets()).items()]
        ours = {
            "Labels": {**self.labels, _ENV_LABEL: _env_digest(options)},
            "HostConfig": {"Mounts": mounts},
        }
        body = merge_bodies(self._base(), networking, await self._detected(), options, ours)
        if body["HostConfig"].get("IpcMode") == "host":
            body["HostConfig"].pop("ShmSize", None)
        try:
            made = await self.engine.request(
                "POST", "containers/create", params={"name": self.name}, body=body
            )
        except EngineRefusal as refusal:
            if refusal.status != 409:
                raise
            raise ConflictError(f"{self.spec.name}: {refusal.reason}") from None
        await self.start(made["Id"])

    async def start(self, container_id: str) -> None:
        found = await self._inspect(container_id)
        verb = "unpause" if found and found["State"].get("Paused") else "start"
        await self.engine.request("POST", f"containers/{container_id}/{verb}")
        shell = self.shell(container_id)
        try:
            _, owner = await _home_and_owner(shell)
            await shell.script("preparing the container", f'chown {owner} "$state"', root=True)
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
        listed = await list_containers(self.engine, self.labels)
        await gather(*(self._delete(each["Id"]) for each in listed))

    async def discard_foreign(self) -> None:
        """Its anonymous volumes stay, since they may hold someone's data."""
        path = f"containers/{self.name}"
        await self._delete_quietly(path, {"force": "1"})

    async def delete_volumes(self) -> None:
        for volume in await list_volumes(self.engine, self.labels):
            await self.engine.request("DELETE", f"volumes/{volume['Name']}", missing_ok=True)

    @contextlib.asynccontextmanager
    async def probe(self) -> AsyncIterator[NodeShell]:
        """A short-lived container of the wanted image, cut off from the network."""
        body = merge_bodies(self._base(), await self.options())
        for key in ("ExposedPorts", "NetworkingConfig", "Hostname"):
            body.pop(key, None)
        kept = ("Binds", "Mounts", "Tmpfs", "GroupAdd", "SecurityOpt", "UsernsMode", "VolumesFrom")
        host = {key: value for key, value in body.get("HostConfig", {}).items() if key in kept}
        body |= {
            "Entrypoint": ["sleep"],
            "Cmd": [str(_PROBE_LIFE_S)],
            "HostConfig": {**host, "NetworkMode": "none", "AutoRemove": True},
        }
        async with self._temporary(body) as name:
            await self.engine.request("POST", f"containers/{name}/start")
            yield self.shell(name)

    def window_on_state(self) -> contextlib.AbstractAsyncContextManager[str]:
        """A container that never runs, through which the node's own volume can be read."""
        mount = _mount(self.volume_name(""), container_folder(self.spec))
        return self._temporary({**self._base(), "HostConfig": {"Mounts": [mount]}})

    @contextlib.asynccontextmanager
    async def _temporary(self, body: Mapping[str, Any]) -> AsyncIterator[str]:
        name = f"{self.name}-probe-{secrets.token_hex(4)}"
        body = {**body, "Labels": {**self.labels, _PROBE_LABEL: "1"}}
        try:
            await self.engine.request("POST", "containers/create", params={"name": name}, body=body)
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

    async def _detected(self) -> dict[str, Any]:
        settings = self.spec.settings
        info = await self.engine.request("GET", "info")
        host: dict[str, Any] = {}
        if not settings.disable_shm_size_detection:
            host["ShmSize"] = min(info["MemTotal"] * 33 // 100, _LARGEST_SHM)
        listed = "nvidia-container-runtime" in json.dumps(info.get("Runtimes"))
        if listed and not settings.disable_automatic_runtime_detection:
            with contextlib.suppress(CommandError):
                if self.spec.login or self.engine.is_local:
                    await run_script(
                        self.host_runner, self.spec.name, "looking for GPUs", "nvidia-smi"
                    )
                host["Runtime"] = "nvidia"
        return {"HostConfig": host}

    async def _targets(self) -> dict[str, str]:
        """The path in the container for the state, and for each folder that is mounted."""
        mounts = self.spec.settings.file_mounts
        folders = [target for target, mount in mounts.items() if mount.tree.is_dir]
        home = "/"
        if not all(target.startswith("/") for target in folders):
            async with self.probe() as shell:
                home, _ = await _home_and_owner(shell)
        filesystem = RemoteFilesystem(self.host_runner, self.spec.name, home)
        paths = {filesystem.resolve(target): target.rstrip("/") or "/" for target in folders}
        return {"": container_folder(self.spec), **{key: path for path, key in paths.items()}}

    async def _volume(self, key: str, path: str) -> dict[str, Any]:
        name = self.volume_name(key)
        await self.engine.request(
            "POST", "volumes/create", body={"Name": name, "Labels": self.labels}
        )
        return _mount(name, path)

    async def _inspect(self, name: str) -> Any:
        found = await self.engine.request("GET", f"containers/{name}/json", missing_ok=True)
        # The engine also takes the name for the start of an id.
        return found if found and name in (found["Id"], found["Name"].lstrip("/")) else None

    async def _delete(self, name: str) -> None:
        await self._delete_quietly(f"containers/{name}", {"force": "1", "v": "1"})

    async def _delete_quietly(self, path: str, params: Mapping[str, str]) -> None:
        try:
            await self.engine.request("DELETE", path, params=params, missing_ok=True)
        except EngineRefusal as refusal:
            # It is already being removed.
            if refusal.status != 409:
                raise
            wait = {"condition": "removed"}
            await self.engine.request("POST", f"{path}/wait", params=wait, missing_ok=True)

    @staticmethod
    def _has_labels(found: Any, labels: Mapping[str, str]) -> bool:
        return bool(found) and labels.items() <= (found["Config"]["Labels"] or {}).items()


async def _home_and_owner(shell: NodeShell) -> tuple[str, str]:
    script = 'printf "%s:%s %s" "$UID" "${GROUPS[0]}" "${HOME:-/root}"'
    owner, _, home = (await shell.script("asking for the user", script)).decode().partition(" ")
    return home, owner


def _mount(volume: str, path: str) -> dict[str, Any]:
    return {"Type": "volume", "Source": volume, "Target": path, "VolumeOptions": {"NoCopy": True}}


def _is_running(found: Any) -> bool:
    state = found["State"]
    return bool(state["Running"] and not state.get("Paused") and not state.get("Restarting"))


def _env_digest(options: Mapping[str, Any]) -> str:
    return digest(options.get("Env", []))
