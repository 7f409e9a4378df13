"""The pure function from a snapshot to a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import attrs

from raycluster_sdk.config.variables import lacking
from raycluster_sdk.model.plan import Action, ActionKind, Change, Conflict, Origin, Plan
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.model.record import Fields, Record
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.spec import Settings
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.conflicts import check_distinct, conflicts, evictees, neighbours
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.fields import DEPLOY, SERVICE, Rule, fields_of, is_recorded
from raycluster_sdk.updater.decide.intent import (
    Converge,
    Cordon,
    Intent,
    Leave,
    Mend,
    Retire,
    Scale,
    Teardown,
    concerns,
    is_background,
)
from raycluster_sdk.updater.decide.machines import (
    around_moving_head,
    machine_conflicts,
    machine_notes,
)
from raycluster_sdk.updater.decide.mounts import explain_mounts, mount_deletions, mounts_kept
from raycluster_sdk.updater.decide.needs import CORDONED, Needs, stopping_steps
from raycluster_sdk.updater.decide.requests import requested
from raycluster_sdk.updater.decide.risk import work_at_risk
from raycluster_sdk.updater.decide.schedule import schedule, schedule_teardown
from raycluster_sdk.updater.decide.select import Selection, select
from raycluster_sdk.updater.decide.serve import needs_new_serve, serve_conflicts, serve_drift
from raycluster_sdk.updater.decide.services import service_conflicts
from raycluster_sdk.updater.decide.sides import after_the_handover, share_the_host
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.decide.sources import require_sources, source_notes
from raycluster_sdk.updater.decide.supervising import supervisor_notes
from raycluster_sdk.updater.decide.trial import choose_trial, with_head_trial
from raycluster_sdk.updater.decide.variables import as_recorded, require_variables
from raycluster_sdk.updater.decide.volumes import (
    is_parked,
    volume_deletions,
    volume_keeper,
    volumes_kept,
)

# Together these name the place where a Redis-backed GCS keeps its state.
_REDIS_VARIABLES = ("RAY_REDIS_ADDRESS", "RAY_external_storage_namespace")
HANDED_OVER = "handed over"
STORE_GONE = Change("stored state", "gone", "new")


@attrs.frozen(kw_only=True)
class Diff:
    """A plan, and what applying it needs besides."""

    plan: Plan
    snapshot: Snapshot
    intent: Intent
    selection: Selection
    # What each wanted node's record will hold of its settings.
    fields: Mapping[str, Fields]
    # The nodes that the plan speaks for.
    concerned: Sequence[str]
    redact: Redactor
    # Whether the head starts without its old state, if it had any.
    starts_new_epoch: bool
    consent: Consent = attrs.field(factory=Consent)

    def at_risk_in(self, later: Snapshot) -> tuple[tuple[Work, ...], tuple[Work, ...]]:
        """The plan's `at_risk` and `killed_jobs`, for the work of a later look."""
        stopped = {each.node for each in self.plan.actions if Step.STOP in each.steps}
        return work_at_risk(later, stopped, ends_all=self.starts_new_epoch)


