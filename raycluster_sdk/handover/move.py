"""One call's part in a handover. Each round begins with a look, so any call can go on."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import attrs

from raycluster_sdk.errors import (
    ApplyError,
    ConfigError,
    ConflictError,
    DisruptionError,
    LockLostError,
    NotRunningError,
    RayClusterError,
    ServeError,
    StalePlanError,
    UnreachableError,
)
from raycluster_sdk.handover.plan import plan_of
from raycluster_sdk.handover.sides import Sides, Tally
from raycluster_sdk.handover.traffic import Traffic
from raycluster_sdk.handover.waiting import MustWait
from raycluster_sdk.handover.work import check_unmovable, old_work
from raycluster_sdk.model.handover import HandoverPhase
from raycluster_sdk.model.names import other_side
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.updater.decide.consent import Consent
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.intent import Converge, Look
from raycluster_sdk.updater.decide.serve import code_of
from raycluster_sdk.updater.decide.sides import hands_over, is_set_up_for, waiting_cordoned
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.decide.staleness import check_unmoved
from raycluster_sdk.updater.observe.ray import with_nodes, with_work
from raycluster_sdk.updater.observe.sides import from_the_other_side
from raycluster_sdk.updater.operations import HandoverNeeded, Operation

STARTING, MOVING, RETURNING = HandoverPhase.STARTING, HandoverPhase.MOVING, HandoverPhase.RETURNING
# A source that changes meanwhile may need yet another head.
_MOST_TRIES = 4
_AFTER_A_JOB_S = 10


@attrs.define
class Move:
    intent: Converge
    consent: Consent
    # Called when the cluster has gone back to the config that it had.
    on_return: Callable[[], None]
    plan: Plan | None = None
    tally: Tally = attrs.field(factory=Tally)
    # With this, the jobs that were waited for are ended.
    is_out_of_time: bool = False
    # The cluster's id and turn when this call last waited.
    _left_at: tuple[str, int] | None = None
    # A digest of the local sources, when the call began.
    _sources: str = ""
    _begun: int = 0
    _moved: set[str] = attrs.field(factory=set)
    _sides: Sides = attrs.field(init=False)

    async def round(self, operation: Operation) -> None:
        """Return when no handover is left. The lock is held."""
        self._sides = Sides(operation, Consent(force=self.consent.force), self.tally)
        try:
            while self._begun < _MOST_TRIES:
                with contextlib.suppress(HandoverNeeded):
                    if not await self._advance(await operation.diff(self.intent)):
                        return
            raise ConfigError(
                "a mount or an image that the head needs keeps changing during the handover. Leave"
                " changing files out with rsync_exclude, or give their mount on_change: sync"
            )
        except MustWait as waiting:
            roster = waiting.live.roster
            self._left_at = (roster.cluster_id, roster.turn) if roster else None
            raise

    async def _advance(self, diff: Diff) -> bool:
        """Take one handover to its end. True if the config needs another."""
        live, operation = diff.snapshot, self._sides.operation
        self._check_still_ours(live)
        phase = live.handover and live.handover.phase
        begins = phase in (None, STARTING) and hands_over(diff)
        sources = code_of(live.layout.files)
        if self.consent.reviewed and self._sources not in ("", sources):
            raise StalePlanError(["the local files (up() goes on with them as they are now)"])
        self._sources = sources
        if self.plan is None or begins:
            await self._accept(diff)
        if not (phase or begins):
            return False
        if phase is STARTING and not (begins and await self._can_go_on(live)):
            await self._go_back("its config is no longer wanted")
            return True
        both_dead = not (live.running_head() or _other_runs(live))
        if begins:
            self._begun += 1
            async with self._undoing_failures(diff):
                await self._begin(diff)
        elif not (is_set_up_for(diff) or both_dead or await self._turn_round(live)):
            await self._go_back("another config came")
            return True
        operation.on_accept()
        # What was asked for has been done, since every node starts anew.
        self.intent = attrs.evolve(self.intent, requests=())
        async with self._undoing_failures(diff):
            await self._finish(operation, partial(self._sides.change, operation, self.intent))
        return False

    async def _accept(self, diff: Diff) -> None:
        plan = await plan_of(self._sides.operation, diff)
        if self.plan is None and self.consent.reviewed is not None:
            check_unmoved(self.consent, attrs.evolve(diff, plan=plan))
        if plan.handover and plan.handover.phase is HandoverPhase.PLANNED:
            self.consent.check_conflicts(plan)
        if plan.handover and (
            plan.handover.phase is HandoverPhase.PLANNED or not is_set_up_for(diff)
        ):
            check_unmovable(self.consent, (x for x in plan.killed_jobs if x.kind != "job"))
        self.plan = self.plan or plan

    def _check_still_ours(self, live: Snapshot) -> None:
        left_at, self._left_at, roster = self._left_at, None, live.roster
        if left_at is None:
            return
        if roster is None or roster.cluster_id != left_at[0] or live.why_down:
            raise NotRunningError("the cluster was taken down while its handover waited")
        if roster.turn != left_at[1]:
            self.on_return()
            raise ConflictError("another call has reversed the handover while this one waited")

    async def _begin(self, diff: Diff) -> None:
        """Start the new head, and make it the live one once it has imported Serve's code."""
        sides, old = self._sides, diff.snapshot
        operation, side = sides.operation, other_side(old.layout.side)
        await operation.prepare(diff, sides.consent)
        if old.handover:
            await sides.restore_files(old, old.states)
        await sides.save_files(old, old)
        await sides.mark(old.layout.side, STARTING)
        await operation.note_handover(diff)
        new = operation.on(side)
        await sides.change(new, Converge(run=self.intent.run, spare=frozenset(old.spare_machines)))
        traffic = await self._traffic(new)
        await sides.reserve_gpus(traffic.live, reserved=True)
        await traffic.deploy()
        await sides.make_live(side, MOVING, "handover: the new head takes the jobs")
        self._tell(old, "the new head runs, and takes all new jobs")

    async def _can_go_on(self, live: Snapshot) -> bool:
        """Whether the new head that an earlier call began, if it runs, is for this config."""
        return not _other_runs(live) or is_set_up_for(await self._diff_of_other(live))

    async def _diff_of_other(self, live: Snapshot) -> Diff:
        return await self._sides.operation.on(other_side(live.layout.side)).diff(self.intent)

    async def _turn_round(self, live: Snapshot) -> bool:
        """Make the other side the live one, if it was set up for this config."""
        sides = self._sides
        if live.handover is None or not _other_runs(live):
            return False
        diff = await self._diff_of_other(live)
        if not is_set_up_for(diff):
            return False
        phase = MOVING if live.handover.phase is RETURNING else RETURNING
        if phase is MOVING:
            await sides.save_files(live, diff.snapshot)
            await sides.reserve_gpus(diff.snapshot, reserved=True)
        await sides.make_live(diff.snapshot.layout.side, phase, "handover: reversed")
        self._tell(live, "the handover is reversed")
        return True

    async def _go_back(self, why: str) -> None:
        """Bring the old side back as it was, whatever the caller's config and files are now.

        Once its head has stopped, it is the new side that is left.
        """
        sides = self._sides
        live = await sides.operation.look(Look())
        if live.handover is None:
            return
        if live.handover.phase is not MOVING or _other_runs(live):
            self._tell(live, f"the handover is undone, since {why}")
        summary = "handover: undone"
        if live.handover.phase is STARTING:
            await sides.mark(live.layout.side, RETURNING, summary)
        elif live.handover.phase is MOVING and _other_runs(live):
            live = from_the_other_side(live)
            await sides.make_live(live.layout.side, RETURNING, summary)
        operation = await sides.as_it_was(live)
        await self._finish(operation, partial(sides.restart, operation))

    @contextlib.asynccontextmanager
    async def _undoing_failures(self, diff: Diff) -> AsyncIterator[None]:
        try:
            yield
        except (DisruptionError, LockLostError):
            raise
        except RayClusterError as error:
            live = await self._sides.operation.look(Look())
            head = live.layout.head
            can_go_back = live.handover and (
                live.handover.phase is STARTING
                or (live.handover.phase is MOVING and _other_runs(live))
            )
            failed = error.failed if isinstance(error, ApplyError) else {head: error}
            # Neither a link that has dropped nor a drain that has halted tells of the new side.
            is_halted = all(isinstance(each, DisruptionError) for each in failed.values())
            if not can_go_back or is_halted or isinstance(error, UnreachableError):
                raise
            self.on_return()
            await self._sides.operation.note_failed_handover(diff, error)
            back, unfinished = [head, *sorted(self._moved)], ""
            try:
                await self._go_back("the new side has failed")
            except MustWait:
                unfinished = "the new head still has work, with the workers that this is on"
            except RayClusterError as second:
                unfinished = f"the way back has failed too: {second}"
            if unfinished:
                note = f"{unfinished}. Call up() with the old config to finish undoing the handover"
                failed, back = {**failed, "the handover": DisruptionError(note)}, []
            raise self.tally.failure(failed, back) from error

    async def _finish(self, operation: Operation, start: Callable[[], Awaitable[None]]) -> None:
        """Move the workers to the live side, and end the other. `start` starts what has left it."""
        sides, is_deployed = self._sides, False
        while True:
            live = await operation.look(Look())
            await sides.restore_files(live, self._to_restore(live))
            await start()
            if live.other is None:
                break
            traffic = await self._traffic(operation)
            live, old = traffic.live, traffic.old
            if not is_deployed:
                is_deployed = True
                await traffic.deploy()
            await traffic.follow()
            try:
                await self._require_no_work(live, old)
                workers = live.elsewhere
            except MustWait:
                if not (workers := await self._to_take_back(traffic)):
                    await sides.mend_other(live)
                    raise MustWait(await self._with_door(operation, live)) from None
            if workers:
                await self._move_batch(traffic, workers)
            else:
                await traffic.close()
                await self._require_no_requests(traffic)
                await self._require_no_work(live, old)
                await sides.retire(old, old.specs.keys() - waiting_cordoned(live))
                break
        live = await operation.look(Look())
        returned = live.handover is not None and live.handover.phase is RETURNING
        if not returned:
            await sides.reserve_gpus(live, reserved=False)
        await sides.mark(live.layout.side, None, "" if returned else "handover: finished")

    def _to_restore(self, live: Snapshot) -> list[str]:
        if live.handover is None or live.handover.phase is not RETURNING:
            return []
        return [name for name in live.states if name not in live.elsewhere]

    async def _require_no_work(self, live: Snapshot, old: Snapshot) -> None:
        provider = self._sides.operation.session.provider
        try:
            work = await old_work(provider, old)
            if not (work.awaited or all(map(self.consent.covers, work.unmovable))):
                # The actors of a job that has just ended may be on their way out.
                await asyncio.sleep(_AFTER_A_JOB_S)
                work = await old_work(provider, old)
        except UnreachableError as error:
            is_lasting = old.gcs_node is not None and old.gcs_node.head.dashboard is None
            plan = self.consent.reviewed
            if self._ends_work or (
                is_lasting and self.consent.force and (not plan or plan.work_unknown)
            ):
                return
            if not is_lasting:
                raise MustWait(live) from None
            raise DisruptionError(
                f"the work of the head that is to end cannot be listed ({error.reason}), so it was"
                " left running. End it with force=True"
            ) from None
        self.tally.applications.update(each.name for each in work.moving)
        if work.awaited and not self._ends_work:
            raise MustWait(live)
        check_unmovable(self.consent, work.unmovable)

    @property
    def _ends_work(self) -> bool:
        return self.is_out_of_time and self.consent.force

    async def _require_no_requests(self, traffic: Traffic) -> None:
        if not self._ends_work and await traffic.open_requests():
            raise MustWait(traffic.live)

    async def _to_take_back(self, traffic: Traffic) -> frozenset[str]:
        """On the way back Serve comes first, so it gets the workers that hold no job's work."""
        live = traffic.live
        if not (traffic.is_routed and live.handover and live.handover.phase is RETURNING):
            return frozenset()
        with contextlib.suppress(UnreachableError):
            if (work := (await with_work(traffic.provider, traffic.old)).work) is not None:
                return live.elsewhere - {x.node or "" for x in work if not x.application}
        return frozenset()

    async def _with_door(self, operation: Operation, live: Snapshot) -> Snapshot:
        """The cluster as it is now, for the wait to compare with."""
        return attrs.evolve(await operation.look(Look()), door=live.door)

    async def _move_batch(self, traffic: Traffic, movable: frozenset[str]) -> None:
        """Stop the next of these workers on the old side."""
        live, old = traffic.live, traffic.old
        dead = sorted(name for name in movable if not old.is_running(name))
        workers = dead or sorted(movable)
        batch = dead or await traffic.next_batch(workers)
        if not batch:
            if live.handover and live.handover.phase is MOVING and not self.consent.force:
                raise ServeError(
                    "one replica of each deployment does not fit on both sides at once. Add a"
                    " worker, or let requests wait with force=True"
                )
            batch = workers
        await traffic.turn_away(batch)
        await self._require_no_requests(traffic)
        batch = await traffic.make_room(batch, movable)
        await self._sides.leave(old, batch)
        self._moved.update(batch)
        # The old side's files must go before its machine does.
        leases = {name: old.states[name].lease for name in batch}
        if going := [
            x for x, lease in leases.items() if lease and (lease.outdated or lease.expiring)
        ]:
            await self._sides.retire(old, going)

    async def _traffic(self, operation: Operation) -> Traffic:
        provider = operation.session.provider
        live = await with_nodes(provider, await operation.look(self.intent))
        old = from_the_other_side(live)
        with contextlib.suppress(UnreachableError):
            old = await with_nodes(provider, old)
        return Traffic(provider, live, old, partial(self._tell, live))

    def _tell(self, live: Snapshot, message: str) -> None:
        self._sides.operation.notice(live, message)


def _other_runs(live: Snapshot) -> bool:
    return live.other is not None and live.other.running_head() is not None
