"""The Updater: plans, and applies plans under the cluster's lock."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Coroutine
from typing import Any, Self, TypeVar

import attrs

from raycluster_sdk.config.hosts import worker_bounds
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig
from raycluster_sdk.errors import ApplyError, ConfigError, NotRunningError, RayClusterError
from raycluster_sdk.events import EventStream, Listener, Notice
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.apply import Apply
from raycluster_sdk.updater.concurrency import compute
from raycluster_sdk.updater.diff import Diff
from raycluster_sdk.updater.lock import ClusterLock
from raycluster_sdk.updater.plan import Plan
from raycluster_sdk.updater.planning import check_allowed, check_unmoved, make_diff
from raycluster_sdk.updater.resolve import Layout
from raycluster_sdk.updater.result import ApplyResult
from raycluster_sdk.updater.rollback import images_in_use, rollback_intent
from raycluster_sdk.updater.roster import Registrar
from raycluster_sdk.updater.session import Session
from raycluster_sdk.updater.snapshot import Intent, Snapshot
from raycluster_sdk.updater.versions import NewVersions

T = TypeVar("T")


class Updater:
    """Makes clusters match their configs through a provider. It connects on first use."""

    def __init__(self, provider: Provider, *, on_event: Listener | None = None) -> None:
        self._session = Session(provider, on_event)
        self._planned: dict[str, ClusterConfig] = {}

    @property
    def provider(self) -> Provider:
        return self._session.provider

    async def __aenter__(self) -> Self:
        await self._session.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Disconnect. The clusters keep running, and the Updater can be used again."""
        await self._session.close()

    def events(self) -> EventStream:
        """An async iterator over the events from now on."""
        return self._session.hub.stream()

    async def plan(self, config: ClusterConfig) -> Plan:
        """Compare the config with what runs. This takes no lock and changes nothing."""
        self._planned[config.cluster_name] = config
        return (await self._diff(config, Intent())).plan

    async def apply(
        self, plan: Plan, *, config: ClusterConfig | None = None, force: bool = False
    ) -> ApplyResult:
        """Carry out a plan, if all that it saw still holds. A loaded plan needs its `config`."""
        config = config or plan.config or self._planned.get(plan.cluster)
        if config is None:
            raise ConfigError(
                "a saved plan holds no config; pass the one it was made for as config="
            )
        return await self._change(config, Intent(), "apply", force=force, saved=plan)

    async def up(self, config: ClusterConfig, *, force: bool = False) -> ApplyResult:
        """Plan and apply, as one step under the lock."""
        return await self._change(config, Intent(), "up", force=force)

    async def scale(
        self,
        config: ClusterConfig,
        count: int,
        *,
        group: str | None = None,
        release: Collection[str] = (),
    ) -> ApplyResult:
        """Resize one group, and change nothing else. Nodes in `release` are given up first."""
        group = _check_scale(config, count, group)
        intent = Intent(group=group, count=count, release=frozenset(release))
        return await self._change(config, intent, "scale")

    async def down(self, config: ClusterConfig) -> ApplyResult:
        """Remove every node. `ApplyError` names those that could not be reached."""
        result = await self._change(config, Intent(teardown=True), "down")
        self._session.members.pop(config.cluster_name, None)
        return result

    async def forget(self, config: ClusterConfig, host: str) -> None:
        """Give up on cleaning a host that has left the config, without contacting it."""

        async def strike(snapshot: Snapshot) -> None:
            if host not in snapshot.members:
                members = ", ".join(sorted(snapshot.members)[:20]) or "none"
                raise NotRunningError(f"{host} is not a member of the cluster; it has {members}")
            staying = [name for name in snapshot.members if snapshot.layout.allows(name)]
            registrar = Registrar(self.provider, snapshot, sorted(staying))
            registrar.revise(strike={host})
            await registrar.publish()
            self._session.members[config.cluster_name] = registrar.roster.members

        await self._locked(config, Intent(glance=True, skip=host), "forget", strike)

    async def _locked(
        self,
        config: ClusterConfig,
        intent: Intent,
        operation: str,
        act: Callable[[Snapshot], Coroutine[Any, Any, T]],
    ) -> T:
        session = self._session
        await session.open()
        async with session.turn(config.cluster_name):
            layout = await session.layout(config, intent)
            lock = ClusterLock(self.provider, layout, operation, session.hub.emit)
            try:
                return await lock.run(
                    lambda: session.look(config, intent), act, without_head=intent.teardown
                )
            finally:
                await session.hub.flush()

    async def _change(
        self,
        config: ClusterConfig,
        intent: Intent,
        operation: str,
        *,
        force: bool = False,
        saved: Plan | None = None,
    ) -> ApplyResult:
        async def act(snapshot: Snapshot) -> ApplyResult:
            diff = await make_diff(self.provider, snapshot, intent)
            if saved is not None:
                await compute(len(snapshot.specs), check_unmoved, saved, diff.plan)
            try:
                result = await self._apply(diff, force)
            except NewVersions as new:
                again = attrs.evolve(intent, new_versions=new.change)
                return await self._apply(await self._diff(config, again), force)
            return attrs.evolve(result, plan=saved) if saved == result.plan else result

        return await self._locked(config, intent, operation, act)

    async def _diff(self, config: ClusterConfig, intent: Intent) -> Diff:
        return await make_diff(self.provider, await self._session.look(config, intent), intent)

    async def _apply(self, diff: Diff, force: bool) -> ApplyResult:
        check_allowed(diff.plan, force=force)
        config = diff.snapshot.layout.config
        before = images_in_use(diff) if config.update.rollback else {}
        attempt = await compute(
            len(diff.plan.actions), Apply, self.provider, diff, self._session.hub.emit
        )
        try:
            return await attempt.run(force=force)
        except ApplyError as error:
            intent = rollback_intent(attempt, before)
            if intent is None:
                raise
            restored = await self._roll_back(config, intent)
            failure = ApplyError(error.failed, error.succeeded, error.skipped, restored)
            raise failure from error.__cause__
        finally:
            self._session.members[config.cluster_name] = attempt.members

    async def _roll_back(self, config: ClusterConfig, intent: Intent) -> tuple[str, ...]:
        with contextlib.suppress(NewVersions):
            try:
                diff = await self._diff(config, intent)
                return (
                    await Apply(self.provider, diff, self._session.hub.emit).run(force=True)
                ).succeeded
            except RayClusterError as error:
                head = Layout(config).head
                self._session.hub.emit(
                    Notice(config.cluster_name, head, f"the rollback failed: {error}")
                )
        return ()


def _check_scale(config: ClusterConfig, count: int, group: str | None) -> str:
    bounds = worker_bounds(config)
    if group is None:
        # A config whose only workers are in one named group leaves no doubt.
        used = [name for name, (_, most) in bounds.items() if most != 0]
        group = used[0] if len(used) == 1 else DEFAULT_GROUP
    if group not in bounds:
        raise ConfigError(f"there is no worker group {group!r}; there is {', '.join(bounds)}")
    least, most = bounds[group]
    if type(count) is not int or count < least or (most is not None and count > most):
        upper = "" if most is None else f" and at most {most} (max_workers, or the hosts listed)"
        raise ConfigError(
            f"cannot scale {group} to {count!r}: the count must be a whole number, at least"
            f" {least} (min_workers){upper}"
        )
    return group
