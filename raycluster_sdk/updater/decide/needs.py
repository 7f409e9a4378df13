"""What one node needs: its action, with all the reasons and the steps in order."""

from __future__ import annotations

import itertools

import attrs

from raycluster_sdk.model.plan import Action, ActionKind, Change
from raycluster_sdk.model.record import Fields, Record
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.model.steps import COMMAND_SETTINGS, Step
from raycluster_sdk.updater.decide.fields import (
    CONTAINER_RULES,
    NEW_MACHINE,
    REINIT,
    REPLACE,
    RESTART,
    RULES,
    SERVICE,
    Rule,
    changes,
)
from raycluster_sdk.updater.decide.machines import machine_change, without_machine
from raycluster_sdk.updater.decide.mounts import content_changes
from raycluster_sdk.updater.decide.python_env import (
    changes_versions,
    environment_items,
    package_changes,
)
from raycluster_sdk.updater.decide.serve import had_serve
from raycluster_sdk.updater.decide.services import service_changes
from raycluster_sdk.updater.decide.sources import needs_no_build
from raycluster_sdk.updater.decide.steps import ALSO_REDO, STEP_RULES, Part, in_order
from raycluster_sdk.updater.decide.token import ignores_token

CORDONED = "cordoned"
_ASKED_FOR = Change("asked for", None, None)
_STRENGTH = {kind: rank for rank, kind in enumerate(ActionKind)}
_REQUESTS = {
    ActionKind.RESTART: RESTART,
    ActionKind.REINIT: REINIT,
    ActionKind.REPLACE: REPLACE,
}
# The strongest first.
_IF_UNFINISHED = sorted(
    ((step, rule.if_unfinished) for step, rule in STEP_RULES.items() if rule.if_unfinished),
    key=lambda pair: -_STRENGTH[pair[1]],
)
_MOVING = in_order(Part.STOP, Part.MOVE)
_ORDER = in_order(Part.PREPARE, Part.STOP, Part.PLACE, Part.INITIALIZE, Part.START)
_ORDER_ON_HOST = in_order(Part.PREPARE, Part.STOP, Part.INITIALIZE, Part.PLACE, Part.START)
# Initialization may install the engine or Python, or log in to a registry.
_ORDER_BEFORE_PULL = in_order(Part.INITIALIZE, Part.PREPARE, Part.STOP, Part.PLACE, Part.START)


