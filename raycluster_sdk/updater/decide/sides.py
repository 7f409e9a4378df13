"""A cluster's two sides: which is live, and what one needs to know of the other.

Each side is an ordinary cluster with a roster of its own. A node runs for one side at a time, but
for the head, which runs for both during a handover.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.model.names import Side
from raycluster_sdk.model.plan import Action, Gate, Phase
from raycluster_sdk.model.record import Roster
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.intent import Converge, Teardown
from raycluster_sdk.updater.decide.needs import Needs
from raycluster_sdk.updater.decide.steps import WHEN_READY

if TYPE_CHECKING:
    from raycluster_sdk.updater.decide.diff import Diff
    from raycluster_sdk.updater.decide.snapshot import Snapshot


def side_of_roster(roster: Roster | None) -> Side:
    return "b" if roster and roster.turn % 2 else "a"


def inherited(roster: Roster | None) -> Roster | None:
    """The roster that a new side begins with, from that of the other side."""
    return roster and attrs.evolve(roster, turn=roster.turn - 1, former_heads=())


def live_side(one: Snapshot, other: Snapshot) -> Snapshot:
    """The later turn wins. What a `down` could not reach has another id, and no say."""
    same = one.roster and other.roster and one.roster.cluster_id == other.roster.cluster_id

    def rank(side: Snapshot) -> tuple[object, ...]:
        head = side.states.get(side.layout.head)
        return (
            side.has_things,
            side.roster.turn if same and side.roster else 0,
            side.gcs_node is not None,
            bool(head and head.record),
            side.layout.side == "a",
        )

    return max(one, other, key=rank)


def restarts_head(diff: Diff) -> bool:
    """Whether the plan stops a head that works, to start it again on the same machine."""
    snapshot, head = diff.snapshot, diff.snapshot.layout.head
    steps = {step for each in diff.plan.actions if each.node == head for step in each.steps}
    running = snapshot.running_head()
    works = running is not None and running.name == head and snapshot.work is not None
    return works and {Step.STOP, Step.START} <= steps and Step.ACQUIRE not in steps


def hands_over(diff: Diff) -> bool:
    """Whether the change is to be made with a second head."""
    snapshot = diff.snapshot
    if (
        not isinstance(diff.intent, Converge)
        or snapshot.layout.config.update.strategy != "handover"
    ):
        return False
    # A head that keeps Ray's state may come back with nothing lost.
    loses = diff.starts_new_epoch or diff.plan.killed_jobs or snapshot.door
    return bool(loses) and restarts_head(diff) and not snapshot.why_down


def is_set_up_for(diff: Diff) -> bool:
    """Whether the side's head was started for the config, whatever has happened to it since."""
    snapshot, head = diff.snapshot, diff.snapshot.layout.head
    if head not in snapshot.states or head not in diff.fields:
        return False
    # The mounted files are shared, and may be the other side's just now.
    state = snapshot.states[head]
    container = state.container and attrs.evolve(state.container, running=True, broken=False)
    record = state.record and attrs.evolve(state.record, pending=())
    state = attrs.evolve(
        state, mounts=None, container=container, record=record, has_python_env=True
    )
    needs = Needs(snapshot.specs[head], state, diff.fields[head], diff.redact)
    needs.compare(running=True, foreign=False)
    return not needs.starts


def preparation(diff: Diff) -> Diff:
    """The pulls, builds and checks of a change in place, which leave all that runs as it is."""
    snapshot, early = diff.snapshot, (Step.PULL, Step.BUILD)
    actions = tuple(
        each
        for each in diff.plan.actions
        if snapshot.is_running(each.node) and Step.START in each.steps
        if Step.ACQUIRE not in each.steps
    )
    # Initialization comes first where it may install the engine or Python, and it changes a host.
    if any(each.steps[0] is Step.INITIALIZE and {*early} & {*each.steps} for each in actions):
        actions = ()
    names = {each.node for each in actions}
    stages = tuple(
        attrs.evolve(each, nodes=tuple(filter(names.__contains__, each.nodes)))
        for each in (diff.plan.stages if actions else ())
        if each.phase is Phase.PREPARE and each.gate is not Gate.WORK
        if each.gate or each.until in early
    )
    plan = attrs.evolve(diff.plan, actions=actions, stages=stages, unreachable=(), deletions=())
    return attrs.evolve(diff, plan=plan, starts_new_epoch=True)


def leftovers(diff: Diff) -> frozenset[str]:
    """The nodes whose other side goes first: all for a `down`, else what a handover has missed."""
    live, other = diff.snapshot, diff.snapshot.other
    if other is None:
        return frozenset()
    names = frozenset(name for name, state in other.states.items() if state.has_own_things)
    if isinstance(diff.intent, Teardown) or (isinstance(diff.intent, Converge) and live.why_down):
        return names
    is_over = isinstance(diff.intent, Converge) and not (live.handover or other.gcs_node)
    return names - waiting_cordoned(live) if is_over else frozenset()


def waiting_cordoned(live: Snapshot) -> set[str]:
    """A cordoned worker keeps its machine through the old side, until it runs for the new one."""
    return {x for x in live.cordoned if x not in live.states or not live.states[x].has_own_things}


def share_the_host(needs: Needs, twin: NodeState | None) -> None:
    """Commands that ran on the host for the node's other side, the `twin`, count for both."""
    if twin is None or twin.record is None or not twin.record.fields or not needs.starts:
        return
    if not (needs.spec.login or needs.state.lease) or Step.ACQUIRE in needs.anew:
        return
    as_twin = attrs.evolve(
        needs, state=twin, kind=None, reasons=[], anew=set(), unfinished=(), keeps_files=False
    )
    as_twin.compare(running=True, foreign=False)
    due = as_twin.anew.union(as_twin.unfinished)
    on_host = [Step.INITIALIZE] + [Step.SETUP] * (needs.spec.settings.image is None)
    if needs.state.record is None and not needs.state.damaged:
        needs.anew.difference_update(step for step in on_host if step not in due)
        # A new side has yet to note its mounts.
        needs.anew.add(Step.FILES)
    elif Step.SETUP in on_host and any(x.field == "setup_commands" for x in as_twin.reasons):
        needs.redo(Step.SETUP)


def after_the_handover(snapshot: Snapshot, actions: list[Action]) -> list[Action]:
    """Serve is the handover's to move, and `on_ready` is for a head that has its workers."""
    if snapshot.handover is None:
        return actions
    left = []
    backends = snapshot.door.backends if snapshot.door else ()
    takes_requests = any(x.weight for x in backends if x.side == snapshot.layout.side)
    for action in actions:
        comes_back = takes_requests and Step.START in action.steps
        deferred = tuple(step for step in action.steps if step in WHEN_READY and not comes_back)
        steps = tuple(step for step in action.steps if step not in deferred)
        if steps or not deferred:
            left.append(attrs.evolve(action, steps=steps, deferred=deferred))
    return left