def compute_diff(snapshot: Snapshot, intent: Intent) -> Diff:
    """Decide what each node needs, in what order, and what that will end or delete."""
    layout, selection = snapshot.layout, select(snapshot, intent)
    cluster, head = layout.config.cluster_name, layout.head
    scales, teardown = isinstance(intent, Scale), isinstance(intent, Teardown | Retire)
    check_distinct(snapshot, selection.wanted)
    tokens = {state.token for state in snapshot.states.values()}
    redact = Redactor.of(layout.config, layout.files.token, *tokens)
    # Alike nodes share their settings.
    recorded: Callable[[Settings], Fields] = functools.cache(
        lambda settings: fields_of(settings, cluster, redact)
    )
    fields = {name: recorded(snapshot.specs[name].settings) for name in selection.wanted}
    unknown = functools.cache(functools.partial(lacking, layout.config))
    for name in selection.wanted:
        if variables := unknown(snapshot.specs[name].settings.group):
            record = snapshot.states[name].record if name in snapshot.states else None
            fields[name] = as_recorded(fields[name], variables, record)

    def may_change(name: str) -> bool:
        # A loop would only wait for the same work again, and hold up its other changes.
        return concerns(intent, layout, name) and not (
            is_background(intent) and snapshot.is_held(name)
        )

    in_scope = [name for name in selection.wanted if may_change(name)]
    needs = {
        name: _compare(snapshot, intent, name, fields[name], redact)
        for name in in_scope
        if name in snapshot.states and not (scales and _is_up(snapshot, name))
    }
    for name, kind in requested(snapshot, intent, selection):
        if name in needs:
            needs[name].request(kind)
    if head in needs:
        _compare_serve(snapshot, intent, needs[head])
    # The head's fate decides the workers'.
    new_epoch = head in needs and _settle_head(snapshot, needs[head])
    for name, worker in needs.items():
        if name != head and worker.kind is not ActionKind.CREATE:
            _follow_head(snapshot, worker, new_epoch)

    for name in needs if snapshot.other else ():
        share_the_host(needs[name], snapshot.twin(name))

    trial = choose_trial(snapshot, needs)

    def drains(name: str) -> bool:
        # Nothing is gained by waiting for work whose head is sure to go.
        spares_work = name == trial.worker or not (new_epoch or teardown)
        return spares_work and _has_joined(snapshot, name)

    others = snapshot.specs.keys() - fields.keys() - set(selection.left_alone)
    unwanted = sorted(name for name in others if may_change(name))
    removals = [each for name in unwanted if (each := _removal(snapshot, intent, name, drains))]
    # A scaling does not wait for a drain that someone else has left unfinished.
    cordoned = [x for x in selection.cordoned if concerns(intent, layout, x) and not scales]
    removals += [each for name in cordoned if (each := _stop(snapshot, name, drains))]
    changes = [
        each for name in in_scope if (each := _change(snapshot, name, needs.get(name), drains))
    ]
    if trial.head:
        changes[0] = with_head_trial(snapshot, changes[0])
    changes = after_the_handover(snapshot, around_moving_head(changes, head))
    require_variables(snapshot, changes)
    require_sources(snapshot, changes)
    actions = (*removals, *changes)

    concerned = [*in_scope, *(action.node for action in removals)]
    stopped = {action.node for action in actions if Step.STOP in action.steps}
    at_risk, killed_jobs = work_at_risk(snapshot, stopped, ends_all=new_epoch or teardown)
    work_unknown = redact(snapshot.why_work_is_unknown()) if stopped else ""
    found = [
        x
        for each in changes
        if Step.START in each.steps and Step.ACQUIRE not in each.steps
        for x in conflicts(snapshot, each.node)
    ]
    found += machine_conflicts(snapshot, intent)
    found += serve_conflicts(snapshot, changes)
    found += service_conflicts(snapshot, changes)
    gcs = snapshot.gcs_node
    if work_unknown and gcs and (new_epoch or gcs.name in stopped) and not teardown:
        message = f"a restart may kill jobs that we cannot see: {work_unknown}"
        found.append(Conflict(gcs.name, message, True))
    elif new_epoch and snapshot.state_lost != STORE_GONE and snapshot.awaits_dead_head():
        work_unknown = "the head is down"
        message = (
            "this change gives up Ray's kept state, and any work that waits for it on the workers."
            " To see that work, start the head with its last config first"
        )
        found.append(Conflict(head, message, True))
    plan = Plan(
        cluster=cluster,
        actions=actions,
        stages=schedule_teardown(snapshot, actions)
        if teardown
        else schedule(snapshot, intent, actions, new_epoch, trial),
        loses_state=new_epoch and any(map(snapshot.is_running, snapshot.states)),
        at_risk=at_risk,
        # Ending work is what a teardown is for, and needs no force.
        killed_jobs=() if teardown else killed_jobs,
        conflicts=tuple(dict.fromkeys(found)),
        unreachable=tuple(
            (name, str(snapshot.unreachable[name]))
            for name in (*concerned, *([intent.node] if isinstance(intent, Cordon) else []))
            if name in snapshot.unreachable
        ),
        idle=selection.idle,
        work_unknown=work_unknown,
        deletions=(
            *volume_deletions(snapshot, intent, actions),
            *mount_deletions(snapshot, changes),
        ),
        kept=(*volumes_kept(snapshot, intent, actions), *mounts_kept(snapshot, changes)),
        notes=(
            *filter(None, [snapshot.moved_head]),
            *source_notes(snapshot),
            *machine_notes(snapshot, intent),
            *(() if teardown else supervisor_notes(snapshot)),
            *neighbours(snapshot, in_scope),
        ),
        requests=intent.requests if isinstance(intent, Converge) else (),
        left_behind=tuple(
            (each.node, folder)
            for each in removals
            if Step.REMOVE in each.steps and (folder := snapshot.states[each.node].python_envs)
        ),
        origin=Origin(layout.config),
    )
    return Diff(
        plan=plan,
        snapshot=snapshot,
        intent=intent,
        selection=selection,
        fields=fields,
        concerned=concerned,
        redact=redact,
        starts_new_epoch=new_epoch,
    )


