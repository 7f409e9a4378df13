"""Which of the allowed workers should run."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable

import attrs

from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.intent import (
    Converge,
    Cordon,
    Intent,
    Leave,
    Mend,
    Retire,
    Scale,
    Teardown,
)
from raycluster_sdk.updater.decide.snapshot import Snapshot


@attrs.frozen
class Selection:
    # The head first.
    wanted: tuple[str, ...]
    idle: tuple[str, ...]
    # Workers that are left alone, though each may take up one of its group's count.
    cordoned: tuple[str, ...]
    # The counts that `scale` has moved away from the initial ones.
    targets: dict[str, int]
    # Workers that count too, but still run for the other side.
    elsewhere: tuple[str, ...] = ()

    @property
    def left_alone(self) -> tuple[str, ...]:
        return (*self.cordoned, *self.elsewhere)


def select(snapshot: Snapshot, intent: Intent) -> Selection:
    """A host that was not visited counts as free and reachable; the caller then visits it."""
    if isinstance(intent, Teardown | Leave | Retire):
        return Selection((), (), (), {})
    layout = snapshot.layout
    known = [work for work in snapshot.work or () if not work.assumed]
    busy = {work.node for work in known}
    with_objects = {work.node for work in known if work.kind == "objects"}
    parked = {each.name for each in snapshot.roster.parked} if snapshot.roster else set()
    cordoned, scale = snapshot.cordoned, intent if isinstance(intent, Scale) else None
    # A name that is no worker's must not be visited; `check_worker` refuses it.
    if isinstance(intent, Cordon) and layout.group_of(intent.node):
        cordoned |= {intent.node}
    if scale:
        cordoned -= scale.release
    wanted, idle, targets, elsewhere = [layout.head], [], {}, snapshot.elsewhere
    waiting: list[str] = []

    def reluctance(name: str) -> tuple[bool, ...]:
        state = snapshot.states.get(name)
        record = state and state.record
        joined = name in snapshot.members if state is None else bool(record and record.fields)
        twin = snapshot.twin(name)
        joined |= name in cordoned and bool(twin and twin.record)
        return (
            name in cordoned and not joined,
            scale is not None and name in scale.release,
            # A spare host can join at once.
            bool(elsewhere) and (name in elsewhere or name in snapshot.unreachable),
            not joined and name not in elsewhere,
            # Nothing removes it, so it takes its place in the count first.
            name not in cordoned,
            name in snapshot.unreachable,
            not snapshot.is_running(name),
            bool(record and (Step.START in record.pending or record.drain_reason)),
            name not in busy,
            name not in with_objects,
            name not in parked,
        )

    numbers = _numbers_in_use(snapshot) if layout.counted else {}
    for name in intent.spare if isinstance(intent, Converge) else ():
        numbers.setdefault(layout.group_of(name) or "", set()).add(int(name.rpartition("-")[2]))
    for group, (least, most) in layout.bounds.items():
        first = layout.initial_counts[group]
        count = snapshot.roster.targets.get(group, first) if snapshot.roster else first
        if isinstance(intent, Mend) and snapshot.roster is None:
            # The roster went with the machines, whose leases still tell how many there were.
            count = len(numbers.get(group, ()))
        count = max(least, scale.count if scale and group == scale.group else count)
        count = count if most is None else min(count, most)
        if count != first:
            targets[group] = count
        pool = layout.pools[group]
        if layout.counted:
            pool = _counted_pool(group, numbers.get(group, set()), count)
        chosen = set(pool if len(pool) <= count else sorted(pool, key=reluctance)[:count])
        waiting += [name for name in pool if name in chosen and name in elsewhere]
        wanted += [x for x in pool if x in chosen and x not in cordoned and x not in elsewhere]
        idle += [
            name for name in layout.pools[group] if name not in chosen and name not in cordoned
        ]
    return Selection(tuple(wanted), tuple(idle), tuple(sorted(cordoned)), targets, tuple(waiting))


def further_names(snapshot: Snapshot, workers: Iterable[str]) -> list[str]:
    """For each of these counted workers, an unused name in its group."""
    numbers, names = _numbers_in_use(snapshot), []
    for group, count in collections.Counter(map(snapshot.layout.group_of, workers)).items():
        used = numbers.get(group or "", set())
        pool = _counted_pool(group or "", used, len(used) + count)
        names += [name for name in pool if int(name.rpartition("-")[2]) not in used]
    return names


def _numbers_in_use(snapshot: Snapshot) -> dict[str, set[int]]:
    """Those of each group's counted nodes."""
    known = {name for name, state in snapshot.states.items() if state.present} | snapshot.members
    numbers = collections.defaultdict(set)
    for name in known:
        if group := snapshot.layout.group_of(name):
            numbers[group].add(int(name.rpartition("-")[2]))
    return numbers


def _counted_pool(group: str, numbers: set[int], count: int) -> list[str]:
    """The group's nodes, and as many of the lowest free numbers as it may need."""
    free = (number for number in itertools.count() if number not in numbers)
    extra = list(itertools.islice(free, max(0, count - len(numbers))))
    return [f"{group}-{number}" for number in sorted([*numbers, *extra])]
