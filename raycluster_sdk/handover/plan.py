"""The plan of a handover: that of the change in place, with what a second head makes of it."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from raycluster_sdk.display.text import work_lines
from raycluster_sdk.errors import ConfigError, UnreachableError, some
from raycluster_sdk.handover.capacity import deployments_of, fits_twice
from raycluster_sdk.handover.status import describe_side, handover_status, waiting_for
from raycluster_sdk.handover.traffic import rooms_of
from raycluster_sdk.handover.work import OldWork, old_work
from raycluster_sdk.model.handover import HandoverPhase, HandoverSide, HandoverStatus
from raycluster_sdk.model.names import other_side
from raycluster_sdk.model.network import WORKER_PORT_FLAGS
from raycluster_sdk.model.plan import (
    Action,
    ActionKind,
    Change,
    Conflict,
    Origin,
    Phase,
    Plan,
    Stage,
)
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.fields import is_recorded
from raycluster_sdk.updater.decide.ports import PortChooser
from raycluster_sdk.updater.decide.sides import hands_over, is_set_up_for, leftovers
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.operations import Operation

_UNDONE = "The handover under way is undone first, once the new head's jobs have ended."
_IN_PLACE = "Use `update: {strategy: in_place}` for this change"


async def plan_of(operation: Operation, diff: Diff) -> Plan:
    """The plan as the caller sees it, which is the diff's own unless a handover is involved."""
    live, provider = diff.snapshot, operation.session.provider
    phase = live.handover and live.handover.phase
    if phase in (None, HandoverPhase.STARTING) and hands_over(diff):
        return _beginning(diff, await old_work(provider, live))
    if (status := await handover_status(provider, live)) is None:
        names = sorted(leftovers(diff))
        note = [f"What an earlier handover has left on {some(names)} is removed."] * bool(names)
        return attrs.evolve(diff.plan, notes=(*diff.plan.notes, *note)) if note else diff.plan
    plan = attrs.evolve(diff.plan, handover=status)
    if phase is HandoverPhase.STARTING:
        return attrs.evolve(plan, notes=(*plan.notes, _UNDONE))
    if live.other is None or is_set_up_for(diff):
        return await _ending(provider, _with_moves(plan, diff, "the live head"), live.other)
    other = await operation.on(live.other.layout.side).diff(diff.intent)
    if other.snapshot.running_head() and is_set_up_for(other):
        # Its files differ only for as long as the sides share them.
        actions = tuple(x for x in other.plan.actions if x.node != live.layout.head)
        plan = Plan(
            cluster=plan.cluster,
            actions=actions,
            basis=plan.basis,
            handover=attrs.evolve(status, waiting_for=await waiting_for(provider, live, None)),
            notes=("The handover is reversed.",),
            origin=Origin(plan.config),
        )
        return await _ending(provider, _with_moves(plan, other, "the other head"), live)
    # The side from before the handover is what the config is then applied to.
    stays, ends = (other, live) if phase is HandoverPhase.MOVING else (diff, live.other)
    plan = (
        _beginning(stays, await old_work(provider, stays.snapshot))
        if hands_over(stays)
        else stays.plan
    )
    plan = attrs.evolve(plan, basis=diff.plan.basis, handover=status, notes=(*plan.notes, _UNDONE))
    return await _ending(provider, plan, ends)


def _with_moves(plan: Plan, diff: Diff, head: str) -> Plan:
    moves = (_move(name, head) for name in diff.selection.elsewhere)
    return attrs.evolve(plan, actions=(*plan.actions, *moves))


async def _ending(provider: Provider, plan: Plan, side: Snapshot | None) -> Plan:
    """Add what goes with the side that ends."""
    try:
        lost = (await old_work(provider, side)).unmovable if side else ()
    except UnreachableError as error:
        return attrs.evolve(plan, work_unknown=error.reason)
    return attrs.evolve(
        plan, at_risk=(*plan.at_risk, *lost), killed_jobs=(*plan.killed_jobs, *lost)
    )


