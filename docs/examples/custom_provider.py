"""A provider that books each host before using it, and leaves the rest to another provider."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from raycluster_sdk import ClusterConfig, ConflictError, FakeProvider, LocalProvider
from raycluster_sdk.extending import (
    Command,
    Node,
    NodeSpec,
    NodeState,
    Provider,
    RayApi,
    Record,
    Step,
    StepContext,
    Tree,
    Versions,
    VersionSource,
)
from raycluster_sdk.testing import check_provider, script_fake


class BookingProvider:
    def __init__(self, inner: Provider | None = None) -> None:
        self._inner = LocalProvider() if inner is None else inner
        # From host to cluster. Put the calls to your own booking system in its place.
        self.bookings: dict[str, str] = {}

    async def save(self, node: Node, record: Record) -> None:
        # A node gets its record before anything else is changed on it.
        owner = self.bookings.setdefault(node.name, node.spec.cluster)
        if owner != node.spec.cluster:
            raise ConflictError(f"{node.name} is booked by {owner}; choose another host")
        await self._inner.save(node, record)

    async def perform(self, node: Node, step: Step, context: StepContext) -> None:
        await self._inner.perform(node, step, context)
        if step is Step.REMOVE and self.bookings.get(node.name) == node.spec.cluster:
            del self.bookings[node.name]

    async def open(self) -> None:
        await self._inner.open()

    async def close(self) -> None:
        await self._inner.close()

    async def discover(self, config: ClusterConfig) -> Sequence[str]:
        return await self._inner.discover(config)

    async def observe(self, spec: NodeSpec, *, thorough: bool) -> NodeState:
        return await self._inner.observe(spec, thorough=thorough)

    async def versions(self, node: Node, source: VersionSource) -> Versions | None:
        return await self._inner.versions(node, source)

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        await self._inner.hold(spec, holder, acquired)

    async def run(self, node: Node, command: Command) -> int:
        return await self._inner.run(node, command)

    async def upload(self, node: Node, tree: Tree, target: str) -> None:
        await self._inner.upload(node, tree, target)

    async def download(self, node: Node, source: str, target: Path, *, into: bool) -> None:
        await self._inner.download(node, source, target, into=into)

    async def forward(self, node: Node, address: tuple[str, int], port: int) -> tuple[str, int]:
        return await self._inner.forward(node, address, port)

    async def ray_api(self, head: Node) -> RayApi:
        return await self._inner.ray_api(head)


async def main() -> None:
    fake = FakeProvider()
    script_fake(fake)
    hosts = {"type": "fake", "head_ip": "node-a", "worker_ips": ["node-b"]}
    config = ClusterConfig.from_dict({"provider": hosts})
    report = await check_provider(BookingProvider(fake), config, simulated=True)
    print(report)
    report.raise_for_failures()


if __name__ == "__main__":
    asyncio.run(main())
