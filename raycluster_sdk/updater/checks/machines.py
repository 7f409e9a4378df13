"""What `Cluster.check` can say of a node that is yet to get its machine."""

from __future__ import annotations

import attrs

from raycluster_sdk.errors import RayClusterError
from raycluster_sdk.model.check import Finding
from raycluster_sdk.model.lease import Forecast
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.intent import Converge
from raycluster_sdk.updater.decide.select import select
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.machines import with_forecast


async def with_machines_foreseen(provider: Provider, snapshot: Snapshot) -> Snapshot:
    def needs_one(name: str) -> bool:
        state = snapshot.states.get(name)
        return bool(state and state.lease and (state.lacks_machine or state.lease.outdated))

    names = list(filter(needs_one, select(snapshot, Converge()).wanted))
    try:
        return await with_forecast(provider, snapshot, names) if names else snapshot
    except RayClusterError as error:
        return attrs.evolve(snapshot, forecast=Forecast(shortages=dict.fromkeys(names, str(error))))


def machine_finding(snapshot: Snapshot, name: str) -> Finding:
    lease, forecast = snapshot.states[name].lease, snapshot.forecast
    if name in forecast.shortages:
        return Finding(name, False, "machine", forecast.shortages[name])
    if lease and lease.lost:
        return Finding(name, False, "machine", f"{lease.id} is gone: {lease.lost}. Call up()")
    if lease and lease.blocked:
        return Finding(name, False, "machine", f"{lease.id} cannot start: {lease.blocked}")
    if lease and lease.pending:
        return Finding(
            name, True, "machine", f"{lease.id} is pending ({lease.pending})", checked=False
        )
    message = "up() will ask for one, and the other checks need it first."
    return Finding(name, True, "machine", " ".join((message, *forecast.notes)), checked=False)