def _is_up(snapshot: Snapshot, name: str) -> bool:
    record = snapshot.states[name].record
    started = record is not None and Step.START not in record.pending and not record.drain_reason
    return started and snapshot.is_running(name)


def _compare(
    snapshot: Snapshot, intent: Intent, name: str, fields: Fields, redact: Redactor
) -> Needs:
    needs = Needs(snapshot.specs[name], snapshot.states[name], fields, redact)
    needs.keeps_files = isinstance(intent, Mend) and name in intent.keeps_files
    needs.compare(running=snapshot.is_running(name), foreign=snapshot.is_foreign(name))
    if snapshot.roster and snapshot.roster.down and needs.spec.settings.supervise:
        # A host that `down` missed has one of the cluster that was.
        needs.add(SERVICE, Change("supervisor", "from before down", "a new one"))
    if isinstance(intent, Converge) and snapshot.awaits_health(name):
        needs.add(
            Rule(ActionKind.HOOK, None), Change("health", "not seen since its change", "seen")
        )
    return needs


def _compare_serve(snapshot: Snapshot, intent: Intent, needs: Needs) -> None:
    if needs.kind is ActionKind.CREATE:
        names = needs.spec.settings.applications
        needs.reasons += [Change(f"applications[{name}]", None, "deployed") for name in names]
    if change := needs_new_serve(snapshot, needs.reasons):
        needs.restart(change, loses_state=True)
    if not (needs.starts or Step.SERVE in needs.unfinished):
        # Files that a loop leaves alone are not the ones that this client has.
        with_code = not (isinstance(intent, Mend) and intent.keeps_files)
        is_up = isinstance(intent, Converge)
        for reason in serve_drift(snapshot, with_code=with_code, with_health=is_up):
            if all(each.field != reason.field for each in needs.reasons):
                needs.add(DEPLOY, reason)


def _settle_head(snapshot: Snapshot, needs: Needs) -> bool:
    """Add what only a head can need, and tell whether it begins a new GCS epoch."""
    state, record = needs.state, needs.state.record
    if record and state.raylet and not needs.starts:
        if state.head is None:
            needs.restart(Change("gcs", "not running", "running"))
        elif record.has_dashboard and state.head.dashboard is None:
            needs.restart(Change("dashboard", "not running", "running"))
        elif snapshot.dashboard_error:
            needs.restart(Change("dashboard", "not answering", "running"))
    if not needs.starts:
        return False
    if snapshot.state_lost:
        needs.restart(snapshot.state_lost, loses_state=True)
    if record and not needs.loses_state and _can_resume(needs, state, record):
        return False
    needs.redo(Step.ON_READY)
    return True


def _can_resume(needs: Needs, state: NodeState, record: Record) -> bool:
    """Whether the head will find its old state, and its workers the head."""
    spec, settings = needs.spec, needs.spec.settings
    if record.gcs_epoch is None or (record.address != state.address and state.head is None):
        return False
    if not settings.persist_head:
        return settings.uses_redis and all(
            is_recorded(record, spec.cluster, "env", [name, settings.env[name]])
            for name in _REDIS_VARIABLES
            if name in settings.env
        )
    in_container = settings.image is not None
    # The store is in a volume that outlives the container. It is looked for before the start.
    hidden = in_container and not (state.container and state.container.running)
    has_store = record.gcs_epoch in state.stores or hidden
    return has_store and ("image" in record.fields) == in_container


