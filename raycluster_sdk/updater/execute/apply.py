"""Walking a plan's stages."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Callable

from raycluster_sdk.concurrency import compute, for_each
from raycluster_sdk.errors import ApplyError, RayClusterError, UnreachableError
from raycluster_sdk.events import ActionFailed, ApplyFinished, ApplyStarted, Event
from raycluster_sdk.model.plan import ActionKind, Stage
from raycluster_sdk.model.record import Member, Record
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide import schedule
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.head import HeadFailed, HeadLink
from raycluster_sdk.updater.execute.node_run import NodeRun
from raycluster_sdk.updater.execute.roster import Registrar
from raycluster_sdk.updater.execute.starting import await_bystander
from raycluster_sdk.updater.execute.versions import check_before_stopping
from raycluster_sdk.updater.observe.survey import ask_for_work
from raycluster_sdk.updater.planner import check_undisturbed


class Apply:
    """One attempt at a plan, under the cluster's lock."""

    def __init__(self, provider: Provider, diff: Diff, emit: Callable[[Event], None]) -> None:
        snapshot = diff.snapshot
        self.plan = diff.plan
        self._head = snapshot.layout.head
        self._starting = {each.node for each in self.plan.actions if Step.START in each.steps}
        head = HeadLink(
            snapshot, restarts=self._head in self._starting, new_epoch=diff.starts_new_epoch
        )
        workers = self._starting - {self._head}
        machines = collections.Counter(snapshot.states[name].machine for name in workers)
        self._context = ApplyContext(
            shared_machines={
                name: asyncio.Lock() for name, n in machines.items() if name and n > 1
            },
            provider=provider,
            diff=diff,
            emit=emit,
            head=head,
            registrar=Registrar(provider, snapshot, diff.selection.wanted),
            redact=diff.redact.plus(head.facts.token),
        )
        self.runs = {each.node: NodeRun(self._context, each) for each in self.plan.actions}
        self.failed = {name: snapshot.unreachable[name] for name, _ in self.plan.unreachable}
        self._halted = False

    @property
    def members(self) -> tuple[Member, ...]:
        return self._context.registrar.roster.members

    async def run(self, *, force: bool) -> ApplyResult:
        context, ok = self._context, False
        context.emit(ApplyStarted(context.cluster, self._head, self.plan))
        try:
            for name, error in list(self.failed.items()):
                self._fail(name, error)
            if context.diff.intent.teardown:
                await self._tear_down()
            else:
                await self._change(force)
            result = await compute(len(self.runs), self._result)
            ok = True
            return result
        finally:
            context.emit(ApplyFinished(context.cluster, self._head, ok))

    async def _change(self, force: bool) -> None:
        context, registrar = self._context, self._context.registrar
        await compute(len(context.snapshot.specs), self._enrol)
        await registrar.publish()
        stages = {stage.name: stage for stage in self.plan.stages}
        if schedule.PREPARE in stages:
            await self._run_stage(stages[schedule.PREPARE])
        if not self._halted:
            await check_before_stopping(context, force=force)
            if schedule.PREPARE in stages and self._head in self._starting and not force:
                await self._check_for_new_jobs()
        for stage in self.plan.stages:
            if stage.name not in (schedule.PREPARE, schedule.READY) and not self._halted:
                await self._run_stage(stage)
        if self._head not in self.failed:
            if self._starting and not self._halted:
                await self._await_bystanders()
            if schedule.READY in stages and self._is_ready():
                await self._run_stage(stages[schedule.READY])
        if removed := self._removed():
            await compute(len(context.snapshot.specs), registrar.revise, strike=removed)
            try:
                await registrar.publish()
            except RayClusterError as error:
                self.failed.setdefault(self._head, error)

    async def _check_for_new_jobs(self) -> None:
        """Pulling may have taken minutes."""
        context = self._context
        if context.snapshot.alive is not None:
            await ask_for_work(context.provider, context.snapshot)
            check_undisturbed(context.diff.work_at_risk(self.plan.actions)[1])

    def _enrol(self) -> None:
        """A member is written in before it is touched."""
        snapshot = self._context.snapshot
        members = [
            name
            for name, state in snapshot.states.items()
            if (name in self.runs and self.runs[name].action.steps)
            or (state.present and not snapshot.is_foreign(name))
        ]
        self._context.registrar.revise(add=members, targets=self._context.diff.selection.targets)

    async def _tear_down(self) -> None:
        snapshot, registrar = self._context.snapshot, self._context.registrar
        for stage in self.plan.stages:
            await self._run_stage(stage)
        # A note on the head leads a later `down` to these, whatever its config lists.
        strays = [name for name in self.failed if name in snapshot.members]
        if strays and self._head in snapshot.states and self._head not in self.failed:
            registrar.revise(add=strays, strike=self._removed())
            await registrar.save(self._head, Record(roster=registrar.roster))

    async def _run_stage(self, stage: Stage) -> None:
        runs = [self.runs[name] for name in stage.nodes if name not in self.failed]
        if stage.until is None and any(Step.DRAIN in run.remaining for run in runs):
            await self._look_for_work()

        async def advance(run: NodeRun) -> None:
            try:
                await run.advance(stage.until)
            except HeadFailed:
                self._halted = True
            except RayClusterError as error:
                self._fail(run.name, error)
                # A host that goes away holds up nobody, unless our change may have done it.
                lost = isinstance(error, UnreachableError) and error.node == run.name
                suspect = stage.name in (schedule.CANARY, schedule.BATCH) and run.touched
                self._halted |= not lost or run.name == self._head or suspect

        # The head goes first, since workers that wait for it hold their lanes.
        await for_each(sorted(runs, key=lambda run: run.name != self._head), advance)

    async def _look_for_work(self) -> None:
        context = self._context
        try:
            api = await context.api() if context.head.ready.is_set() else None
            context.busy = api is None or bool(await api.work())
        except UnreachableError:
            context.busy = True

    async def _await_bystanders(self) -> None:
        context, snapshot = self._context, self._context.snapshot
        try:
            api = await context.api()
            alive = {node.node_id for node in await api.nodes()} if api else None
        except UnreachableError as error:
            self._fail(self._head, error)
            return

        async def wait(name: str) -> None:
            try:
                await await_bystander(context, name)
            except RayClusterError as error:
                self._fail(name, error)

        missing = [
            name
            for name in context.diff.selection.wanted
            if context.diff.concerns(name) and name not in self.failed
            if (raylet := snapshot.states[name].raylet) and alive is not None
            if raylet.node_id not in alive
        ]
        await for_each(missing, wait)

    def _fail(self, name: str, error: RayClusterError) -> None:
        context = self._context
        self.failed[name] = error
        if name == self._head:
            context.head.fail()
        if name in self.runs:
            kind = self.runs[name].action.kind
            context.emit(ActionFailed(context.cluster, name, kind, context.redact(str(error))))
        else:
            context.notice(name, str(error))

    def _removed(self) -> set[str]:
        runs = self.runs.values()
        return {run.name for run in runs if run.action.kind is ActionKind.REMOVE and run.done}

    def _skipped(self) -> list[str]:
        return [name for name, run in self.runs.items() if not run.done and name not in self.failed]

    def _is_ready(self) -> bool:
        """Whether the wanted nodes are in place, or as many as `min_ready` asks for."""
        workers, least = self._context.diff.selection.wanted[1:], self._context.limits.min_ready
        only_hooks_left = all(
            list(self.runs[name].remaining) == [Step.ON_READY] for name in self._skipped()
        )
        ready = sum(name not in self.failed for name in workers)
        enough = ready == len(workers) or (least is not None and ready >= least)
        return self._head not in self.failed and only_hooks_left and enough

    def _good_enough(self) -> bool:
        intent = self._context.diff.intent
        lenient = self._context.limits.min_ready is not None and not (
            intent.teardown or intent.group
        )
        return not self.failed or (lenient and self._is_ready())

    def _result(self) -> ApplyResult:
        context = self._context
        runs = self.runs.items()
        succeeded = tuple(name for name, run in runs if run.done and name not in self.failed)
        if not self._good_enough():
            raise ApplyError(self.failed, succeeded, self._skipped()) from next(
                iter(self.failed.values()), None
            )
        lost = self.plan.at_risk if self.plan.loses_state else self.plan.killed_jobs
        return ApplyResult(
            plan=self.plan,
            succeeded=succeeded,
            failed=self.failed,
            interrupted=(*lost, *context.interrupted),
            timings=tuple(context.timings),
            seconds=context.elapsed(),
        )
