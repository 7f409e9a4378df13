"""Taking one node through the steps of its action, with its record kept true."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from collections.abc import Iterable
from typing import Any, TypeVar

import attrs

from raycluster_sdk.errors import CommandError, CommandTimeoutError, RayClusterError
from raycluster_sdk.events import (
    ActionFinished,
    ActionStarted,
    StepFinished,
    StepStarted,
)
from raycluster_sdk.model.kept import Kept, Notes
from raycluster_sdk.model.lease import Lease
from raycluster_sdk.model.plan import Action, ActionKind
from raycluster_sdk.model.record import Fields, Record
from raycluster_sdk.model.result import Timing
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.model.steps import COMMAND_SETTINGS, Step
from raycluster_sdk.node import steps
from raycluster_sdk.updater.decide.conflicts import evictees
from raycluster_sdk.updater.decide.fields import fields_of
from raycluster_sdk.updater.decide.intent import Leave, Retire, Teardown
from raycluster_sdk.updater.decide.serve import had_serve
from raycluster_sdk.updater.decide.steps import RECORDED, WHEN_READY
from raycluster_sdk.updater.decide.volumes import (
    deletes_volumes,
    known_volumes,
    record_with_volumes,
)
from raycluster_sdk.updater.execute.building import build
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.draining import await_drivers, drain
from raycluster_sdk.updater.execute.machines import acquire
from raycluster_sdk.updater.execute.perform import perform
from raycluster_sdk.updater.execute.resuming import after_resuming, before_resuming
from raycluster_sdk.updater.execute.serve import leave_door, sync_serve
from raycluster_sdk.updater.execute.services import sync_services
from raycluster_sdk.updater.execute.starting import start_head, start_worker
from raycluster_sdk.updater.execute.storage import prove_before_start
from raycluster_sdk.updater.execute.supervising import supervise_new_machine
from raycluster_sdk.updater.observe.local_files import mount_source

Result = TypeVar("Result")
# The node's settings are still in force during these, so its record keeps them.
_HARMLESS = (Step.PULL, Step.TRIAL, Step.DRAIN)
_LONGEST_REASON = 200


class NodeRun:
    def __init__(self, context: ApplyContext, action: Action) -> None:
        self.action = action
        self.name = action.node
        self.remaining = collections.deque(action.steps)
        self.started = False
        # Whether the node is no longer as it was.
        self.touched = False
        # The steps that were begun, whether or not they succeeded.
        self.begun: set[Step] = set()
        self.kept: list[Kept] = []
        self._unsent: Record | None = None
        self._context = context
        self._spec = context.snapshot.specs[action.node]

    @property
    def done(self) -> bool:
        return self.started and not self.remaining

    def steps_through(self, until: Step | None) -> list[Step]:
        """The remaining steps up to and with `until`; by default, all that can be taken now."""
        steps = list(self.remaining)
        if until is None:
            return [step for step in steps if step not in WHEN_READY]
        return steps[: steps.index(until) + 1] if until in steps else []

    async def advance(self, until: Step | None) -> None:
        context, kind = self._context, self.action.kind
        if self.done:
            return
        if not self.started:
            context.emit(ActionStarted(context.cluster, self.name, kind))
            if not self.remaining:
                await self._begin()
            self.started = True
        for step in self.steps_through(until):
            await self._step(step)
            self.remaining.popleft()
        if self.done:
            context.emit(ActionFinished(context.cluster, self.name, kind))

    async def _step(self, step: Step) -> None:
        context, head = self._context, self._context.head
        if not self._spec.is_head and step is Step.START:
            await head.wait(head.running)
        elif not self._spec.is_head and step in (Step.INITIALIZE, Step.SETUP):
            await head.wait(head.addressed)
        began = context.elapsed()
        context.emit(StepStarted(context.cluster, self.name, step))
        # A build changes nothing that runs, but on a new node it leaves the first files.
        leaves_unchanged = step in _HARMLESS or (
            step is Step.BUILD and context.states[self.name].has_own_things
        )
        if not (leaves_unchanged or self.touched or step in (Step.RELEASE, Step.ACQUIRE)):
            await self._begin(with_step=self.action.kind is ActionKind.SYNC)
        self.begun.add(step)
        try:
            await self._do(step)
        finally:
            context.timings.append(Timing(self.name, step, began, context.elapsed()))
        context.emit(StepFinished(context.cluster, self.name, step, context.elapsed() - began))

    async def _do(self, step: Step) -> None:
        """A step that takes no arguments, and tells the record nothing, needs no case here."""
        context = self._context
        match step:
            case Step.RELEASE:
                await context.jobs.before_release(self.name)
                await context.requests.release(self._spec)
                context.states[self.name] = NodeState(lease=Lease())
            case Step.ACQUIRE:
                await acquire(context, self.name)
                await self._begin()
                await supervise_new_machine(context, self.name)
            case Step.EVICT:
                await self._perform(steps.Evict(evictees(context.snapshot, self.name)))
            case Step.PULL:
                async with context.peers.taking(self.name, step) as peers:
                    await self._perform(steps.Pull(peers), after=self._without(step))
            case Step.FILES:
                async with context.peers.taking(self.name, step) as peers:
                    sync = steps.SyncFiles(peers)
                    self._report(await self._perform(sync, after=self._without(step)))
            case Step.BUILD:
                await build(context, self.name)
            case Step.TRIAL:
                if versions := await self._perform(steps.TryOut()):
                    context.built[self.name] = versions
            case Step.DRAIN:
                has_work = context.busy and context.states[self.name].raylet
                if has_work and await await_drivers(context, self.name):
                    await self._mark_drained()
                    await drain(context, self.name)
            case Step.PRE_STOP:
                await self._run_pre_stop()
            case Step.STOP:
                await self._stop()
            case Step.CONTAINER | Step.RESUME:
                self._report(await self._perform(steps.STEP_TYPES[step]()) or ())
                state = await context.refresh(self.name)
                if self._spec.is_head:
                    context.head.learn(state)
                made = state.container and state.container.id
                await self._finish(step, container_id=made, fields=self._fields())
            case Step.START:
                facts, image = await self._start(), self._spec.settings.image
                container = context.states[self.name].container
                ran = (image, container.image_id) if image and container else None
                await self._finish(step, **facts, build=ran)
                if self._spec.is_head:
                    context.head.ready.set()
            case Step.SERVICES:
                await sync_services(context, self.name)
                await self._finish(step)
            case Step.SERVE:
                await sync_serve(context, self.name)
                await self._finish(step)
            case Step.RETIRE:
                if had_serve(context.states[self.name]):
                    driver = context.provider.driver(context.node(self.name))
                    await leave_door(driver.door(), self._spec)
                self._report(await self._perform(steps.Retire()))
                context.states[self.name] = NodeState(has_other_side=True)
            case Step.REMOVE:
                await self._remove()
            case _ if step in COMMAND_SETTINGS:
                await self._run_commands(step)
            case _:
                await self._perform(steps.STEP_TYPES[step](), after=self._without(step))

    async def _run_commands(self, step: Step) -> None:
        commands = self._spec.settings.commands(step)
        left = range(dict(self.action.resume).get(step, 0), len(commands))
        for index in left:
            after = self._without(step)
            if index + 1 < len(commands):
                finished = {**self._record.finished, step: index + 1}
                after = attrs.evolve(self._record, finished=finished)
            await self._perform(steps.command_step(step, commands[index]), after=after)
        if not left:
            await self._finish(step)

    async def _stop(self) -> None:
        context = self._context
        state = context.states[self.name]
        if state.record and state.record.serving:
            await self._save(serving=False)
        if state.head or self._spec.is_head:
            context.head.former_runs = False
        resumes = self._spec.is_head and not context.diff.starts_new_epoch
        if not state.lacks_machine:
            await context.jobs.before_stop(self.name)
            is_final = isinstance(context.diff.intent, Teardown | Retire)
            # A removal decides for itself what it keeps.
            keeping = Step.REMOVE not in self.action.steps
            self._report(await self._perform(steps.Stop(is_final or not resumes, keeping)) or ())

    def _without(self, step: Step) -> Record | None:
        """The record once the step has succeeded; None if records do not list it."""
        if step not in RECORDED:
            return None
        record = self._record
        return attrs.evolve(
            record,
            pending=tuple(each for each in record.pending if each is not step),
            finished={each: n for each, n in record.finished.items() if each is not step},
        )

    async def _finish(self, step: Step, **facts: Any) -> None:
        record = attrs.evolve(self._without(step) or self._record, **facts)
        await self._context.records.save(self.name, record)

    async def _remove(self) -> None:
        """Volumes that are kept go into a record, by which `down` finds them."""
        records, states = self._context.records, self._context.states
        keeper, state = self.action.volumes_kept_by, states[self.name]
        if keeper is not None and keeper != self.name:
            heir = record_with_volumes(states[keeper].record, records.roster, state)
            await records.save(keeper, heir)
        if not state.lacks_machine:
            if had_serve(state) or (state.damaged and self._spec.config.serve):
                driver = self._context.provider.driver(self._context.node(self.name))
                await driver.door().remove()
            if deletes_volumes(self._context.diff.intent):
                await self._perform(steps.Remove("deleted"))
            else:
                removed = await self._perform(steps.Remove("whole" if keeper else "sorted"))
                self._report(removed.kept)
                await self._tell_head(removed)
        states[self.name] = NodeState(lease=state.lease)
        await records.leave_word(self.name)
        if keeper == self.name:
            await records.save(self.name, record_with_volumes(None, records.roster, state))

    def _fields(self) -> Fields:
        """With the pins for the node's processors, which the plan may not have known."""
        context, settings = self._context, self._spec.settings
        fields = context.diff.fields[self.name]
        if settings.python_env is None:
            return fields
        built = settings.python_env.on(context.states[self.name].architecture)
        anew = fields_of(attrs.evolve(settings, python_env=built), context.cluster, context.redact)
        return {**fields, "python_env": anew["python_env"]}

    def _report(self, kept: Iterable[Kept]) -> None:
        # Once the machine is given back, nothing else says where the files are.
        lease = self._context.states[self.name].lease
        for each in (attrs.evolve(x, machine=lease.id if lease else "") for x in kept):
            self.kept.append(each)
            self._context.notice(self.name, f"kept {each}")

    async def _tell_head(self, removed: steps.Removed) -> None:
        """A listed host may leave the config, and `down(volumes=True)` must still find it."""
        context, layout = self._context, self._context.snapshot.layout
        hosts = (*removed.hosts, *([layout.member(self._spec)] if removed.kept else ()))
        if hosts and self._spec.login and self.name != layout.head:
            try:
                head = Node(layout.spec(layout.head), NodeState(), Head())
                await context.provider.driver(head).note_kept(Notes(hosts=hosts))
            except RayClusterError as error:
                context.notice(self.name, f"the head has no note of what is kept here: {error}")

    async def _begin(self, *, with_step: bool = False) -> None:
        """Mark as undone all that the action is about to do, now or together with its step."""
        context, settings = self._context, self._spec.settings
        record = context.states[self.name].record
        if self.action.kind is ActionKind.STOP:
            await self._mark_drained()
        elif self.action.kind is not ActionKind.REMOVE:
            record = record or Record(roster=context.records.roster)
            if Step.FILES in self.action.steps:
                mounts = {
                    name: record.mounts[name] if mount.tree.lacking else mount.tree.digest
                    for name, mount in settings.file_mounts.items()
                }
                record = attrs.evolve(record, mounts=mounts, mount_source=mount_source(self._spec))
            ends_epoch = self._spec.is_head and context.diff.starts_new_epoch
            begun = attrs.evolve(
                record,
                fields=self._fields(),
                drain_reason="",
                awaited_replicas=None if context.diff.starts_new_epoch else record.awaited_replicas,
                pending=tuple(x for x in (*self.remaining, *self.action.deferred) if x in RECORDED),
                finished=dict(self.action.resume),
                engines=tuple(dict.fromkeys(filter(None, (*record.engines, settings.engine)))),
                volumes=known_volumes(context.states[self.name]),
                gcs_epoch=None if ends_epoch else record.gcs_epoch,
                serving=self._keeps_serving(record),
            )
            if with_step:
                self._unsent = context.records.signed(self.name, begun)
                context.records.note(self.name, self._unsent)
            else:
                await context.records.save(self.name, begun)
        self.touched = True

    async def _mark_drained(self) -> None:
        """A drained node looks healthy until it leaves, so its record has to tell."""
        if self._record.drain_reason and self.action.kind is not ActionKind.STOP:
            return
        kind, reason = self.action.kind, str(self.action.reasons[0])[:_LONGEST_REASON]
        why = (
            "for a handover" if isinstance(self._context.diff.intent, Leave) else "for maintenance"
        )
        plain = {ActionKind.STOP: why, ActionKind.REMOVE: "to be removed"}
        await self._save(drain_reason=plain.get(kind, f"to {kind}, for {reason}"))

    def _keeps_serving(self, record: Record) -> bool:
        """Whether the head's old Ray, with its jobs, runs on during the next step."""
        if self._context.states[self.name].head is None or record.is_half_started:
            return False
        return Step.STOP in self.remaining and self.remaining[0] is not Step.STOP

    async def _start(self) -> dict[str, Any]:
        context, head = self._context, self._context.head
        state = context.states[self.name]

        async def launch() -> None:
            try:
                for command in self._spec.settings.start_commands or ("",):
                    await self._perform(steps.Start(command, head.gcs_epoch))
            except CommandTimeoutError as error:
                raise await self._give_up_start(error) from None

        await prove_before_start(context, self.name)
        if not self._spec.is_head:
            if self._spec.settings.cluster_synced_files:
                self._report(await self._perform(steps.CopyFromHead(context.node(head.spec.name))))
            await self._save(ports=context.ports.ports(self.name), address=state.address)
            versions = await start_worker(context, self.name, launch)
            return {"gcs_epoch": head.gcs_epoch, "versions": versions}
        if not context.diff.starts_new_epoch:
            await before_resuming(context)
        await self._save(ports=head.ports, address=state.address)
        await start_head(context, self.name, launch)
        if not context.diff.starts_new_epoch:
            await after_resuming(context, self._record)
        has_dashboard = head.facts.dashboard is not None
        if not has_dashboard:
            context.notice(self.name, "Ray runs without its dashboard, so it can take no jobs")
        return {
            "gcs_epoch": head.gcs_epoch,
            "gcs_port": head.facts.gcs_port,
            "has_dashboard": has_dashboard,
            "versions": head.versions,
        }

    async def _give_up_start(self, error: CommandTimeoutError) -> CommandTimeoutError:
        """Leave no half-started Ray behind, and add what its logs say to the error."""
        said = error.output
        with contextlib.suppress(RayClusterError):
            await self._perform(steps.Stop(graceful=False))
            if death := (await self._context.refresh(self.name)).death:
                said += f"\n{self._context.redact(death)}"
        return CommandTimeoutError(self.name, error.step, error.command, None, said)

    async def _run_pre_stop(self) -> None:
        seconds = self._context.limits.pre_stop_timeout_s
        try:
            async with asyncio.timeout(seconds):
                for command in self._spec.settings.pre_stop:
                    try:
                        await self._perform(steps.PreStop(command))
                    except CommandError as error:
                        self._context.notice(self.name, str(error))
        except TimeoutError:
            self._context.notice(self.name, f"pre_stop was cut short after {seconds:g} s")

    async def _perform(
        self, step: steps.NodeStep[Result], *, after: Record | None = None
    ) -> Result:
        records, before, self._unsent = self._context.records, self._unsent, None
        after = after and records.signed(self.name, after)
        result = await perform(self._context, self.name, step, before=before, after=after)
        if after is not None:
            records.note(self.name, after)
        return result

    @property
    def _record(self) -> Record:
        record = self._context.states[self.name].record
        assert record is not None
        return record

    async def _save(self, **changes: Any) -> None:
        await self._context.records.save(self.name, attrs.evolve(self._record, **changes))