def _follow_head(snapshot: Snapshot, needs: Needs, new_epoch: bool) -> None:
    record, head = needs.state.record, snapshot.layout.head
    if record is None or Step.START in record.pending:
        return
    head_record = snapshot.states[head].record
    if new_epoch or head_record is None or record.gcs_epoch != head_record.gcs_epoch:
        needs.restart(
            Change("head", record.roster.head, head)
            if record.roster.head != head
            else Change("head", "its old state", "a new start")
        )


def _has_joined(snapshot: Snapshot, name: str) -> bool:
    """Whether the node is a running worker of the present head."""
    state, head_record = snapshot.states[name], snapshot.states[snapshot.layout.head].record
    same_epoch = state.record and head_record and state.record.gcs_epoch == head_record.gcs_epoch
    is_worker = name != snapshot.layout.head and state.head is None
    return bool(same_epoch) and is_worker and snapshot.is_running(name)


def _change(
    snapshot: Snapshot, name: str, needs: Needs | None, drains: Callable[[str], bool]
) -> Action | None:
    if name not in snapshot.states and name not in snapshot.members:
        group = snapshot.specs[name].settings.group
        return Action(ActionKind.CREATE, name, (Change("node", None, group),))
    if needs is None or needs.kind is None:
        return None
    evict = needs.starts and bool(needs.state.foreign_container or evictees(snapshot, name))
    action = needs.action(drain=drains(name), evict=evict)
    return action and explain_mounts(action, needs.spec, needs.state)


def _stop(snapshot: Snapshot, name: str, drains: Callable[[str], bool]) -> Action | None:
    """A cordoned worker may as well be switched off."""
    state = snapshot.states.get(name)
    if not (state and state.record and state.starting) or snapshot.is_foreign(name):
        return None
    steps = stopping_steps(snapshot.specs[name], state, drain=drains(name), evict=False)
    return Action(ActionKind.STOP, name, (Change(CORDONED, None, None),), steps=tuple(steps))


def _removal(
    snapshot: Snapshot, intent: Intent, name: str, drains: Callable[[str], bool]
) -> Action | None:
    spec, state = snapshot.specs[name], snapshot.states.get(name)
    member = name in snapshot.members
    steps: list[Step]
    keeper = None
    if state and isinstance(intent, Leave):
        steps = stopping_steps(spec, state, drain=drains(name), evict=False)
        return Action(ActionKind.STOP, name, (Change(HANDED_OVER, None, None),), steps=tuple(steps))
    if state and state.has_other_side:
        steps = [*stopping_steps(spec, state, drain=drains(name), evict=False), Step.RETIRE]
        action = Action(
            ActionKind.REMOVE, name, (Change(HANDED_OVER, None, None),), steps=(*steps,)
        )
        return action if state.has_own_things else None
    if state is None:
        # Without a whole roster, nobody can say that the host has nothing of ours.
        in_doubt = isinstance(intent, Teardown) and not (
            snapshot.roster and snapshot.roster.complete
        )
        needed, steps = member or in_doubt, []
    elif not state.present or snapshot.is_foreign(name):
        needed, steps = member, []
    elif state.lacks_machine:
        needed, steps = True, [Step.RELEASE]
    else:
        stopping = stopping_steps(spec, state, drain=drains(name), evict=False)
        keeper = volume_keeper(snapshot, intent, name)
        needed, steps = not (keeper == name and is_parked(state)), [*stopping, Step.REMOVE]
        steps += [Step.RELEASE] if state.lease else []
    if not needed:
        return None
    record = state and state.record
    was = (record.shown("group") or record.shown("role")) if record else None
    reason = Change("node", was or ("idle" if state and is_parked(state) else "member"), None)
    return Action(ActionKind.REMOVE, name, (reason,), steps=tuple(steps), volumes_kept_by=keeper)
