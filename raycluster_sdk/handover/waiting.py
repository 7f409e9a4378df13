"""Waiting, without the lock, for the side that is to end."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence

from raycluster_sdk.concurrency import Ticks, now
from raycluster_sdk.errors import DisruptionError, RayClusterError, UnreachableError, some
from raycluster_sdk.handover.status import waiting_for
from raycluster_sdk.model.handover import HandoverPhase
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.nodes import observe
from raycluster_sdk.updater.observe.ray import api_of
from raycluster_sdk.updater.operations import Operation

_MOST_NAMED = 5
# Work that has lacked room for so long on a side that will get no more workers is stuck.
_STUCK_S = 60


class MustWait(Exception):
    """The other side of `live` has work or open requests."""

    def __init__(self, live: Snapshot) -> None:
        super().__init__()
        self.live = live


async def wait(operation: Operation, live: Snapshot, give_up: float | None) -> Sequence[str]:
    """Return nothing once it is time for another round, or what is left at the time `give_up`."""
    provider, told, had_room = operation.session.provider, "", now()
    await asyncio.sleep(0.2)
    async for _ in Ticks(0.2, 5):
        try:
            if not (left := await _what_is_left(provider, live)):
                return ()
            if not await _lacks_room(provider, live):
                had_room = now()
        except UnreachableError:
            # The work runs on while a link is down.
            left, had_room = ("an answer from the head",), now()
        except RayClusterError:
            return ()
        if (what := some(left, _MOST_NAMED)) != told:
            told = what
            operation.notice(live, f"the handover waits for {what}")
        if give_up is not None and now() >= give_up:
            break
        if give_up is None and now() - had_room > _STUCK_S:
            raise DisruptionError(
                f"the handover cannot be undone, since the new head has {what}, which waits for"
                " workers that it will not get. Nothing was ended. Stop that work and call again,"
                " go on with the new config, or end it with up(wait_for_idle=1, force=True)"
            )
    return left


async def _what_is_left(provider: Provider, live: Snapshot) -> Sequence[str]:
    """Nothing, too, if anything else has changed that a round must look at."""
    assert live.other is not None
    head, was = live.node(live.layout.head), live.roster
    state = await observe(provider, head.spec, head.state.lease)
    other = await observe(provider, live.other.specs[head.name], head.state.lease)
    if not (was and state.record and state.raylet and other.record and other.head):
        return ()
    roster = state.record.roster
    is_overtaken = other.record.roster.turn > was.turn
    if is_overtaken or (roster.turn, roster.handover) != (was.turn, was.handover):
        return ()
    if other.head.dashboard is None or await _has_lost_a_worker(provider, live):
        return ()
    door = await provider.driver(head).door().state() if live.door else None
    return await waiting_for(provider, live.other, door)


async def _has_lost_a_worker(provider: Provider, live: Snapshot) -> bool:
    assert live.other is not None
    ran = {state.raylet.node_id for state in live.other.states.values() if state.raylet}
    with contextlib.suppress(UnreachableError):
        if api := await api_of(provider, live.other.gcs_node):
            return not ran <= {each.node_id for each in await api.nodes()}
    return False


async def _lacks_room(provider: Provider, live: Snapshot) -> bool:
    """An old head has the workers that it always had. A new one that is given up gets no more."""
    if live.other is None or not (live.handover and live.handover.phase is HandoverPhase.RETURNING):
        return False
    api = await api_of(provider, live.other.gcs_node)
    load = await api.load() if api else None
    in_use = load and any(n for used in load.used.values() for n in used.values())
    return bool(load and (load.pending or load.placement_groups) and not in_use)
