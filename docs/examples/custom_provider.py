"""A provider that books each host before using it, by wrapping the drivers of another."""

import asyncio
from typing import Any

from raycluster_sdk import ClusterConfig, ConflictError, FakeProvider, LocalProvider
from raycluster_sdk.extending import Node, NodeDriver, NodeStep, Provider, Record, Step
from raycluster_sdk.testing import check_provider, script_fake


class BookingProvider:
    def __init__(self, inner: Provider | None = None) -> None:
        self._inner = LocalProvider() if inner is None else inner
        # From host to cluster. Put the calls to your own booking system in its place.
        self.bookings: dict[str, str] = {}

    def driver(self, node: Node) -> "BookingDriver":
        return BookingDriver(self._inner.driver(node), node, self.bookings)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class BookingDriver:
    def __init__(self, inner: NodeDriver, node: Node, bookings: dict[str, str]) -> None:
        self._inner, self._bookings = inner, bookings
        self._host, self._cluster = node.name, node.spec.cluster

    async def save(self, record: Record) -> None:
        # A new node gets its record before anything else is changed on it.
        owner = self._bookings.setdefault(self._host, self._cluster)
        if owner != self._cluster:
            raise ConflictError(f"{self._host} is booked by {owner}; choose another host")
        await self._inner.save(record)

    async def perform(self, step: NodeStep[Any], *args: Any, **records: Any) -> Any:
        result = await self._inner.perform(step, *args, **records)
        if step.name is Step.REMOVE and self._bookings.get(self._host) == self._cluster:
            del self._bookings[self._host]
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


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
