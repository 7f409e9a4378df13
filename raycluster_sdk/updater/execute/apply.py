"""Walking a plan's stages."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from collections.abc import Callable, Iterable

from raycluster_sdk.concurrency import compute, for_each
from raycluster_sdk.errors import (
    ApplyError,
    DisruptionError,
    QueuedError,
    RayClusterError,
    UnreachableError,
)
from raycluster_sdk.events import ApplyFinished, ApplyStarted, Event
from raycluster_sdk.model.plan import Phase, Stage
from raycluster_sdk.model.record import Record, Roster
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.runners.platform import caller_name
from raycluster_sdk.updater.checks.links import Dialer
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.intent import Converge, Retire, Scale, Teardown
from raycluster_sdk.updater.decide.ports import PortChooser
from raycluster_sdk.updater.decide.risk import work_at_risk
from raycluster_sdk.updater.decide.temporary import after_change
from raycluster_sdk.updater.decide.volumes import is_parked
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.gates import Gates
from raycluster_sdk.updater.execute.head import HeadFailed, HeadLink
from raycluster_sdk.updater.execute.machines import MachinesTaken
from raycluster_sdk.updater.execute.mounts import refresh_touched
from raycluster_sdk.updater.execute.node_run import NodeRun
from raycluster_sdk.updater.execute.outcome import Outcome
from raycluster_sdk.updater.execute.peers import PeerGroups
from raycluster_sdk.updater.execute.resuming import StateLost
from raycluster_sdk.updater.execute.roster import RecordWriter
from raycluster_sdk.updater.lock import ClusterLock


class Apply:
    """One attempt at a plan, under the cluster's lock."""

    def __init__(
        self,
        provider: Provider,
        lock: ClusterLock,
        diff: Diff,
        emit: Callable[[Event], None],
        earlier: Outcome | None,
    ) -> None:
        snapshot = diff.snapshot
        self.plan = diff.plan
        self._head = snapshot.layout.head
        starting = {each.node for each in self.plan.actions if Step.START in each.steps}
        ports = PortChooser(snapshot, self.plan.actions)
        head = HeadLink(
            snapshot, ports, restarts=self._head in starting, new_epoch=diff.starts_new_epoch
        )
        if any(
            each.node == self._head and Step.ACQUIRE in each.steps for each in self.plan.actions
        ):
            head.addressed.clear()
        workers = starting - {self._head}
        machines = collections.Counter(snapshot.states[name].machine for name in workers)
        self._context = ApplyContext(
            shared_machines={
                name: asyncio.Lock() for name, n in machines.items() if name and n > 1
            },
            provider=provider,
            diff=diff,
            lock=lock,
            emit=emit,
            head=head,
            ports=ports,
            peers=PeerGroups(diff, ports),
            dialer=Dialer(provider),
            records=RecordWriter(provider, snapshot, diff.selection.wanted),
            redact=diff.redact.plus(head.facts.token),
        )
        self.runs = {each.node: NodeRun(self._context, each) for each in self.plan.actions}
        self.outcome = Outcome(self._context, self.runs, earlier)
        self.failed = self.outcome.failed
        self._gates = Gates(self._context, self.outcome)

    @property
    def records(self) -> RecordWriter:
        return self._context.records

    @property
    def roster(self) -> Roster:
        return self._context.records.roster

    async def run(self, on_accept: Callable[[], None]) -> ApplyResult:
        """Walk the stages. `on_accept` is called once the plan can no longer be refused."""
        context, ok = self._context, False
        context.emit(ApplyStarted(context.cluster, self._head, self.plan))
        try:
            self.outcome.fail_unreachable()
            if isinstance(context.diff.intent, Teardown):
                await self._tear_down()
            elif isinstance(context.diff.intent, Retire):
                for stage in self.plan.stages:
                    await self._run_stage(stage)
            else:
                async with contextlib.aclosing(context.peers):
                    await self._change(on_accept)
                await context.jobs.finish()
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

    async def prepare(self) -> None:
        """Walk a plan that only pulls, builds and checks. No record changes."""
        context = self._context
        context.emit(ApplyStarted(context.cluster, self._head, self.plan))
        try:
            async with contextlib.aclosing(context.peers):
                await self._walk(self.plan.stages)
        finally:
            context.emit(ApplyFinished(context.cluster, self._head, not self.failed))
        if self.outcome.halted:
            raise ApplyError(self.failed) from next(iter(self.failed.values()), None)

    async def _change(self, on_accept: Callable[[], None]) -> None:
        context, records, outcome = self._context, self._context.records, self.outcome
        size, stages = len(context.snapshot.specs), self.plan.stages
        if isinstance(context.diff.intent, Converge) and context.snapshot.why_down:
            await context.requests.set_down(context.snapshot, False)
            records.begin_anew()
        await compute(size, self._enrol)
        await records.publish()
        await refresh_touched(context)
        await self._walk(stage for stage in stages if stage.phase is Phase.PREPARE)
        if outcome.refused:
            return
        python_envs = context.snapshot.layout.files.python_envs.values()
        if python_envs and not outcome.halted:
            # Not sooner, or a release that fails to build would stay pinned.
            await compute(size, records.revise, python_envs=python_envs)
            await records.publish()
        on_accept()
        await self._walk(stage for stage in stages if stage.phase is not Phase.PREPARE)
        before = records.roster
        await compute(size, self._conclude)
        if records.roster != before:
            try:
                await records.publish()
            except RayClusterError as error:
                self.failed.setdefault(self._head, error)

    async def _walk(self, stages: Iterable[Stage]) -> None:
        for stage in stages:
            # `min_ready` may call a cluster ready whose rollout has halted.
            if self.outcome.is_ready() if stage.phase is Phase.READY else not self.outcome.halted:
                await (self._gates.check(stage) if stage.gate else self._run_stage(stage))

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
        others = () if isinstance(intent, Converge) else context.records.roster.cordoned
        users = context.records.roster.users
        if self.plan if users else isinstance(intent, Converge) or snapshot.roster is None:
            context.records.mark_user(caller_name())
        context.records.mark_temporary(after_change(context.diff))
        context.records.revise(
            add=members,
            targets=selection.targets if isinstance(intent, Converge | Scale) else None,
            cordoned=sorted({*others, *selection.cordoned}),
        )

    def _conclude(self) -> None:
        """Bring the roster up to what the stages have done."""
        context, outcome = self._context, self.outcome
        done = {name: run.begun.difference(run.remaining) for name, run in self.runs.items()}
        settled = {name for name in done if Step.ACQUIRE in done[name]}
        if isinstance(context.diff.intent, Converge) and not outcome.halted:
            settled.update(context.states)
        context.records.revise(
            strike=outcome.removed(),
            stopped={name for name in done if Step.STOP in done[name]},
            settled=settled,
        )

    async def _tear_down(self) -> None:
        snapshot, records = self._context.snapshot, self._context.records
        await self._context.requests.set_down(snapshot, True)
        await records.mark_down([name for name, run in self.runs.items() if run.remaining])
        for stage in self.plan.stages:
            await self._run_stage(stage)
        # A note on the head leads a later `down` to these, whatever its config lists.
        strays = [name for name in self.failed if name in snapshot.members]
        if strays and self._head in snapshot.states and self._head not in self.failed:
            records.revise(
                add=strays, strike=self.outcome.removed() - (records.witnesses - {self._head})
            )
            await records.save(self._head, Record(roster=records.roster))

    async def _run_stage(self, stage: Stage) -> None:
        outcome = self.outcome
        runs = [self.runs[name] for name in stage.nodes if name not in self.failed]
        if any(Step.DRAIN in run.steps_through(stage.until) for run in runs):
            await self._gates.look_for_work()

        async def advance(run: NodeRun) -> None:
            try:
                await run.advance(stage.until)
            except HeadFailed:
                outcome.halted = True
            except (StateLost, MachinesTaken):
                raise
            except DisruptionError as error:
                outcome.refuse({run.name: error})
            except Exception as error:
                outcome.fail(run.name, error)
                # A host that goes away holds up nobody, unless our change may have done it.
                lost = isinstance(error, UnreachableError) and error.node == run.name
                lost |= isinstance(error, QueuedError)
                suspect = stage.rolling and (run.touched or Step.DRAIN in run.begun)
                needed = run.name == self._head or stage.phase is Phase.TRIAL
                outcome.halted |= not lost or needed or suspect

        # The head goes first, or workers that wait for it could fill every slot.
        await for_each(sorted(runs, key=lambda run: run.name != self._head), advance)
        changed = [run.name for run in runs if run.touched and run.name not in self.failed]
        if stage.health and changed and not outcome.halted:
            await self._gates.await_health(stage.health, changed)
