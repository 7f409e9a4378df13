"""The order of a plan's actions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from raycluster_sdk.model.plan import WHOLE_GROUP, Action, ActionKind, Gate, Health, Phase, Stage
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.batches import batches, bound_together
from raycluster_sdk.updater.decide.intent import Converge, Intent
from raycluster_sdk.updater.decide.machines import acquiring_stages, preparing_early
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.decide.trial import Trial, trial_stages

_LEAVING = (ActionKind.REMOVE, ActionKind.STOP)


def schedule(
    snapshot: Snapshot, intent: Intent, actions: Sequence[Action], loses_state: bool, trial: Trial
) -> tuple[Stage, ...]:
    actions = [action for action in actions if action.node in snapshot.states]
    head = snapshot.layout.head
    heads = {head, *(name for name, state in snapshot.states.items() if state.head)}
    on_heads = [action for action in actions if action.node in heads]
    on_workers = [action for action in actions if action.node not in heads]
    in_place = preparing_early(actions, head)
    planned = {step for action in actions for step in action.steps}
    starts = Step.START in planned
    opens_door = bool(snapshot.specs[head].settings.front_door) and snapshot.door is None
    preparing = [
        *acquiring_stages(actions),
        *_gates(Phase.PREPARE, Gate.DOOR, needed=Step.SERVE in planned and opens_door),
        _through("prepare", in_place, Step.PULL, Phase.PREPARE),
        _through("build", in_place, Step.BUILD, Phase.PREPARE),
        *_gates(Phase.PREPARE, Gate.HOSTS, Gate.VERSIONS, needed=starts),
        *_gates(Phase.PREPARE, Gate.WORK, needed=Step.STOP in planned),
    ]
    trials = trial_stages(trial, head, {action.node: action for action in actions})
    stages = [
        *trials,
        # A trial shows what the setup installs, and may take minutes.
        *_gates(Phase.TRIAL, Gate.VERSIONS, Gate.WORK, needed=bool(trials)),
        # The launcher's head would bring back its workers.
        _through("take over", on_heads, Step.EVICT),
        _through("take over", on_workers, Step.EVICT),
    ]
    if loses_state:
        stages += [_through("stop", on_workers, Step.STOP), _through("stop", on_heads, Step.STOP)]

    removals = [action for action in actions if action.kind in _LEAVING]
    others = [action for action in actions if action.kind not in _LEAVING]
    taken = {snapshot.states[action.node].identity for action in others} - {""}
    in_the_way = {each.node for each in removals if snapshot.states[each.node].identity in taken}
    removals = [action for action in removals if action.node not in in_the_way]
    stages.append(Stage("make room", tuple(sorted(in_the_way))))

    head_restarts = any(each.node == head and Step.START in each.steps for each in on_heads)
    idle = snapshot.work == ()
    drained = {each.node for each in others if Step.DRAIN in each.steps} - {trial.worker}
    rolling = [action.node for action in others if action.node in drained]
    at_once = [action.node for action in others if action.node not in drained]
    # The batch at which a rollout halted is settled before any other worker is put at risk.
    doubtful = {
        each.node
        for each in others
        if isinstance(intent, Converge) and snapshot.awaits_health(each.node)
    }
    # So is a worker that it had drained, whether or not its Ray has left since.
    begun = {each.node for each in others if snapshot.was_drained(each.node)}
    rolling.sort(key=lambda name: (name not in begun, name not in doubtful))
    # New workers come up before old ones go, so that running work has somewhere to move.
    leave_later = not idle or head_restarts
    leaving = [each.node for each in removals if leave_later and Step.DRAIN in each.steps]
    at_once += [each.node for each in removals if not (leave_later and Step.DRAIN in each.steps)]
    stages.append(Stage("start", tuple(at_once)))
    unsettled = (doubtful and doubtful.isdisjoint(rolling)) or (rolling and begun & set(at_once))
    if snapshot.handover and not head_restarts and any(Step.START in x.steps for x in others):
        stages[-1] = attrs.evolve(stages[-1], health=Health.SETTLED)
    elif (trial.worker or unsettled) and not loses_state:
        stages[-1] = attrs.evolve(stages[-1], health=Health.RESTORED)
    if idle:
        rest = _batch([*rolling[1:], *leaving], Health.RESTORED if rolling[1:] else None)
        stages += [_batch(rolling[:1], Health.RESTORED, "canary"), rest]
    else:
        size = snapshot.layout.config.update.batch_size
        bound = bound_together(snapshot, [*rolling, *leaving])
        changing = batches(rolling, bound, size, first=begun | doubtful)
        along = {name for nodes in changing for name in nodes}
        going = batches([name for name in leaving if name not in along], bound, size)
        for nodes in (*changing, *going):
            health = Health.RESTORED if nodes[0] in along else Health.SETTLED
            is_last = going[-1:] == [nodes]
            label = WHOLE_GROUP if len(nodes) > size else "batch"
            stages.append(_batch(nodes, None if is_last else health, label))
    awaits_health = any(stage.health and stage.nodes for stage in stages)
    in_order = (
        *preparing,
        *_gates(Phase.CHANGE, Gate.REPLICAS, needed=awaits_health),
        *stages,
        *_gates(Phase.CHANGE, Gate.JOINED, needed=starts),
        _through("serve", actions, Step.SERVE, Phase.READY),
        _through("ready", on_heads, Step.ON_READY, Phase.READY),
    )
    return tuple(stage for stage in in_order if stage.nodes or stage.gate)


def schedule_teardown(snapshot: Snapshot, actions: Sequence[Action]) -> tuple[Stage, ...]:
    """Records go last from the hosts that the config names, so a second try finds the rest."""
    layout = snapshot.layout
    actions = [action for action in actions if action.node in snapshot.states]
    names = [action.node for action in actions]
    stages = (
        _through("hooks", actions, Step.PRE_STOP),
        _through("stop", actions, Step.STOP),
        Stage("remove", tuple(name for name in names if not layout.allows(name))),
        Stage("remove", tuple(name for name in names if layout.group_of(name))),
        Stage("remove", tuple(name for name in names if name == layout.head)),
    )
    return tuple(stage for stage in stages if stage.nodes)


def _through(
    name: str, actions: Iterable[Action], step: Step, phase: Phase = Phase.CHANGE
) -> Stage:
    nodes = tuple(action.node for action in actions if step in action.steps)
    return Stage(name, nodes, step, phase=phase)


def _gates(phase: Phase, *gates: Gate, needed: bool) -> list[Stage]:
    return [Stage(f"check {gate}", (), phase=phase, gate=gate) for gate in gates if needed]


def _batch(nodes: Sequence[str], health: Health | None, name: str = "batch") -> Stage:
    return Stage(name, tuple(nodes), rolling=True, health=health)
