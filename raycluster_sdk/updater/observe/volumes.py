"""Measuring volumes. It is slow, and so only done for those that a plan deletes."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import attrs

from raycluster_sdk.concurrency import answering, for_each
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.snapshot import Snapshot


async def with_volume_sizes(
    provider: Provider, snapshot: Snapshot, nodes: Collection[str]
) -> Snapshot:
    """The snapshot with the sizes of these nodes' volumes, where they can be had."""
    states = dict(snapshot.states)

    async def measure(name: str) -> None:
        # A node that fails now will fail in the apply too, and is reported there.
        with contextlib.suppress(Exception):
            async with answering(name, "measuring its volumes"):
                sizes = await provider.driver(snapshot.node(name)).volume_sizes()
            sized = (attrs.evolve(x, size=sizes.get(x.name)) for x in states[name].volumes)
            states[name] = attrs.evolve(states[name], volumes=tuple(sized))

    await for_each(nodes, measure)
    return attrs.evolve(snapshot, states=states)