@attrs.define
class Needs:
    """Collects the differences of a wanted node."""

    spec: NodeSpec
    state: NodeState
    fields: Fields
    redact: Redactor
    kind: ActionKind | None = None
    reasons: list[Change] = attrs.field(factory=list)
    # Steps to take from their beginning, and steps to go on with.
    anew: set[Step] = attrs.field(factory=set)
    unfinished: tuple[Step, ...] = ()
    loses_state: bool = False
    # Whether what is set up is new, as opposed to being set up again as it was.
    changes_setup: bool = False
    # Leave the mounted files as they are, unless the node has to be set up again.
    keeps_files: bool = False

    @property
    def starts(self) -> bool:
        return Step.START in self.anew or Step.START in self.unfinished

    @property
    def _node(self) -> Node:
        return Node(self.spec, self.state, Head())

    def add(self, rule: Rule, reason: Change) -> None:
        if self.kind is None or _STRENGTH[rule.kind] > _STRENGTH[self.kind]:
            self.kind = rule.kind
        self.reasons.append(reason)
        self.loses_state |= rule.loses_state
        if rule.step is not None:
            self.redo(rule.step)

    def restart(self, reason: Change, *, loses_state: bool = False) -> None:
        self.add(RESTART._replace(loses_state=loses_state), reason)

    def request(self, kind: ActionKind) -> None:
        rule = _REQUESTS[kind]
        if kind is ActionKind.REPLACE and self.state.lease and self.state.lease.id:
            rule = NEW_MACHINE
        elif kind is ActionKind.REPLACE and not self.spec.settings.image:
            # A host has no container to discard, so all of its commands run again.
            rule = Rule(ActionKind.REINIT, Step.INITIALIZE)
        self.add(rule, _ASKED_FOR)

    def redo(self, step: Step) -> None:
        self.anew.add(step)
        for undone in ALSO_REDO[step]:
            self.redo(undone)
        if step is Step.ACQUIRE and self.spec.settings.image:
            self.redo(Step.CONTAINER)
        if step is Step.CONTAINER and not self._node.has_host:
            self.anew.add(Step.INITIALIZE)

    def compare(self, *, running: bool, foreign: bool) -> None:
        """Add all that can be told from the node alone."""
        lease, settings = self.state.lease, self.spec.settings
        if lease and not lease.usable:
            for rule, reason in without_machine(lease, settings.group or settings.role):
                self.add(rule, reason)
            self.reasons += service_changes(self._node)
            return
        self._compare_node(running=running, foreign=foreign)
        for change in service_changes(self._node):
            self.add(SERVICE, change)
        # Moving the head ends all work, which it may as well go on with to the last moment.
        leaves = lease and (lease.outdated or (lease.expiring and not self.spec.is_head))
        if lease and leaves and Step.RELEASE not in self.anew:
            self.add(NEW_MACHINE, machine_change(lease))

    def _compare_node(self, *, running: bool, foreign: bool) -> None:
        record, settings = self.state.record, self.spec.settings
        if record is not None and record.fields and not foreign:
            self._compare_settings(record)
            for rule, reason in () if self.keeps_files else content_changes(self.spec, self.state):
                self.add(rule, reason)
                self.changes_setup |= rule.step is Step.SETUP
                self.redo(Step.FILES)
            if settings.image and Step.CONTAINER not in record.pending:
                self._compare_container(record)
            self._add_unfinished(record)
            if not running and Step.START not in record.pending:
                self.restart(Change("ray", self._with_cause("not running"), "running"))
            elif running and record.drain_reason:
                self.restart(Change("ray", f"draining ({record.drain_reason})", "running"))
            elif self.state.session_lost and running:
                self.restart(Change("session folder", "deleted", "a new one"))
            elif settings.python_env and not (self.starts or self.state.has_python_env):
                self.restart(Change("python_env", "missing or damaged", "built anew"))
            self.loses_state |= changes_versions(record.versions, settings.python_env)
            return
        if self.state.damaged:
            kind = ActionKind.REPLACE if settings.image else ActionKind.REINIT
            reason = Change("record", "missing or damaged", "written anew")
            # A counted node's record is read through its container.
            if settings.image and not self._node.has_host and self.state.container is None:
                reason = Change("container", "gone", "running")
        else:
            kind, reason = ActionKind.CREATE, Change("node", None, settings.group or settings.role)
        self.add(Rule(kind, Step.INITIALIZE, loses_state=True), reason)
        if settings.image or self.state.container:
            self.redo(Step.CONTAINER)
        if settings.image and kind is ActionKind.CREATE:
            self.reasons.append(Change("image", None, settings.image))
        if settings.python_env and kind is ActionKind.CREATE:
            self.reasons += package_changes((), environment_items(settings.python_env))

    def action(self, *, drain: bool, evict: bool) -> Action | None:
        if self.kind is None:
            return None
        settings, state, record = self.spec.settings, self.state, self.state.record
        steps = self.anew.union(self.unfinished)
        if Step.START in steps:
            steps.update(stopping_steps(self.spec, state, drain=drain, evict=evict))
            builds = settings.python_env and not needs_no_build(self.spec, state, steps)
            steps.update((Step.BUILD, Step.SWITCH) if builds else ())
        if settings.services and self.kind is not ActionKind.SYNC:
            # A service is made from the node's settings, ports and container.
            steps.add(Step.SERVICES)
        if not (settings.front_door or had_serve(state)):
            steps.discard(Step.SERVE)
        on_host = self._node.initializes_host and Step.INITIALIZE in steps
        if Step.CONTAINER in steps:
            steps.update([Step.PULL] if settings.image else [])
        elif Step.ACQUIRE in steps:
            pass
        elif state.container and not state.container.running:
            # A stopped container's files could not be checked.
            steps.update([Step.RESUME] if self.keeps_files else [Step.RESUME, Step.FILES])
        elif on_host:
            steps.add(Step.RESUME)
        if not (settings.file_mounts or state.mounts or (record and record.mounts)):
            steps.discard(Step.FILES)
        order = _ORDER_BEFORE_PULL if Step.PULL in steps else _ORDER_ON_HOST
        if not on_host:
            order = _ORDER_BEFORE_PULL if Step.BUILD in steps and not settings.image else _ORDER
        sequence: tuple[Step, ...] = order
        if Step.ACQUIRE in steps and state.lease is not None:
            # A head gets the roster before any step, even one that had no record.
            has_record = Step.STOP in steps or (self.spec.is_head and state.lease.usable)
            steps.update([Step.REMOVE] if has_record else [])
            sequence = tuple(dict.fromkeys((*_MOVING, *order)))
        ordered = tuple(
            step
            for step in sequence
            if step in steps and (step not in COMMAND_SETTINGS or settings.commands(step))
        )
        resume = tuple(
            (step, count)
            for step in ordered
            if record and step not in self.anew and (count := self._still_done(record, step))
        )
        reasons = tuple(dict.fromkeys(self.reasons))
        return Action(self.kind, self.spec.name, reasons, steps=ordered, resume=resume)

    def _with_cause(self, fact: str) -> str:
        cause = cause_of_stop(self.state)
        return f"{fact} ({self.redact(cause)})" if cause else fact

    def _compare_settings(self, record: Record) -> None:
        if record.fields == self.fields:
            return
        rules = CONTAINER_RULES if self.spec.settings.image else RULES
        for change in changes(record.fields, self.fields):
            setting = change.field.partition("[")[0]
            rule = rules[setting]
            if change.field in ("auth_mode", "auth_token") and ignores_token(record):
                rule = Rule(ActionKind.HOOK, None)
            self.changes_setup |= RULES[setting].kind is ActionKind.REINIT
            if rule.step in record.pending and COMMAND_SETTINGS.get(rule.step) == change.field:
                # Mending a failed command does not rerun those before it.
                rule = rule._replace(step=None)
            self.add(rule, change)

    def _compare_container(self, record: Record) -> None:
        container, wanted = self.state.container, self.state.image_id
        if record.container_id is None:
            return
        if container is None or container.id != record.container_id:
            swapped = container or self.state.foreign_container
            self.add(REPLACE, Change("container", "swapped" if swapped else "gone", "running"))
            return
        if container.broken:
            self.add(REPLACE, Change("container", "runs no commands", "running"))
        elif not container.running:
            self.restart(Change("container", "stopped", "running"))
        renamed = any(reason.field == "image" for reason in self.reasons)
        if wanted and wanted != container.image_id and not renamed:
            self.add(REPLACE, Change("image_id", _short(container.image_id), _short(wanted)))
        if container.env_files_changed and Step.CONTAINER not in self.anew:
            self.add(REPLACE, Change("run_options", "--env-file as it was", "as it is now"))

    def _add_unfinished(self, record: Record) -> None:
        if self.keeps_files and record.versions and Step.SETUP not in record.pending:
            # A copy that failed must not keep Ray from starting again.
            left = tuple(step for step in record.pending if step is not Step.FILES)
            record = attrs.evolve(record, pending=left)
        self.unfinished = record.pending
        self.changes_setup |= Step.SETUP in record.pending
        if Step.RELEASE in record.pending:
            self.loses_state = True
            self.redo(Step.RELEASE)
        for step, kind in _IF_UNFINISHED:
            if step in record.pending:
                field = COMMAND_SETTINGS.get(step, step.value)
                self.add(Rule(kind, None), Change(field, "unfinished", "done"))
                if kind is not ActionKind.HOOK:
                    return

    def _still_done(self, record: Record, step: Step) -> int:
        """How many of the step's first commands succeeded, and are the same now."""
        name = COMMAND_SETTINGS.get(step, "")
        done = record.fields.get(name, ())[: record.finished.get(step, 0)]
        pairs = zip(done, self.fields.get(name, ()), strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0].digest == pair[1].digest, pairs)))


def stopping_steps(spec: NodeSpec, state: NodeState, *, drain: bool, evict: bool) -> list[Step]:
    steps = {
        Step.EVICT: evict,
        Step.DRAIN: drain,
        Step.PRE_STOP: state.raylet is not None and bool(spec.settings.pre_stop),
        Step.STOP: state.record is not None or state.damaged,
    }
    return [step for step, needed in steps.items() if needed]


def cause_of_stop(state: NodeState) -> str:
    """Why a node's Ray no longer runs. After a drain, its logs only say that it left."""
    reason = state.record.drain_reason if state.record else ""
    return f"it was drained: {reason}" if reason else state.ended or state.death


def _short(image_id: str) -> str:
    return image_id.removeprefix("sha256:")[:12]
