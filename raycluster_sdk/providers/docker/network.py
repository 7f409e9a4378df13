"""The network of a cluster on one engine."""

from __future__ import annotations

import ipaddress
from typing import Any

import attrs

from raycluster_sdk.errors import EngineError
from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.node.container import cluster_labels
from raycluster_sdk.runners.engine.client import Engine, EngineRefusal

_HEAD_LABEL = "raycluster.head"
_ATTEMPTS = 5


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

    async def head_address(self) -> str | None:
        """None without a network, and empty for one that was left half made."""
        found = await self._inspect()
        return (found["Labels"] or {}).get(_HEAD_LABEL, "") if found else None

    async def ensure(self) -> str:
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
                await self.engine.request(
                    "POST", "networks/create", body={**body, "Labels": labels}
                )
                found = await self._inspect()
            subnet = ipaddress.ip_network(found["IPAM"]["Config"][0]["Subnet"])
            await self.engine.request("DELETE", f"networks/{self.name}")
            _, dynamic = subnet.subnets()
            pool = {"Subnet": str(subnet), "Gateway": str(subnet[1]), "IPRange": str(dynamic)}
            fixed = {"IPAM": {"Config": [pool]}, "Labels": {**labels, _HEAD_LABEL: str(subnet[2])}}
            try:
                await self.engine.request("POST", "networks/create", body=body | fixed)
            except EngineRefusal as error:
                refusal = error
            else:
                return str(subnet[2])
        raise EngineError(f"cannot make the network {self.name}: {refusal}")

    async def remove(self) -> None:
        for internal in (False, True):
            name = attrs.evolve(self, internal=internal).name
            await self.engine.request("DELETE", f"networks/{name}", missing_ok=True)

    async def _inspect(self) -> Any:
        return await self.engine.request("GET", f"networks/{self.name}", missing_ok=True)
