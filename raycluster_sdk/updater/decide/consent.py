"""What the caller allows a change to end or take over, and the refusals of all else."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.display.text import printable, work_lines
from raycluster_sdk.errors import ConfigError, ConflictError, DisruptionError, UnlistedJobsError
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.ray_api import Work
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.risk import guarding

if TYPE_CHECKING:
    from raycluster_sdk.updater.decide.snapshot import Snapshot

_MOST_LINES = 20


@attrs.frozen(kw_only=True)
class Consent:
    """Made once, from a call's arguments. It waives no check."""

    # End the work, and take over the things, that the plan names.
    force: bool = False
    # The plan that the caller has seen, if any. `force` then covers only what that one names.
    reviewed: Plan | None = None
    # For how much longer work that is in the way is waited for.
    wait_s: float = 0
    # The ids of the work on workers that a wait began with. What comes later is left to the
    # drains, or a busy cluster would never be free.
    awaited: frozenset[str] | None = None

    def covers(self, work: Work) -> bool:
        """Whether the work may be ended."""
        plan = self.reviewed
        return self.force and (plan is None or bool(plan.work_unknown) or self.was_named(work))

    def was_named(self, work: Work) -> bool:
        """Whether the reviewed plan lists the work, or the job or application that it is of."""
        anonymous = work.job is None and work.kind in ("task", "objects")
        return anonymous or not self._named.isdisjoint(_names(work))

    @functools.cached_property
    def _named(self) -> frozenset[str]:
        at_risk = self.reviewed.at_risk if self.reviewed else ()
        return frozenset(name for each in at_risk for name in _names(each))

    def waits_for(self, plan: Plan, work: Iterable[Work], killed: Sequence[Work]) -> list[Work]:
        """`killed`, which ends with the head, and the work on workers that no drain moves."""
        drained = {each.node for each in plan.actions if Step.DRAIN in each.steps}
        stays = (
            each
            for each in work
            if each.node in drained and each.kind != "objects" and not each.application
            if self.awaited is None or each.id in self.awaited
        )
        return list(dict.fromkeys((*killed, *stays)))

    def check_conflicts(self, plan: Plan) -> None:
        blocking = [each for each in plan.conflicts if not (self.force and each.forceable)]
        if blocking:
            lines = _lines([f"{each.node}: {each.message}" for each in blocking])
            remedy = " force=True goes ahead." if all(each.forceable for each in blocking) else ""
            raise (UnlistedJobsError if plan.work_unknown and not self.force else ConflictError)(
                f"something else is in the way, so nothing was changed.{remedy}{lines}",
                nodes=[each.node for each in blocking],
            )

    def check_killed(self, killed: Iterable[Work]) -> None:
        """Refuse to stop a head under work that the caller has not given up."""
        if not (spared := [each for each in killed if not self.covers(each)]):
            return
        ways = (
            "Start a new head beside it with `update: {strategy: handover}`, wait for that work"
            " with up(wait_for_idle=seconds), or end it with force=True"
        )
        if self.force:
            ways = "That work is newer than the plan, so force=True does not cover it. Plan again"
        raise DisruptionError(
            "the plan restarts the head, which would end running work, so the head was not"
            f" stopped. {ways}.{listed(spared)}"
        )


def consent_to_up(force: bool, wait_for_idle: object) -> Consent:
    seconds = 0 if wait_for_idle is None else wait_for_idle
    if isinstance(seconds, bool) or not (isinstance(seconds, numbers.Real) and float(seconds) >= 0):
        raise ConfigError(
            f"wait_for_idle must be a number of seconds, 0 or more, not {wait_for_idle!r}"
        )
    return Consent(force=force, wait_s=float(seconds))


def check_idle(snapshot: Snapshot, plan: Plan, own_jobs: Collection[str]) -> None:
    """Refuse a teardown while work runs, or may be running."""
    # Here, since `Consent` loads with the package and Serve's rules need not.
    from raycluster_sdk.updater.decide.serve import deployed_names

    heads = {snapshot.layout.head, *([snapshot.roster.head] if snapshot.roster else [])}
    unknown = plan.work_unknown
    if snapshot.gcs_node is None:
        unknown = next((why for name, why in plan.unreachable if name in heads), "")
    elif own_jobs and snapshot.gcs_node.head.without_dashboard:
        unknown = ""  # The cluster was made for jobs, and can take none.
    # The config's applications came with the cluster that was made for the jobs.
    ours = deployed_names(snapshot.gcs_node.state) if own_jobs and snapshot.gcs_node else ()
    others = (each for each in guarding(plan.at_risk) if each.application not in ours)
    if work := [each for each in others if (each.job or each.id) not in own_jobs]:
        ways = "Call again when that has ended, or end it with down()"
        problem = f"has running work. {ways}.{listed(work)}"
    elif unknown:
        problem = f"may have running work, which cannot be listed: {unknown}. down() ends any"
    else:
        return
    raise DisruptionError(f"nothing was stopped, since cluster {plan.cluster} {problem}")


def listed(work: Iterable[Work]) -> str:
    """A line for each job and application, to follow a message."""
    return _lines([printable(line) for line in work_lines(work)])


def _names(work: Work) -> list[str]:
    """Replicas, and a job's own actors, come and go. The application or the job stands for them."""
    if work.application:
        return [f"application {work.application}"]
    return [work.id] if work.detached or work.job is None else [work.id, work.job]


def _lines(items: Sequence[str]) -> str:
    rest = [f"and {len(items) - _MOST_LINES} more"] if len(items) > _MOST_LINES else []
    return "".join(f"\n  {each}" for each in (*items[:_MOST_LINES], *rest))
