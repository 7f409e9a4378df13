"""Taking one node through the steps of its action, with its record kept true."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from typing import Any

import attrs

from raycluster_sdk.errors import CommandError, CommandTimeoutError, RayClusterError
from raycluster_sdk.events import (
    ActionFinished,
    ActionStarted,
    StepFinished,
    StepStarted,
)
from raycluster_sdk.model.lease import Lease
from raycluster_sdk.model.plan import Action, ActionKind
from raycluster_sdk.model.record import Record
from raycluster_sdk.model.result import Timing
from raycluster_sdk.model.state import NodeState
from raycluster_sdk.model.steps import RECORDED, Step
from raycluster_sdk.updater.decide.conflicts import evictees
from raycluster_sdk.updater.decide.volumes import known_volumes, record_with_volumes
from raycluster_sdk.updater.execute.building import build
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.draining import await_drivers, drain
from raycluster_sdk.updater.execute.machines import acquire
from raycluster_sdk.updater.execute.peers import SHARED_STEPS
from raycluster_sdk.updater.execute.perform import perform
from raycluster_sdk.updater.execute.resuming import after_resuming, before_resuming
from raycluster_sdk.updater.execute.starting import start_head, start_worker
from raycluster_sdk.updater.observe.local_files import mount_source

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
        self._context = context
        self._spec = context.snapshot.specs[action.node]

    @property
    def done(self) -> bool:
        return self.started and not self.remaining

    def steps_through(self, until: Step | None) -> list[Step]:
        """The remaining steps up to and with `until`; by default, all but `on_ready`."""
        steps = list(self.remaining)
        if until is None:
            return [step for step in steps if step is not Step.ON_READY]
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
            step is Step.BUILD and context.states[self.name].present
        )
        if not (leaves_unchanged or self.touched or step in (Step.RELEASE, Step.ACQUIRE)):
            await self._begin()
        self.begun.add(step)
        try:
            await self._do(step)
        finally:
            context.timings.append(Timing(self.name, step, began, context.elapsed()))
        context.emit(StepFinished(context.cluster, self.name, step, context.elapsed() - began))

    async def _do(self, step: Step) -> None:
        context, settings = self._context, self._spec.settings
        facts: dict[str, Any] = {}
        if step is Step.DRAIN:
            has_work = context.busy and context.states[self.name].raylet
            if has_work and await await_drivers(context, self.name):
                await self._mark_drained()
                await drain(context, self.name)
        elif step is Step.BUILD:
            await build(context, self.name)
        elif step is Step.RELEASE:
            await self._perform(step)
            context.states[self.name] = NodeState(lease=Lease())
            return
        elif step is Step.ACQUIRE:
            await acquire(context, self.name)
            await self._begin()
        elif step is Step.PRE_STOP:
            await self._run_pre_stop()
        elif step is Step.START:
            facts = await self._start()
        elif commands := settings.commands(step):
            for count in range(dict(self.action.resume).get(step, 0), len(commands)):
                await self._perform(step, command=commands[count])
                if count + 1 < len(commands):
                    await self._save(finished={**self._record.finished, step: count + 1})
        elif step is Step.EVICT:
            await self._perform(step, strangers=evictees(context.snapshot, self.name))
        elif step is Step.STOP:
            if (record := context.states[self.name].record) and record.serving:
                await self._save(serving=False)
            if context.states[self.name].head or self._spec.is_head:
                context.head.former_runs = False
            resumes = self._spec.is_head and not context.diff.starts_new_epoch
            await self._perform(step, graceful=context.diff.intent.teardown or not resumes)
        elif step is Step.REMOVE:
            await self._remove()
        elif step in SHARED_STEPS:
            async with context.peers.taking(self.name, step) as peers:
                await self._perform(step, peers=peers)
        else:
            await self._perform(step)
        if step in (Step.CONTAINER, Step.RESUME):
            state = await context.refresh(self.name)
            if self._spec.is_head:
                context.head.learn(state)
            facts = {"container_id": state.container and state.container.id}
        if step in RECORDED or facts:
            record = self._record
            await self._save(
                pending=tuple(each for each in record.pending if each is not step),
                finished={each: n for each, n in record.finished.items() if each is not step},
                **facts,
            )
        if step is Step.START and self._spec.is_head:
            context.head.ready.set()

    async def _remove(self) -> None:
        """Volumes that are kept go into a record, by which `down` finds them."""
        registrar, states = self._context.registrar, self._context.states
        keeper, state = self.action.volumes_kept_by, states[self.name]
        if keeper is not None and keeper != self.name:
            heir = record_with_volumes(states[keeper].record, registrar.roster, state)
            await registrar.save(keeper, heir)
        await self._perform(Step.REMOVE, keep_volumes=keeper is not None)
        states[self.name] = NodeState(lease=state.lease)
        if keeper == self.name:
            await registrar.save(self.name, record_with_volumes(None, registrar.roster, state))

    async def _begin(self) -> None:
        """Mark as undone all that the action is about to do."""
        context, settings = self._context, self._spec.settings
        record = context.states[self.name].record
        if self.action.kind is ActionKind.STOP:
            await self._mark_drained()
        elif self.action.kind is not ActionKind.REMOVE:
            record = record or Record(roster=context.registrar.roster)
            if Step.FILES in self.action.steps:
                mounts = {name: mount.tree.digest for name, mount in settings.file_mounts.items()}
                record = attrs.evolve(record, mounts=mounts, mount_source=mount_source(self._spec))
            ends_epoch = self._spec.is_head and context.diff.starts_new_epoch
            begun = attrs.evolve(
                record,
                fields=context.diff.fields[self.name],
                drain_reason="",
                awaited_replicas=None if context.diff.starts_new_epoch else record.awaited_replicas,
                pending=tuple(step for step in self.remaining if step in RECORDED),
                finished=dict(self.action.resume),
                engines=tuple(dict.fromkeys(filter(None, (*record.engines, settings.engine)))),
                volumes=known_volumes(context.states[self.name]),
                life=None if ends_epoch else record.gcs_epoch,
                serving=self._keeps_serving(record),
            )
            await context.registrar.save(self.name, begun)
        self.touched = True

    async def _mark_drained(self) -> None:
        """A drained node looks healthy until it leaves, so its record has to tell."""
        if self._record.drain_reason and self.action.kind is not ActionKind.STOP:
            return
        kind, reason = self.action.kind, str(self.action.reasons[0])[:_LONGEST_REASON]
        plain = {ActionKind.STOP: "for maintenance", ActionKind.REMOVE: "to be removed"}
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
                    await self._perform(Step.START, command=command, life=head.gcs_epoch)
            except CommandTimeoutError as error:
                raise await self._give_up_start(error) from None

        if not self._spec.is_head:
            if self._spec.settings.cluster_synced_files:
                await self._perform(Step.COPY_FROM_HEAD, head=context.node(head.spec.name))
            await self._save(ports=context.ports.ports(self.name))
            versions = await start_worker(context, self.name, launch)
            return {"life": head.gcs_epoch, "versions": versions}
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
            "life": head.gcs_epoch,
            "gcs_port": head.facts.gcs_port,
            "has_dashboard": has_dashboard,
            "versions": head.versions,
        }

    async def _give_up_start(self, error: CommandTimeoutError) -> CommandTimeoutError:
        """Leave no half-started Ray behind, and add what its logs say to the error."""
        said = error.output
        with contextlib.suppress(RayClusterError):
            await self._perform(Step.STOP, graceful=False)
            if death := (await self._context.refresh(self.name)).death:
                said += f"\n{self._context.redact(death)}"
        return CommandTimeoutError(self.name, error.step, error.command, None, said)

    async def _run_pre_stop(self) -> None:
        seconds = self._context.limits.pre_stop_timeout_s
        try:
            async with asyncio.timeout(seconds):
                for command in self._spec.settings.pre_stop:
                    try:
                        await self._perform(Step.PRE_STOP, command=command)
                    except CommandError as error:
                        self._context.notice(self.name, str(error))
        except TimeoutError:
            self._context.notice(self.name, f"pre_stop was cut short after {seconds:g} s")

    async def _perform(self, step: Step, **details: Any) -> None:
        await perform(self._context, self.name, step, **details)

    @property
    def _record(self) -> Record:
        record = self._context.states[self.name].record
        assert record is not None
        return record

    async def _save(self, **changes: Any) -> None:
        await self._context.registrar.save(self.name, attrs.evolve(self._record, **changes))
