"""Showing a handover that is under way."""

from __future__ import annotations

from raycluster_sdk.display.text import work_lines
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.handover.work import old_work
from raycluster_sdk.model.door import DoorState
from raycluster_sdk.model.handover import HandoverPhase, HandoverSide, HandoverStatus
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.fields import recorded_image
from raycluster_sdk.updater.decide.serve import had_serve
from raycluster_sdk.updater.decide.snapshot import Snapshot


async def handover_status(provider: Provider, live: Snapshot) -> HandoverStatus | None:
    if live.handover is None:
        return None
    phase, head, door = live.handover.phase, live.layout.head, None
    sides = [each for each in (live, live.other) if each and head in each.states]
    if any(had_serve(each.states[head]) for each in sides):
        door = await provider.driver(sides[0].node(head)).door().state()
    old, new = (live.other, live) if phase is HandoverPhase.MOVING else (live, live.other)
    waits = live.other if phase is not HandoverPhase.STARTING else None
    return HandoverStatus(
        phase=phase,
        old=describe_side(old, door),
        new=describe_side(new, door),
        waiting_for=await waiting_for(provider, waits, door) if waits else (),
    )


async def waiting_for(
    provider: Provider, side: Snapshot, door: DoorState | None
) -> tuple[str, ...]:
    """What keeps a side from giving up its workers, or from ending."""
    try:
        work = await old_work(provider, side)
    except UnreachableError as error:
        return (f"a list of its work ({error.reason})",)
    backends = (x for x in (door.backends if door else ()) if x.side == side.layout.side)
    requests = [open_requests(each.open) for each in backends if each.open and not each.weight]
    return (*work_lines(work.awaited), *requests)


def open_requests(count: int) -> str:
    return f"{count} open request{'s' * (count != 1)}"


def describe_side(side: Snapshot | None, door: DoorState | None) -> HandoverSide:
    weights = {each.side: each.weight for each in door.backends} if door else None
    if side is None or side.layout.head not in side.states:
        return HandoverSide(traffic=None if weights is None else 0)
    head = side.node(side.layout.head)
    record = head.state.record
    return HandoverSide(
        running=side.running_head() is not None,
        workers=tuple(x for x, state in side.states.items() if state.raylet and x != head.name),
        image=recorded_image(head.spec, head.state) or (record.shown("image") if record else None),
        ray_version=record.versions.ray if record and record.versions else None,
        traffic=None if weights is None else weights.get(side.layout.side, 0),
    )
