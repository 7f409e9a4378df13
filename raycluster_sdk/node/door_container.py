"""The container of the front door, where the head is a container with no host."""

from __future__ import annotations

from typing import Any

import attrs

from raycluster_sdk.errors import ConflictError
from raycluster_sdk.model.door import FrontDoor
from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Container, Node
from raycluster_sdk.node.cluster_network import ClusterNetwork
from raycluster_sdk.node.node_shell import NodeShell, container_folder
from raycluster_sdk.runners.container import ContainerRunner
from raycluster_sdk.runners.engine import objects
from raycluster_sdk.runners.engine.archives import read_file
from raycluster_sdk.runners.engine.client import Engine, EngineRefusal

# A digest of what the container was made for. It has no node's labels, since it is no node.
_LABEL = "raycluster.door"
# Where the door listens in there, and takes commands. bash alone cannot reach a Unix socket.
LISTENS, CONTROL = ("0.0.0.0", 8000), ("127.0.0.1", 8001)
_NOBODY = "65534:65534"


@attrs.frozen
class DoorContainer:
    """It keeps the image that the head had when it was made, of which it only needs bash."""

    spec: NodeSpec
    engine: Engine
    network: ClusterNetwork

    @property
    def name(self) -> str:
        return f"raycluster-{slug(self.spec.cluster)}-{slug(self.spec.name)}"

    @property
    def publishes(self) -> bool:
        return not self.network.internal

    async def find(self) -> Container | None:
        if (found := await self._inspect()) is None:
            return None
        return Container(id=found["Id"], image_id=found["Image"], running=found["State"]["Running"])

    async def shell(self) -> NodeShell | None:
        if (found := await self.find()) is None or not found.running:
            return None
        runner = ContainerRunner(self.engine, found.id, self.spec.name)
        return NodeShell(self.spec, runner, ContainerRunner(self.engine, found.id, "door", "0:0"))

    async def report(self) -> str:
        """What the door has kept of its backends, also while the container is stopped."""
        found, path = await self.find(), f"{container_folder(self.spec)}/services/door/report"
        return ((found and await read_file(self.engine, found.id, path)) or b"").decode()

    async def provide(self, head: Node, wanted: FrontDoor) -> None:
        """Make it run. An engine publishes ports only for a new container."""
        assert head.state.container is not None
        purpose, found = (
            digest([wanted.host, wanted.port, self.network.name]),
            await self._inspect(),
        )
        if found and found["Config"]["Labels"][_LABEL] == purpose:
            container_id = found["Id"]
        else:
            await self.remove()
            body = self._body(head.state.container.image_id, wanted) | {"Labels": {_LABEL: purpose}}
            container_id = await objects.create_container(self.engine, self.name, body)
        policy = {"RestartPolicy": {"Name": "unless-stopped" if wanted.restart else "no"}}
        if not self.engine.podman_version:
            await self.engine.request("POST", f"containers/{container_id}/update", body=policy)
        try:
            await objects.start_container(self.engine, container_id)
        except EngineRefusal as refusal:
            message = f"the front door cannot listen at port {wanted.port}: {refusal.reason}"
            raise ConflictError(message, nodes=[head.name]) from None
        shell = await self.shell()
        assert shell is not None
        script = f'mkdir -p "$state" && chown {_NOBODY} "$state"'
        await shell.script("preparing the door's container", script, root=True)

    async def remove(self) -> None:
        if found := await self._inspect():
            await objects.delete_container(self.engine, found["Id"], anonymous_volumes=True)

    def _body(self, image: str, wanted: FrontDoor) -> dict[str, Any]:
        port, keep = f"{LISTENS[1]}/tcp", f"{container_folder(self.spec)}/services/door/keep"
        host = "127.0.0.1" if wanted.host == "localhost" else wanted.host
        published = {port: [{"HostIp": host, "HostPort": str(wanted.port)}]}
        main = f"trap exit TERM; bash --norc {keep} 2>/dev/null & sleep infinity & wait"
        return {
            "Image": image,
            "User": _NOBODY,
            "WorkingDir": "/",
            "Entrypoint": ["bash", "--norc", "-c", main],
            "Cmd": [],
            "Env": ["HOME=/", "BASH_ENV=", "NVIDIA_VISIBLE_DEVICES=void"],
            "Healthcheck": {"Test": ["NONE"]},
            "ExposedPorts": {port: {}},
            "HostConfig": {
                "NetworkMode": self.network.name,
                "PortBindings": published if self.publishes else {},
            },
        }

    async def _inspect(self) -> Any:
        found = await objects.inspect_container(self.engine, self.name)
        return found if found and _LABEL in (found["Config"]["Labels"] or {}) else None
