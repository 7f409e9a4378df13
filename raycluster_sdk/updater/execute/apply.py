"""Walking a plan's stages."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from collections.abc import Callable

from raycluster_sdk.concurrency import compute, for_each
from raycluster_sdk.errors import (
    DeadlineError,
    DisruptionError,
    QueuedError,
    RayClusterError,
    UnreachableError,
    some,
)
from raycluster_sdk.events import ApplyFinished, ApplyStarted, Event
from raycluster_sdk.model.plan import Health, Phase, Stage
from raycluster_sdk.model.record import Record, Roster
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.checks.links import Dialer
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.risk import check_undisturbed, work_at_risk
from raycluster_sdk.updater.decide.volumes import is_parked
from raycluster_sdk.updater.execute.checks import can_do_without, check_before_start
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.head import HeadFailed, HeadLink
from raycluster_sdk.updater.execute.health import HealthGate
from raycluster_sdk.updater.execute.machines import Outbid
from raycluster_sdk.updater.execute.mounts import refresh_touched
from raycluster_sdk.updater.execute.node_run import NodeRun
from raycluster_sdk.updater.execute.outcome import Outcome
from raycluster_sdk.updater.execute.peers import PeerGroups
from raycluster_sdk.updater.execute.ports import PortChooser
from raycluster_sdk.updater.execute.resuming import StateLost
from raycluster_sdk.updater.execute.roster import Registrar
from raycluster_sdk.updater.execute.starting import await_bystander
from raycluster_sdk.updater.execute.versions import check_before_stopping
from raycluster_sdk.updater.observe.ray import with_work


class Apply:
    """One attempt at a plan, under the cluster's lock."""

    def __init__(
        self, provider: Provider, diff: Diff, emit: Callable[[Event], None], earlier: Outcome | None
    ) -> None:
        snapshot = diff.snapshot
        self.plan = diff.plan
        self._head = snapshot.layout.head
        self._starting = {each.node for each in self.plan.actions if Step.START in each.steps}
        ports = PortChooser(snapshot)
        head = HeadLink(
            snapshot, ports, restarts=self._head in self._starting, new_epoch=diff.starts_new_epoch
        )
        if any(
            each.node == self._head and Step.ACQUIRE in each.steps for each in self.plan.actions
        ):
            head.addressed.clear()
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
            ports=ports,
            peers=PeerGroups(diff, ports),
            dialer=Dialer(provider),
            registrar=Registrar(provider, snapshot, diff.selection.wanted),
            redact=diff.redact.plus(head.facts.token),
        )
        self.runs = {each.node: NodeRun(self._context, each) for each in self.plan.actions}
        self.outcome = Outcome(self._context, self.runs, earlier)
        self.failed = self.outcome.failed
        self._halted = False
        self._gate = HealthGate(self._context)

    @property
    def roster(self) -> Roster:
        return self._context.registrar.roster

    async def run(self, *, force: bool, on_accept: Callable[[], None]) -> ApplyResult:
        """Walk the stages. `on_accept` is called once the plan can no longer be refused."""
        context, ok = self._context, False
        context.force = force
        context.emit(ApplyStarted(context.cluster, self._head, self.plan))
        try:
            self.outcome.fail_unreachable()
            if context.diff.intent.teardown:
                await self._tear_down()
            else:
                async with contextlib.aclosing(context.peers):
                    await self._change(force, on_accept)
            result = await compute(len(self.runs), self.outcome.result)
            ok = True
            return result
        except asyncio.CancelledError:
            self.outcome.report_losses()
            raise
        except StateLost as lost:
            if lost.head_stopped:
                # The next plan can no longer ask Ray what ran.
                context.interrupted += work_at_risk(context.snapshot, (), ends_all=True)[0]
            raise
        finally:
            context.emit(ApplyFinished(context.cluster, self._head, ok))

    async def _change(self, force: bool, on_accept: Callable[[], None]) -> None:
        context, registrar = self._context, self._context.registrar
        await compute(len(context.snapshot.specs), self._enrol)
        await registrar.publish()
        await refresh_touched(context)
        prepared = await self._run_phase(Phase.PREPARE)
        if not self._halted:
            unfit = await check_before_start(context, force=force)
            for name, error in unfit.items():
                self.outcome.fail(name, error)
            if unfit and not can_do_without(context, self.failed):
                return
            await check_before_stopping(context, force=force)
            if prepared and self._head in self._starting:
                await self._check_for_new_jobs(force)
        python_envs = context.snapshot.layout.files.python_envs.values()
        if python_envs and not self._halted:
            # Not sooner, or a release that fails to build would stay pinned.
            await compute(len(context.snapshot.specs), registrar.revise, python_envs=python_envs)
            await registrar.publish()
        on_accept()
        await self._let_replicas_load(force)
        await self._run_trial(force)
        await self._run_phase(Phase.CHANGE)
        if self._head not in self.failed:
            if self._starting and not self._halted:
                await self._await_bystanders()
            if self.outcome.is_ready():
                await self._run_phase(Phase.READY, even_if_halted=True)
        if removed := self.outcome.removed():
            await compute(len(context.snapshot.specs), registrar.revise, strike=removed)
            try:
                await registrar.publish()
            except RayClusterError as error:
                self.failed.setdefault(self._head, error)

    async def _run_phase(self, phase: Phase, *, even_if_halted: bool = False) -> bool:
        """Tell whether the plan has any stage in it."""
        stages = [stage for stage in self.plan.stages if stage.phase is phase]
        for stage in stages:
            if even_if_halted or not self._halted:
                await self._run_stage(stage)
        return bool(stages)

    async def _let_replicas_load(self, force: bool) -> None:
        """An earlier rollout may have been cut short while it waited for them."""
        context = self._context
        if self._halted or not any(stage.health for stage in self.plan.stages):
            return
        await self._look_for_work()
        if self._gate.is_loading and not force:
            try:
                await self._gate.wait(Health.SETTLED, with_hook=False)
            except DeadlineError as error:
                context.notice(self._head, f"going on, though the cluster was {error}")

    async def _run_trial(self, force: bool) -> None:
        failed = len(self.failed)
        if await self._run_phase(Phase.TRIAL):
            self._halted |= len(self.failed) > failed
            if not self._halted:
                try:
                    await self._check_for_new_jobs(force)
                except DisruptionError as error:
                    self._refuse([self._head], error)

    async def _await_health(self, health: Health, batch: list[str]) -> None:
        context = self._context
        # Force overrides the doubt that an earlier rollout has left, and no other.
        only_doubt = not any(Step.START in self.runs[name].begun for name in batch)
        try:
            await self._gate.pass_batch(health, batch, skip=only_doubt and context.force)
        except DeadlineError as error:
            if context.diff.intent.is_rollback:
                context.notice(self._head, f"the rollback goes on, though the cluster was {error}")
            else:
                changed = some(batch)
                remedy = "\nMend the cause, change those nodes back, or go on with force=True."
                problem = f"after {changed}, the cluster was {error}"
                self._refuse(batch, DeadlineError(problem + remedy * only_doubt))

    def _refuse(self, names: list[str], error: RayClusterError) -> None:
        self._halted = self.outcome.refused = True
        for name in names:
            self.outcome.fail(name, error)

    async def _check_for_new_jobs(self, force: bool) -> None:
        """Pulling, or a trial, may have taken minutes."""
        context = self._context
        if context.snapshot.work is None:
            return
        try:
            now = await with_work(context.provider, context.snapshot)
        except UnreachableError:
            if force:
                return
            raise
        stopped = {each.node for each in self.plan.actions if Step.STOP in each.steps}
        ends_all = context.diff.starts_new_epoch
        self.outcome.at_risk, killed = work_at_risk(now, stopped, ends_all=ends_all)
        if not force:
            check_undisturbed(killed)

    def _enrol(self) -> None:
        """A member is written in before it is touched."""
        context, snapshot = self._context, self._context.snapshot
        members = [
            name
            for name, state in snapshot.states.items()
            if (name in self.runs and self.runs[name].action.steps)
            or (state.present and not snapshot.is_foreign(name) and not is_parked(state))
        ]
        intent, selection = context.diff.intent, context.diff.selection
        # A change to a few nodes leaves the rest as it is, whatever this client's config says.
        partial = intent.only is not None or intent.cordon is not None
        others = context.registrar.roster.cordoned if partial or intent.group else ()
        context.registrar.revise(
            add=members,
            targets=None if partial else selection.targets,
            cordoned=sorted({*others, *selection.cordoned}),
        )

    async def _tear_down(self) -> None:
        snapshot, registrar = self._context.snapshot, self._context.registrar
        for stage in self.plan.stages:
            await self._run_stage(stage)
        # A note on the head leads a later `down` to these, whatever its config lists.
        strays = [name for name in self.failed if name in snapshot.members]
        if strays and self._head in snapshot.states and self._head not in self.failed:
            registrar.revise(add=strays, strike=self.outcome.removed())
            await registrar.save(self._head, Record(roster=registrar.roster))

    async def _run_stage(self, stage: Stage) -> None:
        runs = [self.runs[name] for name in stage.nodes if name not in self.failed]
        if any(Step.DRAIN in run.steps_through(stage.until) for run in runs):
            await self._look_for_work()

        async def advance(run: NodeRun) -> None:
            try:
                await run.advance(stage.until)
            except HeadFailed:
                self._halted = True
            except (StateLost, Outbid):
                raise
            except DisruptionError as error:
                self._refuse([run.name], error)
            except Exception as error:
                self.outcome.fail(run.name, error)
                # A host that goes away holds up nobody, unless our change may have done it.
                lost = isinstance(error, UnreachableError) and error.node == run.name
                lost |= isinstance(error, QueuedError)
                suspect = stage.rolling and (run.touched or Step.DRAIN in run.begun)
                self._halted |= not lost or run.name == self._head or suspect

        # The head goes first, or workers that wait for it could fill every slot.
        await for_each(sorted(runs, key=lambda run: run.name != self._head), advance)
        changed = [run.name for run in runs if run.touched and run.name not in self.failed]
        if stage.health and changed and not self._halted:
            await self._await_health(stage.health, changed)

    async def _look_for_work(self) -> None:
        context = self._context
        try:
            runs = context.head.ready.is_set() or context.head.former_runs
            api = await context.api() if runs else None
            work = await api.work() if api else None
        except UnreachableError:
            work = None
        context.busy = work is None or any(not each.internal for each in work)
        context.with_drivers = {each.node for each in work or () if each.driver and each.node}
        if work is not None:
            self._gate.note(work)

    async def _await_bystanders(self) -> None:
        context, snapshot = self._context, self._context.snapshot
        try:
            api = await context.api()
            alive = {node.node_id for node in await api.nodes()} if api else None
        except UnreachableError as error:
            self.outcome.fail(self._head, error)
            return

        async def wait(name: str) -> None:
            try:
                await await_bystander(context, name)
            except Exception as error:
                self.outcome.fail(name, error)

        missing = [
            name
            for name in context.diff.selection.wanted
            if context.diff.intent.concerns(snapshot.layout, name) and name not in self.failed
            if (raylet := context.states[name].raylet) and alive is not None
            if raylet.node_id not in alive
        ]
        await for_each(missing, wait)
