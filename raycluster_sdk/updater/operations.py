"""Whole operations on a cluster: from looking at it, under the lock, to the result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import attrs

from raycluster_sdk.concurrency import compute
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    ApplyError,
    ConfigError,
    NotRunningError,
    RayClusterError,
    StalePlanError,
)
from raycluster_sdk.events import Notice
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.intent import Intent
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.execute.apply import Apply
from raycluster_sdk.updater.execute.rollback import images_in_use, rollback_intent
from raycluster_sdk.updater.execute.roster import Registrar
from raycluster_sdk.updater.execute.versions import StateLost
from raycluster_sdk.updater.lock import ClusterLock
from raycluster_sdk.updater.planner import check_allowed, check_unmoved, make_diff
from raycluster_sdk.updater.session import Session

T = TypeVar("T")


@attrs.frozen
class Changes:
    session: Session
    config: ClusterConfig

    async def diff(self, intent: Intent) -> Diff:
        snapshot = await self.session.look(self.config, intent)
        return await make_diff(self.session.provider, snapshot, intent)

    async def make(
        self, intent: Intent, operation: str, *, force: bool = False, saved: Plan | None = None
    ) -> ApplyResult:
        async def act(snapshot: Snapshot) -> ApplyResult:
            diff = await make_diff(self.session.provider, snapshot, intent)
            size = len(snapshot.specs)
            if saved is not None:
                await compute(size, check_unmoved, saved, diff.plan)
            try:
                result = await self._apply(diff, force)
            except StateLost as lost:
                # A reviewed plan must not grow, as long as there is still a way back.
                if saved is not None and not lost.head_stopped:
                    raise StalePlanError([f"Ray's state cannot be kept ({lost.change})"]) from None
                again = attrs.evolve(intent, state_lost=lost.change)
                return await self._apply(await self.diff(again), force)
            if saved is not None and await compute(size, saved.__eq__, result.plan):
                return attrs.evolve(result, plan=saved)
            return result

        return await self._locked(intent, operation, act)

    async def forget(self, host: str) -> None:
        async def strike(snapshot: Snapshot) -> None:
            if host in snapshot.layout.logins or host == snapshot.layout.head:
                raise ConfigError(f"{host} is still in the config; take it out before forget()")
            if host not in snapshot.members:
                members = ", ".join(sorted(snapshot.members)[:20]) or "none"
                raise NotRunningError(f"{host} is not a member of the cluster; it has {members}")
            staying = sorted(filter(snapshot.layout.allows, snapshot.members))
            registrar = Registrar(self.session.provider, snapshot, staying)
            registrar.revise(strike={host})
            await registrar.publish()
            self.session.members[self.config.cluster_name] = registrar.roster.members

        await self._locked(Intent(glance=True, skip=host), "forget", strike)

    async def _locked(
        self, intent: Intent, operation: str, act: Callable[[Snapshot], Coroutine[Any, Any, T]]
    ) -> T:
        session, config = self.session, self.config
        await session.open()
        async with session.turn(config.cluster_name):
            layout = await session.layout(config, intent)
            lock = ClusterLock(session.provider, layout, operation, session.hub.emit)
            try:
                return await lock.run(
                    lambda: session.look(config, intent), act, without_head=intent.teardown
                )
            finally:
                await session.hub.flush()

    async def _apply(self, diff: Diff, force: bool) -> ApplyResult:
        check_allowed(diff.plan, force=force)
        before = images_in_use(diff) if self.config.update.rollback else {}
        attempt = await self._attempt(diff)
        try:
            return await attempt.run(force=force)
        except ApplyError as error:
            intent = rollback_intent(attempt, before)
            if intent is None:
                raise
            restored = await self._roll_back(intent, diff.snapshot.layout.head)
            failure = ApplyError(error.failed, error.succeeded, error.skipped, restored)
            raise failure from error.__cause__
        finally:
            self.session.members[self.config.cluster_name] = attempt.members

    async def _attempt(self, diff: Diff) -> Apply:
        session = self.session
        return await compute(
            len(diff.plan.actions), Apply, session.provider, diff, session.hub.emit
        )

    async def _roll_back(self, intent: Intent, head: str) -> tuple[str, ...]:
        with contextlib.suppress(StateLost):
            try:
                attempt = await self._attempt(await self.diff(intent))
                return (await attempt.run(force=True)).succeeded
            except RayClusterError as error:
                message = f"the rollback failed: {error}"
                self.session.hub.emit(Notice(self.config.cluster_name, head, message))
        return ()
