"""A node's container on one engine."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.config.run_options.merge import merge_bodies
from raycluster_sdk.errors import CommandError, ConfigError, EngineError, UnreachableError
from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Container
from raycluster_sdk.model.volume import Volume
from raycluster_sdk.node.image import image_id
from raycluster_sdk.node.labels import NODE_LABEL, SIDE_LABEL, node_labels, shared_labels
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.volumes import NodeVolumes
from raycluster_sdk.runners.container import ContainerRunner
from raycluster_sdk.runners.engine import objects
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.engine.options import expand_run_options
from raycluster_sdk.runners.protocol import CommandRunner

ENV_LABEL = "raycluster.env"
PROBE_LABEL = "raycluster.probe"
# JSON: the mount target that each of the container's volumes serves.
TARGETS_LABEL = "raycluster.targets"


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
    """Finds, starts and discards a node's container. `new_container.py` makes it.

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
        name = f"{base}-{slug(spec.name)}" if shares_engine else base
        return name + ".b" * (spec.side == "b")

    @property
    def volumes(self) -> NodeVolumes:
        return NodeVolumes(self.spec, self.engine, self.kind)

    def shell(self, container_id: str) -> NodeShell:
        name = self.spec.name
        as_user = ContainerRunner(self.engine, container_id, name)
        return NodeShell(
            self.spec, as_user, ContainerRunner(self.engine, container_id, name, "0:0")
        )

    async def find(self, *, with_files: bool) -> Found:
        """With `with_files`, also tell whether an `--env-file` has changed."""
        named = found = await self._inspect(self.name)
        if not _has_labels(named, node_labels(self.spec)):
            ids = [each["Id"] for each in await self._list() if PROBE_LABEL not in each["Labels"]]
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
            address=next((each["IPAddress"] for each in networks.values()), ""),
            published={
                int(port.partition("/")[0]): int(binding["HostPort"])
                for port, bindings in ports.items()
                for binding in bindings or ()
                if binding["HostIp"] == "127.0.0.1"
            },
            env_files_changed=with_files
            and reads_files
            and found["Config"]["Labels"].get(ENV_LABEL) != env_digest(await self.options()),
        )
        targets = json.loads(found["Config"]["Labels"].get(TARGETS_LABEL, "{}"))
        mounted = tuple(
            Volume(
                name=name,
                engine=self.kind,
                target=targets.get(name),
                path=each["Destination"],
                image=container.image_id,
            )
            for each in found.get("Mounts") or ()
            if (name := each.get("Name"))
        )
        return Found(container, foreign, mounted, found)

    async def has_other_side(self) -> bool:
        """Whether the node's other side has a container."""
        return any(PROBE_LABEL not in each["Labels"] for each in await self._list(own=False))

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

    async def storage(self) -> dict[str, Any]:
        """What binds the shared folder in; nothing if one of the user's own mounts holds it."""
        folder = self.spec.settings.shared_folder
        if folder is None:
            return {}
        host = (await self.options()).get("HostConfig", {})
        targets = [each.get("Target", "") for each in host.get("Mounts") or ()]
        targets += [each.split(":")[":" in each] for each in host.get("Binds") or ()]
        if any(map(PurePosixPath(folder).is_relative_to, filter(None, targets))):
            return {}
        # Unlike `Binds`, this takes any path, and makes no folder where a mount is missing.
        return {"HostConfig": {"Mounts": [{"Type": "bind", "Source": folder, "Target": folder}]}}

    async def start(self, container_id: str, folders: Iterable[str] = (), first: str = "") -> None:
        """Start the container, and give its user our folder and these `folders`.

        `first` is bash that root runs before that.
        """
        found = await self._inspect(container_id)
        paused = bool(found and found["State"].get("Paused"))
        await objects.start_container(self.engine, container_id, paused=paused)
        shell = self.shell(container_id)
        try:
            owner = await shell.owner()
            # A folder may lie in one of the user's own mounts, which need not allow this.
            script = first + "".join(f"chown -h {owner} {shlex.quote(path)}\n" for path in folders)
            # The folder is in a volume, which may have served an image with another user.
            script += node_script("own_state", owner=owner)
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
        ids = [each["Id"] for each in await self._list()]
        await gather(
            *(objects.delete_container(self.engine, x, anonymous_volumes=True) for x in ids)
        )

    async def discard_foreign(self) -> None:
        """Its anonymous volumes stay, since they may hold someone's data."""
        await objects.delete_container(self.engine, self.name, anonymous_volumes=False)

    async def _list(self, *, own: bool = True) -> list[Any]:
        """The node's containers, of its `own` side or of the other."""
        # The nodes of one engine share a listing of the whole cluster.
        listed = await objects.list_containers(self.engine, shared_labels(self.spec))
        return [
            each
            for each in listed
            if each["Labels"].get(NODE_LABEL) == self.spec.name
            if (each["Labels"].get(SIDE_LABEL, "a") == self.spec.side) == own
        ]

    async def _inspect(self, name: str) -> Any:
        found = await objects.inspect_container(self.engine, name)
        # The engine also takes the name for the start of an id.
        return found if found and name in (found["Id"], found["Name"].lstrip("/")) else None


def _has_labels(found: Any, labels: Mapping[str, str]) -> bool:
    return bool(found) and labels.items() <= (found["Config"]["Labels"] or {}).items()


def _is_running(found: Any) -> bool:
    state = found["State"]
    return bool(state["Running"] and not state.get("Paused") and not state.get("Restarting"))


def env_digest(options: Mapping[str, Any]) -> str:
    return digest(options.get("Env", []))
