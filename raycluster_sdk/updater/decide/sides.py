"""A cluster's two sides: which is live, and what one needs to know of the other.

Each side is an ordinary cluster with a roster of its own. A node runs for one side at a time, but
for the head, which runs for both during a handover.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.model.names import Side
from raycluster_sdk.model.plan import Action
from raycluster_sdk.model.record import Roster
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.steps import WHEN_READY

if TYPE_CHECKING:
    from raycluster_sdk.updater.decide.needs import Needs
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


def runs_for_its_side(state: NodeState) -> bool:
    """Whether the worker's Ray runs, or has not been stopped and so may be started again."""
    record = state.record
    started = record and record.fields and Step.START not in record.pending
    return state.starting or bool(record and started and not record.drain_reason)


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