def _beginning(diff: Diff, work: OldWork) -> Plan:
    live, plan = diff.snapshot, diff.plan
    head, settings = live.layout.head, live.specs[live.layout.head].settings
    changing = {each.node for each in plan.actions}
    moving = [name for name in diff.selection.wanted[1:] if live.is_running(name)]
    size = live.layout.config.update.batch_size
    stages = (
        *(each for each in plan.stages if each.phase is Phase.PREPARE),
        Stage("new head", (head, *(x for x in diff.selection.wanted[1:] if x not in moving))),
        *(Stage("move", tuple(moving[i : i + size])) for i in range(0, len(moving), size)),
        Stage("old head", (head,), Step.RETIRE),
    )
    # A side that has yet to get its workers back is judged when it has them.
    pausing = () if live.elsewhere else tuple(_pausing(diff, work))
    return attrs.evolve(
        plan,
        actions=(
            *(attrs.evolve(each, ports={}) for each in plan.actions),
            *(_move(name, "the new head") for name in moving if name not in changing),
        ),
        stages=stages,
        loses_state=False,
        at_risk=(*work.unmovable, *pausing),
        killed_jobs=(*work.unmovable, *pausing),
        conflicts=(*plan.conflicts, *(Conflict(head, why, False) for why in _refusals(diff))),
        notes=(*plan.notes, *_notes(diff, work, pausing)),
        handover=HandoverStatus(
            phase=HandoverPhase.PLANNED,
            old=describe_side(live, live.door),
            new=HandoverSide(image=settings.image),
            waiting_for=tuple(work_lines(work.awaited)),
        ),
    )


def _move(name: str, head: str) -> Action:
    return Action(ActionKind.RESTART, name, (Change(f"moves to {head}", None, None),))


def _pausing(diff: Diff, work: OldWork) -> Iterator[Work]:
    """The applications that would have no replica for a while."""
    live, head = diff.snapshot, diff.snapshot.layout.head
    if not (work.moving and live.door and live.specs[head].settings.front_door):
        return
    rooms = rooms_of(live)
    workers = [room for name, room in rooms.items() if name != head]
    count = sum(not live.is_running(name) for name in diff.selection.wanted[1:])
    count += len(diff.selection.idle) + len(live.spare_machines)
    # Nothing is known of a spare machine yet, so it is taken for one like the others.
    spare = (workers or [rooms[head]])[:1] * count
    if not fits_twice(deployments_of(work.moving), head, rooms, spare):
        yield from (Work("application", x.name, x.name, application=x.name) for x in work.moving)


def _refusals(diff: Diff) -> Iterator[str]:
    live, head = diff.snapshot, diff.snapshot.layout.head
    node = live.node(head)
    settings, record = node.spec.settings, node.state.record
    assert record is not None
    if not node.state.applied:
        yield (
            "the cluster has not kept its config, without which a handover could not be undone."
            " Call up() once with the config that it runs with; that restarts nothing"
        )
    namespace = "RAY_external_storage_namespace"
    if settings.uses_redis and (
        namespace not in settings.env
        or is_recorded(record, node.spec.cluster, "env", [namespace, settings.env[namespace]])
    ):
        yield f"two heads would share Ray's state in Redis. Give the new one another {namespace}"
    if not node.has_host:
        return
    if any(live.specs[name].settings.start_commands for name in diff.selection.wanted):
        yield (
            "a handover needs the generated start command. Your own may run `ray stop`, which ends"
            f" both heads, and names the ports of one. {_IN_PLACE}"
        )
    if any(flag in settings.start_params for flag in WORKER_PORT_FLAGS):
        yield "two heads would share the worker ports. Set ray.port_range in place of those flags"
    if (settings.serve_proxy.get("grpc_options") or {}).get("grpc_servicer_functions"):
        yield f"two heads would share Serve's gRPC port, which is not behind the door. {_IN_PLACE}"
    try:
        PortChooser(_new_side(live)).ports(head)
    except ConfigError:
        yield (
            "too few ports are free for a second head. Widen ray.port_range, so that it has at"
            " least 30 ports which the running head was not given"
        )


def _new_side(live: Snapshot) -> Snapshot:
    """Enough of the side that does not exist yet to choose its ports."""
    layout = live.layout.on(other_side(live.layout.side))
    states = {
        name: NodeState(machine=x.machine, busy_ports=x.busy_ports, home=x.home, lease=x.lease)
        for name, x in live.states.items()
    }
    return Snapshot(layout=layout, specs=live.specs, states=states, other=live)


def _notes(diff: Diff, work: OldWork, pausing: tuple[Work, ...]) -> Iterator[str]:
    live, head = diff.snapshot, diff.snapshot.layout.head
    action = next(each for each in diff.plan.actions if each.node == head)
    if pausing:
        yield (
            f"One replica of each deployment of {some([x.id for x in pausing])} does not fit twice,"
            " so requests wait while the replicas move."
        )
    if any(each.field.startswith("file_mounts") for each in action.reasons):
        yield (
            f"The two sides share the mounted files, so old work on {head} sees the new ones."
            " Workers keep theirs until they move, unless they share that folder."
        )
    reruns = Step.SETUP in action.steps and not live.specs[head].settings.image
    if reruns or (Step.INITIALIZE in action.steps and live.node(head).has_host):
        yield f"Commands run on the host of {head}, so old work there sees what they change."
    if rooms_of(live).get(head, {}).get("GPU"):
        yield "The new head's GPUs take no work until the old head has stopped."
