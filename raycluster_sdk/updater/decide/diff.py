"""The pure step from a snapshot to a plan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from raycluster_sdk.config.model import UpdateConfig
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.plan import Action, ActionKind, Change, Origin, Plan
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.model.record import Fields
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.spec import NodeSpec, Settings
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.conflicts import check_distinct, conflicts, evictees
from raycluster_sdk.updater.decide.fields import fields_of
from raycluster_sdk.updater.decide.intent import Intent
from raycluster_sdk.updater.decide.needs import Needs, stopping_steps
from raycluster_sdk.updater.decide.schedule import schedule, schedule_teardown
from raycluster_sdk.updater.decide.select import Selection, select
from raycluster_sdk.updater.decide.snapshot import Snapshot


class Diff:
    """A plan, and what applying it needs besides."""

    def __init__(self, snapshot: Snapshot, intent: Intent) -> None:
        self.snapshot = snapshot
        self.intent = intent
        self.selection: Selection = select(snapshot, intent)
        tokens = {state.token for state in snapshot.states.values()}
        self.redact = Redactor.of(snapshot.layout.config, snapshot.layout.files.token, *tokens)
        self._fields: dict[Settings, Fields] = {}
        # Whether the head starts without its old state, if it had any.
        self.starts_new_epoch = False
        self.plan = self._plan()

    def fields(self, spec: NodeSpec) -> Fields:
        if spec.settings not in self._fields:
            self._fields[spec.settings] = fields_of(spec.settings, spec.cluster, self.redact)
        return self._fields[spec.settings]

    def _plan(self) -> Plan:
        snapshot, wanted = self.snapshot, self.selection.wanted
        check_distinct(snapshot, wanted)
        in_scope = [name for name in wanted if self.concerns(name)]
        unwanted = sorted(filter(self.concerns, snapshot.specs.keys() - set(wanted)))
        changes = [action for name in in_scope if (action := self._change(name))]
        removals = [action for name in unwanted if (action := self._removal(name))]
        actions = (*removals, *changes)
        starting = [action.node for action in changes if Step.START in action.steps]
        concerned = [*in_scope, *(action.node for action in removals)]
        at_risk, killed_jobs = self.work_at_risk(actions)
        return Plan(
            cluster=snapshot.layout.config.cluster_name,
            actions=actions,
            stages=schedule_teardown(snapshot, actions)
            if self.intent.teardown
            else schedule(snapshot, actions, self.starts_new_epoch),
            loses_state=self.starts_new_epoch and any(map(snapshot.is_running, snapshot.states)),
            at_risk=at_risk,
            killed_jobs=killed_jobs,
            conflicts=tuple(
                dict.fromkeys(each for name in starting for each in conflicts(snapshot, name))
            ),
            unreachable=tuple(
                (name, str(snapshot.unreachable[name]))
                for name in concerned
                if name in snapshot.unreachable
            ),
            idle=self.selection.idle,
            basis=self._basis(concerned),
            origin=Origin(snapshot.layout.config),
        )

    def concerns(self, name: str) -> bool:
        if self.intent.group is not None:
            return self.snapshot.layout.group_of(name) == self.intent.group
        return self.intent.only is None or name in self.intent.only

    def _change(self, name: str) -> Action | None:
        """The head is asked first, since its fate decides the workers'."""
        snapshot = self.snapshot
        spec, state = snapshot.specs[name], snapshot.states.get(name)
        if state is None:
            if name in snapshot.members:
                return None
            return Action(ActionKind.CREATE, name, (Change("node", None, spec.settings.group),))
        running = snapshot.is_running(name)
        if self.intent.group is not None and running and not _unfinished(state):
            return None
        needs = Needs(spec, state, self.fields(spec))
        needs.compare(running=running, foreign=snapshot.is_foreign(name))
        if spec.is_head:
            self._decide_state(needs)
        elif needs.kind is not ActionKind.CREATE:
            self._follow_head(needs)
        if needs.kind is None:
            return None
        evict = needs.starts and bool(state.foreign_container or evictees(snapshot, name))
        return needs.action(drain=self._drains(name), evict=evict)

    def _decide_state(self, needs: Needs) -> None:
        state, record = needs.state, needs.state.record
        if record and state.raylet and not needs.starts:
            if state.head is None:
                needs.restart(Change("gcs", "not running", "running"))
            elif record.has_dashboard and state.head.dashboard is None:
                needs.restart(Change("dashboard", "not running", "running"))
            elif self.snapshot.dashboard_error:
                needs.restart(Change("dashboard", "not answering", "running"))
        if not needs.starts:
            return
        if self.intent.state_lost:
            needs.restart(self.intent.state_lost, loses_state=True)
        in_container = needs.spec.settings.image is not None
        # The store is in a volume that outlives the container. It is looked for before the start.
        hidden = in_container and not (state.container and state.container.running)
        self.starts_new_epoch = needs.loses_state or not (
            needs.spec.settings.persist_head
            and record is not None
            and record.gcs_epoch is not None
            and (record.gcs_epoch in state.stores or hidden)
            and (record.address == state.address or state.head is not None)
            and ("image" in record.fields) == in_container
        )
        if self.starts_new_epoch:
            needs.redo(Step.ON_READY)

    def _follow_head(self, needs: Needs) -> None:
        snapshot, record = self.snapshot, needs.state.record
        head = snapshot.layout.head
        if record is None or Step.START in record.pending:
            return
        head_record = snapshot.states[head].record
        if (
            self.starts_new_epoch
            or head_record is None
            or record.gcs_epoch != head_record.gcs_epoch
        ):
            moved = record.roster.head != head
            needs.restart(
                Change("head", record.roster.head, head)
                if moved
                else Change("head", "its old state", "a new start")
            )

    def _drains(self, name: str) -> bool:
        """Nothing is gained by waiting for work whose head is about to go."""
        snapshot = self.snapshot
        if self.starts_new_epoch or self.intent.teardown or name == snapshot.layout.head:
            return False
        state, head_record = snapshot.states[name], snapshot.states[snapshot.layout.head].record
        joined = state.record and head_record and state.record.gcs_epoch == head_record.gcs_epoch
        return bool(joined) and state.head is None and snapshot.is_running(name)

    def _removal(self, name: str) -> Action | None:
        snapshot = self.snapshot
        spec, state = snapshot.specs[name], snapshot.states.get(name)
        member = name in snapshot.members
        steps: list[Step]
        if state is None:
            # Without a whole roster, nobody can say that the host has nothing of ours.
            in_doubt = self.intent.teardown and not (snapshot.roster and snapshot.roster.complete)
            needed, steps = member or in_doubt, []
        elif not state.present or snapshot.is_foreign(name):
            needed, steps = member, []
        else:
            stopping = stopping_steps(spec, state, drain=self._drains(name), evict=False)
            needed, steps = True, [*stopping, Step.REMOVE]
        if not needed:
            return None
        record = state and state.record
        was = (record.shown("group") or record.shown("role")) if record else None
        reason = Change("node", was or "member", None)
        return Action(ActionKind.REMOVE, name, (reason,), steps=tuple(steps))

    def work_at_risk(self, actions: Sequence[Action]) -> tuple[tuple[Work, ...], ...]:
        """The jobs and actors at risk, and the jobs that are sure to be killed."""
        stopped = {action.node for action in actions if Step.STOP in action.steps}
        work = self.snapshot.work or ()
        head = self.snapshot.layout.head
        # A job with tasks on a node is at risk there, wherever its driver runs.
        has_tasks = any(each.kind == "task" and each.node in stopped for each in work)
        at_risk = tuple(
            each
            for each in work
            if each.kind != "task"
            and (
                self.starts_new_epoch
                or (each.node or head) in stopped
                or (each.kind == "job" and has_tasks)
            )
        )
        killed = tuple(
            each
            for each in at_risk
            if each.kind == "job"
            and (self.starts_new_epoch or ((each.node or head) == head and head in stopped))
        )
        return at_risk, killed

    def _basis(self, names: Iterable[str]) -> dict[str, str]:
        snapshot, layout = self.snapshot, self.snapshot.layout
        seen: dict[int, str] = {}

        def of_fields(fields: Fields) -> str:
            # Alike nodes often share one mapping.
            if id(fields) not in seen:
                parts = {name: [item.digest for item in items] for name, items in fields.items()}
                seen[id(fields)] = digest(parts)
            return seen[id(fields)]

        wanted = sorted(
            (name, of_fields(self.fields(snapshot.specs[name]))) for name in self.selection.wanted
        )
        basis = {"the config": digest([wanted, _update_for_digest(layout.config.update)])}
        for target, tree in layout.files.trees.items():
            basis[f"the local files for {target}"] = tree.digest
        for name in names:
            state = snapshot.states.get(name)
            record = state and state.record
            basis[f"node {name}"] = digest(
                state
                and [
                    record and [of_fields(record.fields), record.mounts, record.pending],
                    state.raylet and state.raylet.node_id,
                    state.container and state.container.id,
                    state.image_id,
                ]
            )
        return basis


def _unfinished(state: NodeState) -> bool:
    return state.record is None or Step.START in state.record.pending


def _update_for_digest(update: UpdateConfig) -> list[object]:
    """What a plan's digest covers of `update`.

    Keys after the first release's eight count only when they are set, so that adding a key does
    not make saved plans stale.
    """
    fields = attrs.fields(UpdateConfig)
    later = [(f.name, value) for f in fields[8:] if (value := getattr(update, f.name)) != f.default]
    return [*(getattr(update, field.name) for field in fields[:8]), *later]
