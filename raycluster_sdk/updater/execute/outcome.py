"""How far an apply has come: which nodes failed, what was lost, and whether that is a success."""

from __future__ import annotations

from collections.abc import Mapping

from raycluster_sdk.errors import ApplyError, RayClusterError, UnreachableError, some
from raycluster_sdk.events import ActionFailed
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.plan import ActionKind, Deletion
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.intent import Converge, Cordon, Retire, Rollback, Teardown
from raycluster_sdk.updater.decide.steps import WHEN_READY
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.node_run import NodeRun
from raycluster_sdk.updater.observe.nodes import as_node_error


class Outcome:
    """`earlier` is that of the same call's attempt before this one, whose losses count too."""

    def __init__(
        self, context: ApplyContext, runs: Mapping[str, NodeRun], earlier: Outcome | None
    ) -> None:
        self._context = context
        self._earlier = earlier
        self._head = context.snapshot.layout.head
        self.runs = runs
        self.failed: dict[str, RayClusterError] = {}
        # No further stage begins.
        self.halted = False
        # Halted by a gate or for the sake of the user's work, which `min_ready` does not excuse.
        self.refused = False
        # What the plan puts at risk, as last seen before anything stopped.
        self.at_risk = context.diff.plan.at_risk

    def fail(self, name: str, cause: Exception) -> None:
        context = self._context
        error = self.failed[name] = as_node_error(name, cause, context.redact)
        if name == self._head:
            context.head.fail()
        if name in self.runs:
            kind = self.runs[name].action.kind
            context.emit(ActionFailed(context.cluster, name, kind, context.redact(str(error))))
        else:
            context.notice(name, str(error))

    def refuse(self, errors: Mapping[str, RayClusterError]) -> None:
        self.halted = self.refused = True
        for name, error in errors.items():
            self.fail(name, error)

    def fail_unreachable(self) -> None:
        """The nodes that the plan could not see count as failed from the start."""
        snapshot = self._context.snapshot
        for name, _ in self._context.diff.plan.unreachable:
            error = snapshot.unreachable[name]
            if self._context.diff.intent == Cordon(name):
                # A host that is down already can be drained too.
                unseen = f"it is cordoned, but any Ray there was not stopped: {error}"
                self._context.notice(name, unseen)
                continue
            if isinstance(error, UnreachableError) and not snapshot.layout.allows(name):
                remedy = f"It has left the config; if it is gone for good, call forget({name!r})"
                error = UnreachableError(name, f"{error.reason.rstrip('.')}. {remedy}")
            self.fail(name, error)

    def report_losses(self) -> None:
        """For an apply that is cancelled, and so has no result to list them in."""
        if lost := [*map(str, self.interrupted()), *map(str, self.deleted())]:
            self._context.notice(
                self._head, f"cancelled after it had ended or deleted {some(lost)}"
            )

    def removed(self) -> set[str]:
        runs = self.runs.values()
        gone = (run for run in runs if run.action.kind is ActionKind.REMOVE and run.done)
        # A node whose other side is left stays a member, so that it is found.
        return {run.name for run in gone if Step.RETIRE not in run.begun}

    def set_up(self) -> list[str]:
        """The nodes that have run all of their setup in this apply."""
        commands = {Step.INITIALIZE, Step.SETUP}
        runs = self.runs.values()
        return [x.name for x in runs if commands & x.begun and commands.isdisjoint(x.remaining)]

    def skipped(self) -> list[str]:
        return [name for name, run in self.runs.items() if not run.done and name not in self.failed]

    def is_ready(self) -> bool:
        """Whether the wanted nodes are in place, or as many as `min_ready` asks for."""
        workers, least = self._context.diff.selection.wanted[1:], self._context.limits.min_ready
        only_hooks_left = all(
            set(WHEN_READY).issuperset(self.runs[name].remaining or [None])
            for name in self.skipped()
        )
        ready = sum(name not in self.failed for name in workers)
        enough = ready == len(workers) or (least is not None and ready >= least)
        return self._head not in self.failed and not self.refused and only_hooks_left and enough

    def _good_enough(self) -> bool:
        intent = self._context.diff.intent
        lenient = self._context.limits.min_ready is not None and isinstance(
            intent, Converge | Rollback
        )
        return not self.failed or (lenient and self.is_ready())

    def interrupted(self) -> tuple[Work, ...]:
        """What was on the nodes that stopped undrained, and what outlasted a drain."""
        diff, gcs = self._context.diff, self._context.snapshot.gcs_node
        runs = self.runs.items()
        cut = {name for name, run in runs if Step.STOP in run.begun and Step.DRAIN not in run.begun}
        home = gcs.name if gcs else self._head
        all_ended = (
            diff.starts_new_epoch or isinstance(diff.intent, Teardown | Retire)
        ) and home in cut
        lost = [each for each in self.at_risk if all_ended or (each.node or home) in cut]
        before = self._earlier.interrupted() if self._earlier else ()
        return tuple(dict.fromkeys((*before, *lost, *self._context.interrupted)))

    def deleted(self) -> tuple[Deletion, ...]:
        gone = [
            each
            for each in self._context.diff.plan.deletions
            if (Step.REMOVE if each.kind == "volume" else Step.FILES) in self.runs[each.node].begun
        ]
        before = self._earlier.deleted() if self._earlier else ()
        return (*(each for each in before if each not in gone), *gone)

    def kept(self) -> tuple[Kept, ...]:
        before = self._earlier.kept() if self._earlier else ()
        return (*before, *(each for run in self.runs.values() for each in run.kept))

    def result(self) -> ApplyResult:
        context = self._context
        runs = self.runs.items()
        succeeded = tuple(name for name, run in runs if run.done and name not in self.failed)
        interrupted, deleted = self.interrupted(), self.deleted()
        if not self._good_enough():
            raise ApplyError(
                self.failed,
                succeeded,
                self.skipped(),
                interrupted=interrupted,
                deleted=deleted,
                kept=self.kept(),
            ) from next(iter(self.failed.values()), None)
        return ApplyResult(
            plan=self._context.diff.plan,
            succeeded=succeeded,
            failed=self.failed,
            interrupted=interrupted,
            timings=tuple(context.timings),
            seconds=context.elapsed(),
            deleted=deleted,
            kept=self.kept(),
            drain_timeouts=tuple(context.drain_timeouts),
        )
