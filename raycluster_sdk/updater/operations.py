"""One whole call on a cluster: the lock, the look, the plan, the apply and any rollback."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Collection, Coroutine
from functools import partial
from typing import Any, TypeVar

import attrs

from raycluster_sdk.concurrency import compute
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    ApplyError,
    ConfigError,
    DisruptionError,
    NotRunningError,
    RayClusterError,
    StalePlanError,
    some,
)
from raycluster_sdk.events import Notice
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.names import Side
from raycluster_sdk.model.record import JobRun, Roster, Temporary
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.consent import Consent, check_idle
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.intent import (
    Converge,
    Intent,
    Look,
    Retire,
    Rollback,
    Scale,
    Teardown,
    skipping,
)
from raycluster_sdk.updater.decide.requests import check_worker
from raycluster_sdk.updater.decide.sides import hands_over, leftovers, preparation
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.decide.staleness import check_unmoved, with_basis
from raycluster_sdk.updater.decide.temporary import with_run, without_runs
from raycluster_sdk.updater.decide.token import check_running_token
from raycluster_sdk.updater.decide.volumes import deletes_volumes
from raycluster_sdk.updater.execute.apply import Apply
from raycluster_sdk.updater.execute.outcome import Outcome
from raycluster_sdk.updater.execute.resuming import StateLost
from raycluster_sdk.updater.execute.rollback import rollback_intent
from raycluster_sdk.updater.execute.roster import RecordWriter
from raycluster_sdk.updater.execute.waiting import WorkInTheWay, wait_for_work
from raycluster_sdk.updater.kept import delete_kept
from raycluster_sdk.updater.lock import ClusterLock
from raycluster_sdk.updater.memory.journal import Journal
from raycluster_sdk.updater.observe.nodes import list_machines
from raycluster_sdk.updater.observe.sides import from_the_other_side
from raycluster_sdk.updater.planner import make_diff
from raycluster_sdk.updater.session import Session

T = TypeVar("T")


class HandoverNeeded(Exception):
    """The change needs a second head, or the cluster has two. Nothing has been done."""


@attrs.define
class Operation:
    """Made for one call, with one config. A caller that changes anything holds its turn."""

    session: Session
    config: ClusterConfig
    # The roster as it was last seen or written. It leads to hosts that the config does not list.
    roster: Roster | None = None
    # Called once the plan can no longer be refused.
    on_accept: Callable[[], None] = lambda: None
    # By default, whichever is live.
    side: Side | None = None
    # That of the latest attempt, with the losses of all before it.
    _outcome: Outcome | None = attrs.field(default=None, init=False)
    _name: str = attrs.field(default="", init=False)
    _journal: Journal = attrs.field(init=False, repr=False)
    _held: ClusterLock = attrs.field(init=False, repr=False)

    @property
    def kept(self) -> tuple[Kept, ...]:
        """What the call has kept so far, also if it has failed."""
        return self._outcome.kept() if self._outcome else ()

    def on(self, side: Side, config: ClusterConfig | None = None) -> Operation:
        """An operation on one side of the cluster, under any lock that this one holds."""
        other = Operation(self.session, config or self.config, self.roster, side=side)
        if self._name:
            other._name, other._held = self._name, self._held
        return other

    async def look(self, intent: Intent) -> Snapshot:
        snapshot = await self.session.look(self.config, intent, self.roster, self.side)
        self.roster = snapshot.roster or self.roster
        return snapshot

    async def diff(self, intent: Intent) -> Diff:
        diff = await make_diff(self.session.provider, await self.look(intent), intent)
        return attrs.evolve(diff, plan=await asyncio.to_thread(with_basis, diff))

    async def change(
        self, intent: Intent, name: str, consent: Consent | None = None
    ) -> ApplyResult:
        """Plan and apply under the lock. Without `consent`, nothing may be ended or taken over."""
        consent = consent or Consent()
        while True:
            try:
                decide = partial(make_diff, self.session.provider, intent=intent)
                lock = await self._lock(intent, name)
                look, act = partial(self.look, intent), partial(self._change, consent)
                return await lock.run(intent, look, decide, act, _starts_or_stops)
            except WorkInTheWay as busy:
                notice = partial(self.notice, busy.diff.snapshot)
                consent = await wait_for_work(self.session.provider, busy, notice)

    async def _change(self, consent: Consent, diff: Diff) -> ApplyResult:
        is_under_way = diff.snapshot.handover and not diff.snapshot.why_down
        if isinstance(diff.intent, Converge) and (is_under_way or hands_over(diff)):
            raise HandoverNeeded
        return await self.apply(diff, consent)

    async def prepare(self, diff: Diff, consent: Consent) -> None:
        """Pull, build and check for a change, and make none of it."""
        if (diff := preparation(diff)).plan.stages:
            self._journal = self._new_journal(diff.snapshot)
            await (await self._attempt(diff, consent)).prepare()

    async def apply(self, diff: Diff, consent: Consent) -> ApplyResult:
        """Under the lock."""
        self._journal = self._new_journal(diff.snapshot)
        async with self._journal.around(diff):
            return await self._carry_out(consent, diff)

    async def note_handover(self, diff: Diff) -> None:
        """The new side's own plans only create nodes, and do not tell what has changed."""
        await self._new_journal(diff.snapshot).note_handover(diff)

    async def note_failed_handover(self, diff: Diff, error: RayClusterError) -> None:
        await self._new_journal(diff.snapshot).note_failed_handover(error, diff.redact)

    def _new_journal(self, snapshot: Snapshot) -> Journal:
        return Journal(self.session.provider, snapshot, self._name, partial(self.notice, snapshot))

    def _accept(self) -> None:
        self._journal.accept()
        self.on_accept()

    async def _carry_out(self, consent: Consent, diff: Diff) -> ApplyResult:
        snapshot, intent = diff.snapshot, diff.intent
        size, saved = len(snapshot.specs), consent.reviewed
        if saved is not None:
            await asyncio.to_thread(check_unmoved, consent, diff)
        if names := leftovers(diff):
            diff = await self._retire_other_side(diff, names)
        try:
            result = await self._apply(diff, consent)
        except StateLost as lost:
            # A reviewed plan must not grow, as long as there is still a way back.
            if saved is not None and not lost.head_stopped:
                raise StalePlanError([str(lost)]) from None
            self.notice(snapshot, str(lost))
            again = attrs.evolve(await self.look(intent), state_lost=lost.change)
            return await self._apply(await make_diff(self.session.provider, again, intent), consent)
        if deletes_volumes(intent):
            return await delete_kept(self.session.provider, snapshot, result)
        if saved is not None and await compute(size, saved.__eq__, result.plan):
            return attrs.evolve(result, plan=saved)
        return result

    async def _retire_other_side(self, diff: Diff, names: frozenset[str]) -> Diff:
        """Return the live side's diff, for what is left after that."""
        provider, intent = self.session.provider, diff.intent
        other = await make_diff(provider, from_the_other_side(diff.snapshot), Retire(names))
        if isinstance(intent, Teardown) and intent.if_idle:
            check_idle(diff.snapshot, diff.plan, intent.own_jobs)
            check_idle(other.snapshot, other.plan, intent.own_jobs)
        # A node that fails here fails the live side's apply too, or is tried again by the next.
        with contextlib.suppress(ApplyError):
            await (await self._attempt(other, Consent())).run(lambda: None)
        return await make_diff(provider, await self.look(intent), intent)

    async def forget(self, host: str) -> None:
        async def strike(snapshot: Snapshot) -> None:
            if snapshot.layout.counted and await self._give_up_machine(snapshot, host):
                return
            if host in snapshot.layout.logins or host == snapshot.layout.head:
                raise ConfigError(f"{host} is still in the config; take it out before forget()")
            if host not in snapshot.members:
                members = some(sorted(snapshot.members)) or "none"
                raise NotRunningError(f"{host} is not a member of the cluster; it has {members}")
            await self.revise(
                snapshot, lambda registrar: registrar.revise(strike={host}), f"forget {host}"
            )

        await self.locked(skipping(host), "forget", strike)

    async def _give_up_machine(self, snapshot: Snapshot, name: str) -> bool:
        """Release a silent machine, given its name or its node's. False if none is called so."""
        provider = self.session.provider
        for node, machine in (await list_machines(provider, self.config)).items():
            if name in (node, machine.id) and machine.silent:
                await provider.release(snapshot.layout.spec(node))
                return True
            if name in (node, machine.id) and machine.usable and not machine.is_engine:
                raise ConfigError(
                    f"{node} still has {machine.id}, and forget() is for a silent host"
                )
        return False

    async def uncordon(self, name: str) -> None:
        async def release(snapshot: Snapshot) -> None:
            check_worker(snapshot, name, "uncordon")
            assert snapshot.roster is not None
            others = sorted(set(snapshot.roster.cordoned) - {name})
            await self.revise(
                snapshot,
                lambda registrar: registrar.revise(cordoned=others),
                f"uncordon {name}" if name in snapshot.roster.cordoned else "",
            )

        await self.locked(skipping(name), "uncordon", release)

    async def renew_run(self, run: JobRun, own_jobs: Collection[str] = ()) -> None:
        async def renew(snapshot: Snapshot) -> None:
            if snapshot.roster and (temporary := snapshot.roster.temporary):
                await self._mark_temporary(snapshot, with_run(temporary, run, own_jobs))

        await self.locked(Look(), "run_job", renew)

    async def end_run(self, run: JobRun, dead: Collection[JobRun]) -> Temporary | None:
        """Strike these calls, and take a temporary cluster down if that leaves none."""

        async def leave(snapshot: Snapshot) -> Temporary | None:
            # Machines may have been asked for before any node could store a roster.
            before = snapshot.roster.temporary if snapshot.roster else Temporary((run,))
            after = before and without_runs(before, run, dead)
            if after is None or after.runs:
                await self._mark_temporary(snapshot, after)
                return after
            try:
                intent = Teardown(if_idle=True, own_jobs=after.own_jobs)
                await self._change(
                    Consent(), await make_diff(self.session.provider, snapshot, intent)
                )
            except DisruptionError:
                await self._mark_temporary(snapshot, after)
                raise
            return after

        return await self.locked(Teardown(if_idle=True), "run_job", leave)

    async def _mark_temporary(self, snapshot: Snapshot, temporary: Temporary | None) -> None:
        if snapshot.roster and snapshot.roster.temporary != temporary:
            await self.revise(snapshot, lambda registrar: registrar.mark_temporary(temporary))

    async def revise(
        self, snapshot: Snapshot, change: Callable[[RecordWriter], None], summary: str = ""
    ) -> None:
        """Change the roster, and no node."""
        if error := snapshot.unreachable.get(snapshot.layout.head):
            raise error
        staying = sorted(filter(snapshot.layout.allows, snapshot.members))
        registrar = RecordWriter(self.session.provider, snapshot, staying)
        change(registrar)
        await registrar.publish()
        self.roster = registrar.roster
        if summary:
            await self._new_journal(snapshot).note(summary, registrar)

    async def locked(
        self, intent: Intent, name: str, act: Callable[[Snapshot], Coroutine[Any, Any, T]]
    ) -> T:
        async def as_it_is(snapshot: Snapshot) -> Snapshot:
            return snapshot

        lock = await self._lock(intent, name)
        return await lock.run(intent, partial(self.look, intent), as_it_is, act)

    async def _lock(self, intent: Intent, name: str) -> ClusterLock:
        session, self._name = self.session, name
        layout = await session.layout(self.config, intent)
        self._held = ClusterLock(session.provider, layout, name, session.hub.emit)
        return self._held

    async def _apply(self, diff: Diff, consent: Consent) -> ApplyResult:
        if isinstance(diff.intent, Teardown) and diff.intent.if_idle:
            check_idle(diff.snapshot, diff.plan, diff.intent.own_jobs)
        if isinstance(diff.intent, Converge | Scale) and not _starts_head(diff):
            head = diff.snapshot.node(diff.snapshot.layout.head)
            check_running_token(head.spec.settings, head.state.record)
        consent.check_conflicts(diff.plan)
        if not consent.wait_s:
            consent.check_killed(diff.plan.killed_jobs)
        attempt = await self._attempt(diff, consent)
        try:
            return await attempt.run(self._accept)
        except ApplyError as error:
            intent = rollback_intent(attempt, diff)
            if intent is None:
                raise
            restored = await self._roll_back(intent, diff.snapshot, consent)
            assert self._outcome is not None
            raise ApplyError(
                error.failed,
                [name for name in error.succeeded if name not in restored],
                error.skipped,
                restored,
                interrupted=self._outcome.interrupted(),
                deleted=self._outcome.deleted(),
                kept=self._outcome.kept(),
            ) from error.__cause__
        finally:
            self.roster = attempt.roster

    async def _attempt(self, diff: Diff, consent: Consent) -> Apply:
        diff = attrs.evolve(diff, consent=consent)
        provider, emit = self.session.provider, self.session.hub.emit
        attempt = await compute(
            len(diff.plan.actions), Apply, provider, self._held, diff, emit, self._outcome
        )
        self._outcome = attempt.outcome
        self._journal.records = attempt.records
        return attempt

    async def _roll_back(
        self, intent: Rollback, snapshot: Snapshot, consent: Consent
    ) -> tuple[str, ...]:
        """Return the nodes that were restored."""
        self.notice(snapshot, f"rolling back {some(sorted(intent.nodes))} to the old image")
        try:
            attempt = await self._attempt(await self.diff(intent), attrs.evolve(consent, wait_s=0))
            return (await attempt.run(self._accept)).succeeded
        except (RayClusterError, StateLost) as error:
            self.notice(snapshot, f"the rollback failed: {error}")
            return error.succeeded if isinstance(error, ApplyError) else ()

    def notice(self, snapshot: Snapshot, message: str) -> None:
        self.session.hub.emit(Notice(self.config.cluster_name, snapshot.layout.head, message))


def _starts_or_stops(diff: Diff) -> bool:
    return any({Step.START, Step.STOP} & {*each.steps} for each in diff.plan.actions)


def _starts_head(diff: Diff) -> bool:
    head = diff.snapshot.layout.head
    return any(each.node == head and Step.START in each.steps for each in diff.plan.actions)
