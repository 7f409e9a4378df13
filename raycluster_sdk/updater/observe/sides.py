"""Looking at both sides of a cluster that has two."""

from __future__ import annotations

import attrs

from raycluster_sdk.model.names import Side, other_side
from raycluster_sdk.model.record import Roster
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.intent import Intent
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.sides import live_side, side_of_roster
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.survey import survey


async def survey_side(
    provider: Provider, layout: Layout, intent: Intent, remembered: Roster | None, side: Side | None
) -> Snapshot:
    """One `side`, by default the live one, with the other if that has anything."""
    first = side or side_of_roster(remembered)
    one = await survey(provider, layout.on(first), intent, remembered)
    has_two = any(state.has_other_side for state in one.states.values())
    if not (has_two or (first == "b" and side is None and not one.has_things)):
        return one
    other = await survey(provider, layout.on(other_side(first)), intent, remembered, one)
    if side is None and live_side(one, other) is other:
        return other
    if not other.has_things:
        return one
    # Which of its nodes are wanted depends on those that the other side has.
    return await survey(provider, layout.on(first), intent, remembered, other, earlier=one)


def from_the_other_side(snapshot: Snapshot) -> Snapshot:
    assert snapshot.other is not None
    return attrs.evolve(snapshot.other, other=attrs.evolve(snapshot, other=None))
