"""The network of a cluster on one engine."""

from __future__ import annotations

import ipaddress
from typing import Any

import attrs

from raycluster_sdk.concurrency import gather
from raycluster_sdk.errors import EngineError
from raycluster_sdk.model.names import Side, digest, slug
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.volume import STATE_TARGET
from raycluster_sdk.node.labels import NODE_LABEL, cluster_labels
from raycluster_sdk.node.volumes import volume_name
from raycluster_sdk.runners.engine.client import Engine, EngineRefusal
from raycluster_sdk.runners.engine.objects import list_containers, list_volumes

_HEAD_LABEL = "raycluster.head"
_ATTEMPTS = 5
_DASHBOARD_PORT = 8265


async def nodes_on(engine: Engine, cluster: str) -> list[str]:
    """The cluster's nodes that have a container or a state volume on the engine."""
    labels = cluster_labels(cluster, counted=True)
    containers, volumes = await gather(
        list_containers(engine, labels), list_volumes(engine, labels)
    )
    nodes = {each["Labels"][NODE_LABEL] for each in containers}
    for each in volumes:
        node = each["Labels"][NODE_LABEL]
        if each["Name"] == volume_name(labels, cluster, node, STATE_TARGET):
            nodes.add(node)
    return sorted(nodes)


@attrs.frozen
class ClusterNetwork:
    """The head has a fixed address in it, so that workers find a replaced head again."""

    engine: Engine
    cluster: str
    internal: bool

    @property
    def name(self) -> str:
        # One for each kind, so that nodes can move from one to the other.
        return f"raycluster-{slug(self.cluster)}-{digest([self.cluster, self.internal], 6)}"

    async def head_address(self, side: Side) -> str | None:
        """None without a network, and empty for one that was left half made."""
        found = await self._inspect()
        return _of_side((found["Labels"] or {}).get(_HEAD_LABEL, ""), side) if found else None

    async def join(self, spec: NodeSpec) -> dict[str, Any]:
        """Make the network unless it exists, and return what puts a node's container on it."""
        head_address = _of_side(await self._ensure(), spec.side)
        body: dict[str, Any] = {
            "Hostname": slug(spec.name),
            "HostConfig": {"NetworkMode": self.name},
        }
        if not spec.is_head:
            return body
        fixed = {"IPAMConfig": {"IPv4Address": head_address}}
        body["NetworkingConfig"] = {"EndpointsConfig": {self.name: fixed}}
        if not self.internal:
            wanted = spec.settings.dashboard_port
            port = f"{wanted if isinstance(wanted, int) else _DASHBOARD_PORT}/tcp"
            body["ExposedPorts"] = {port: {}}
            body["HostConfig"]["PortBindings"] = {port: [{"HostIp": "127.0.0.1", "HostPort": ""}]}
        return body

    async def _ensure(self) -> str:
        """Return the head's address."""
        labels = cluster_labels(self.cluster, counted=True)
        body = {"Name": self.name, "Internal": self.internal, "CheckDuplicate": True}
        refusal = None
        for _ in range(_ATTEMPTS):
            found = await self._inspect()
            if found and _HEAD_LABEL in (found["Labels"] or {}):
                return str(found["Labels"][_HEAD_LABEL])
            # Only a subnet that we name allows a fixed address, but the engine knows a free one.
            if found is None:
                await self._create({**body, "Labels": labels})
                found = await self._inspect()
            subnet = ipaddress.ip_network(found["IPAM"]["Config"][0]["Subnet"])
            await self._delete()
            _, dynamic = subnet.subnets()
            pool = {"Subnet": str(subnet), "Gateway": str(subnet[1]), "IPRange": str(dynamic)}
            fixed = {"IPAM": {"Config": [pool]}, "Labels": {**labels, _HEAD_LABEL: str(subnet[2])}}
            try:
                await self._create(body | fixed)
            except EngineRefusal as error:
                refusal = error
            else:
                return str(subnet[2])
        raise EngineError(f"cannot make the network {self.name}: {refusal}")

    async def exists_of_either_kind(self) -> bool:
        """Whether the cluster has a network, internal or not."""
        return any([await each._inspect() for each in self._both_kinds()])

    async def remove_if_unused(self) -> None:
        """Delete the cluster's network, internal or not, unless a node is left."""
        if not await nodes_on(self.engine, self.cluster):
            for each in self._both_kinds():
                await each._delete()

    def _both_kinds(self) -> list[ClusterNetwork]:
        return [attrs.evolve(self, internal=internal) for internal in (False, True)]

    async def _create(self, body: dict[str, Any]) -> None:
        async with self.engine.api(f"to create the network {self.name}") as docker:
            await docker.networks.create(body)

    async def _delete(self) -> None:
        async with self.engine.api(f"to delete the network {self.name}", missing_ok=True) as docker:
            await (await docker.networks.get(self.name)).delete()

    async def _inspect(self) -> Any:
        async with self.engine.api(f"to inspect {self.name}", missing_ok=True) as docker:
            return await (await docker.networks.get(self.name)).show()
        return None


def _of_side(head_address: str, side: Side) -> str:
    return head_address and str(ipaddress.ip_address(head_address) + (side == "b"))
