"""The Updater: plans, and applies plans under the cluster's lock."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Self

from raycluster_sdk.config.hosts import worker_bounds
from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.events import EventStream, Listener
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.intent import Intent

if TYPE_CHECKING:
    from raycluster_sdk.updater.operations import Changes


class Updater:
    """Makes clusters match their configs through a provider. It connects on first use."""

    def __init__(self, provider: Provider, *, on_event: Listener | None = None) -> None:
        # The machinery is loaded on use, to keep the library's import quick.
        from raycluster_sdk.updater.session import Session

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
        plan = (await self._changes(config).diff(Intent())).plan
        self._planned[plan.cluster] = config
        return plan

    async def apply(
        self, plan: Plan, *, config: ClusterConfig | None = None, force: bool = False
    ) -> ApplyResult:
        """Carry out a plan, if all that it saw still holds. A loaded plan needs its `config`."""
        check_plan(plan)
        config = config or plan.config or self._planned.get(plan.cluster)
        if config is None:
            raise ConfigError(
                "a saved plan holds no config; pass the one it was made for as config="
            )
        return await self._changes(config).make(Intent(), "apply", force=force, saved=plan)

    async def up(self, config: ClusterConfig, *, force: bool = False) -> ApplyResult:
        """Plan and apply, as one step under the lock."""
        return await self._changes(config).make(Intent(), "up", force=force)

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
        return await self._changes(config).make(intent, "scale")

    async def down(self, config: ClusterConfig) -> ApplyResult:
        """Remove every node. `ApplyError` names those that could not be reached."""
        result = await self._changes(config).make(Intent(teardown=True), "down")
        self._session.members.pop(config.cluster_name, None)
        return result

    async def forget(self, config: ClusterConfig, host: str) -> None:
        """Give up on cleaning a host that has left the config, without contacting it."""
        await self._changes(config).forget(host)

    def _changes(self, config: ClusterConfig) -> Changes:
        from raycluster_sdk.updater.operations import Changes

        check_config(config)
        return Changes(self._session, config)


def check_config(config: object) -> None:
    if not isinstance(config, ClusterConfig):
        raise ConfigError(
            f"expected a ClusterConfig, not a {type(config).__name__}; see"
            " ClusterConfig.from_yaml and from_dict"
        )


def check_plan(plan: object) -> None:
    if not isinstance(plan, Plan):
        raise ConfigError(f"expected a Plan, not a {type(plan).__name__}; see Plan.from_json")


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
