"""What the supervisors' reports mean for a plan and a status."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.supervisor import Supervisor, memory_of

if TYPE_CHECKING:
    from raycluster_sdk.updater.decide.snapshot import Snapshot


def supervisor_notes(snapshot: Snapshot) -> Iterator[str]:
    head = snapshot.layout.head
    wanted, state = snapshot.specs[head].settings.supervise, snapshot.states.get(head)
    if wanted is None or state is None:
        return
    if wanted.max_hours and state.raylet and (_age(state) or 0) >= wanted.max_hours * 3600:
        yield "The cluster is older than max_hours, and will end itself at once, whatever runs."
    if wanted.idle_minutes and state.head and state.head.without_dashboard:
        yield "Without its dashboard nobody can see Ray's work, so the cluster is never idle."
    lease = state.lease
    if wanted.can_end and lease and lease.usable and not (lease.release_command or lease.released):
        yield "When the cluster ends itself it keeps its machines; only down() gives them back."


def inherited_age(snapshot: Snapshot) -> float | None:
    """The cluster's age for the head's supervisor; None if that can go by its own memory."""
    head = snapshot.layout.head
    state, wanted = snapshot.states[head], snapshot.specs[head].settings.supervise
    if wanted is None or not wanted.max_hours or snapshot.ended:
        return None
    own = _age(state)
    # A handover does not make a cluster younger.
    states = (
        *snapshot.states.values(),
        *(snapshot.other.states.values() if snapshot.other else ()),
    )
    others = (age for each in states if (age := _age(each)) is not None)
    age = min(others, default=None) if own is None else own
    # The end has come while the head was off, so whoever starts it now wants a new cluster.
    if age is not None and age >= wanted.max_hours * 3600 and state.raylet is None:
        return 0
    return age


def seconds_left(state: NodeState) -> float | None:
    """Until a head's supervisor ends the cluster, if no work comes."""
    service = state.services.get(Supervisor.name)
    if service is None or not service.running:
        return None
    memory = memory_of(service.report)
    ends = min(filter(None, (memory.ends, memory.ends_if_idle)), default=None)
    return None if ends is None else max(ends - service.seen, 0)


def trouble_of(state: NodeState) -> str:
    """What keeps a node's supervisor from doing its job."""
    service = state.services.get(Supervisor.name)
    if service is None or state.ended or (state.container and not service.seen):
        return ""
    trouble = memory_of(service.report).trouble if service.running else "it is not running"
    return trouble and f"supervisor: {trouble}"


def _age(state: NodeState) -> float | None:
    service = state.services.get(Supervisor.name)
    if service is None or not service.seen:
        return None
    memory = memory_of(service.report)
    return None if memory.ended or memory.began is None else service.seen - memory.began
