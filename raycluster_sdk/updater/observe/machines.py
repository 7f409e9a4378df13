"""Asking what would come of a plan's requests for machines."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from raycluster_sdk.model.lease import Forecast
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.survey import observe


async def with_forecast(provider: Provider, snapshot: Snapshot, names: Sequence[str]) -> Snapshot:
    """A request that could never be met raises `ConfigError`."""
    specs = tuple(snapshot.specs[name] for name in names)
    state = await observe(provider, attrs.evolve(specs[0], acquiring=specs))
    return attrs.evolve(snapshot, forecast=state.forecast or Forecast())
