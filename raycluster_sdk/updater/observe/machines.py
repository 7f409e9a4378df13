"""Asking what would come of a plan's requests for machines."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from raycluster_sdk.concurrency import answering
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.select import further_names
from raycluster_sdk.updater.decide.snapshot import Snapshot


async def with_forecast(provider: Provider, snapshot: Snapshot, names: Sequence[str]) -> Snapshot:
    """A request that could never be met raises `ConfigError`."""
    async with answering(names[0], "asking about free machines"):
        forecast = await provider.forecast([snapshot.specs[name] for name in names])
    return attrs.evolve(snapshot, forecast=forecast)


async def with_spare_machines(
    provider: Provider, snapshot: Snapshot, workers: Sequence[str]
) -> Snapshot:
    """Only a pool has machines that stand free. Any other source would make or bill them."""
    if snapshot.layout.config.provider.type != "pool" or not workers:
        return snapshot
    names = further_names(snapshot, workers)
    async with answering(names[0], "asking about free machines"):
        forecast = await provider.forecast(list(map(snapshot.layout.spec, names)))
    spare = tuple(name for name in names if name not in forecast.shortages)
    return attrs.evolve(snapshot, spare_machines=spare)
