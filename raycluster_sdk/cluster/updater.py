"""The Updater: plans, and applies plans under the cluster's lock."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Collection
from typing import TYPE_CHECKING, Self

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.events import EventStream, Listener
from raycluster_sdk.model.plan import Plan
from raycluster_sdk.model.result import ApplyResult
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.decide.consent import Consent, consent_to_up
from raycluster_sdk.updater.decide.intent import (
    Converge,
    Intent,
    Teardown,
    cordoning,
    requesting,
    scaling,
)

if TYPE_CHECKING:
    from raycluster_sdk.updater.operations import Operation


class Updater:
    """Plans and applies changes to any number of clusters, through one provider.

    Each call takes a config, and acts on the cluster that this config's hosts belong to. Nothing
    is carried over from one config to the next. To run commands and jobs too, use `Cluster`, whose
    methods of the same names have the details. It connects on first use.

    Args:
        provider: What reaches the nodes, such as `LocalProvider()`.
        on_event: A function, async or not, that is given every event.
    """

    def __init__(self, provider: Provider, *, on_event: Listener | None = None) -> None:
        # The machinery is loaded on use, to keep the library's import quick.
        from raycluster_sdk.updater.session import Session

        self._session = Session(provider, on_event)
        self._planned: dict[str, ClusterConfig] = {}

    @property
    def provider(self) -> Provider:
        """The provider that was given."""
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
        """Follow the events of all clusters.

        Returns:
            An async iterator over the events from now on.
        """
        return self._session.hub.stream()

    async def plan(
        self,
        config: ClusterConfig,
        *,
        restart: Collection[str] = (),
        reinit: Collection[str] = (),
        replace: Collection[str] = (),
    ) -> Plan:
        """Compare a config with what runs. This takes no lock and changes nothing.

        Args:
            config: What the cluster should be.
            restart: Nodes on which to stop and start Ray, even if nothing differs.
            reinit: Nodes on which to run the setup commands again too.
            replace: Nodes to give a new container. A bare host runs all of its commands again.

        Returns:
            The plan, which is false if there is nothing to do.

        Raises:
            ConfigError: A file that the config names cannot be used.
            UnreachableError: The head does not answer.
        """
        from raycluster_sdk.handover import calls

        plan = await calls.plan(self._operation(config), requesting(restart, reinit, replace))
        self._planned[plan.cluster] = config
        return plan

    async def apply(
        self, plan: Plan, *, config: ClusterConfig | None = None, force: bool = False
    ) -> ApplyResult:
        """Carry out a plan, if all that it saw still holds.

        Args:
            plan: From `plan`, or from `Plan.from_json`.
            config: For a loaded plan, the config that it was made for.
            force: End the work, and take over the things, that the plan names. It waives no check.

        Returns:
            What was done, ended and deleted.

        Raises:
            StalePlanError: The nodes, the config or the mounted files have changed.
            RayClusterError: Any error of `up`.
        """
        check_plan(plan)
        config = config or plan.config or self._planned.get(plan.cluster)
        if config is None:
            raise ConfigError(
                "a saved plan holds no config; pass the one it was made for as config="
            )
        intent = Converge(plan.requests)
        return await self._converge(config, intent, "apply", Consent(force=force, reviewed=plan))

    async def up(
        self,
        config: ClusterConfig,
        *,
        force: bool = False,
        wait_for_idle: float | None = None,
        restart: Collection[str] = (),
        reinit: Collection[str] = (),
        replace: Collection[str] = (),
    ) -> ApplyResult:
        """Plan and apply, as one step under the cluster's lock.

        Args:
            config: What the cluster should be.
            force: End the work, and take over the things, that the plan names. It waives no check.
            wait_for_idle: Pull, build and check, and then wait up to so many seconds for the work
                in the way to end. With `force`, what is left after that is ended.
            restart: As for `plan`.
            reinit: As for `plan`.
            replace: As for `plan`.

        Returns:
            What was done, ended and deleted.

        Raises:
            ApplyError: Some nodes failed.
            DisruptionError: Running work would end with the head, or outlasted `wait_for_idle`.
            ConflictError: Something of someone else's is in the way.
            VersionMismatchError: Nodes would differ in their Ray or Python.
            ClusterBusyError: Someone else holds the lock.
            UnreachableError: The head does not answer.
        """
        consent = consent_to_up(force, wait_for_idle)
        return await self._converge(config, requesting(restart, reinit, replace), "up", consent)

    async def scale(
        self,
        config: ClusterConfig,
        count: int,
        *,
        group: str | None = None,
        release: Collection[str] = (),
    ) -> ApplyResult:
        """Resize one group, and change nothing else. The cluster remembers the count.

        Args:
            config: The cluster's config, from which new workers are made.
            count: The number of workers, within the group's bounds.
            group: The worker group; by default, the only one.
            release: The nodes to give up first.

        Returns:
            What was done, ended and deleted.

        Raises:
            ConfigError: The group does not exist, or the count is out of its bounds.
            NotRunningError: The head is not running.
            ApplyError: Some workers failed.
        """
        check_config(config)
        return await self._change(config, scaling(config, count, group, release), "scale")

    async def drain(self, config: ClusterConfig, node: str) -> ApplyResult:
        """Take a worker out of service until `uncordon`. It stays set up.

        Args:
            config: The cluster's config.
            node: A worker's name.

        Returns:
            What was done and ended.

        Raises:
            ConfigError: The node is the head, or does not exist.
            ApplyError: It could not be stopped. It is cordoned all the same.
        """
        return await self._change(config, cordoning(node), "drain")

    async def uncordon(self, config: ClusterConfig, node: str) -> None:
        """Let the next `up` bring a drained worker back.

        Args:
            config: The cluster's config.
            node: A worker's name.

        Raises:
            ConfigError: The node is the head, or does not exist.
        """
        async with self._changing(config) as operation:
            await operation.uncordon(node)

    async def down(
        self, config: ClusterConfig, *, if_idle: bool = False, volumes: bool = False
    ) -> ApplyResult:
        """Stop and clean every node. Safe to repeat.

        Args:
            config: A config that lists at least one of the cluster's hosts.
            if_idle: Stop nothing while work runs, or cannot be listed.
            volumes: Also delete what this call would keep, and what earlier ones kept.

        Returns:
            What was ended, kept and deleted.

        Raises:
            DisruptionError: With `if_idle`, the cluster is not known to be idle.
            ApplyError: Some nodes could not be reached or cleaned; the others were.
        """
        return await self._change(config, Teardown(if_idle=if_idle, volumes=volumes), "down")

    async def forget(self, config: ClusterConfig, host: str) -> None:
        """Say that a silent host is gone, so that no call waits for it any more.

        A listed host must have left the config. A pool's node gets another host, even the head.

        Args:
            config: The cluster's config.
            host: The node's name, as in plans and in the status. In a pool, also its host's.

        Raises:
            ConfigError: The config still lists the host, or the pool's host answers.
            NotRunningError: The host is not a member of the cluster.
        """
        async with self._changing(config) as operation:
            await operation.forget(host)

    async def _change(self, config: ClusterConfig, intent: Intent, name: str) -> ApplyResult:
        async with self._changing(config) as operation:
            return await operation.change(intent, name)

    async def _converge(
        self, config: ClusterConfig, intent: Converge, name: str, consent: Consent
    ) -> ApplyResult:
        from raycluster_sdk.handover import calls

        return await calls.converge(lambda _: self._changing(config), config, intent, name, consent)

    @contextlib.asynccontextmanager
    async def _changing(self, config: ClusterConfig) -> AsyncIterator[Operation]:
        operation = self._operation(config)
        async with self._session.turn(config.cluster_name):
            yield operation

    def _operation(self, config: ClusterConfig) -> Operation:
        from raycluster_sdk.updater.operations import Operation

        check_config(config)
        return Operation(self._session, config)


def check_config(config: object) -> None:
    if not isinstance(config, ClusterConfig):
        raise ConfigError(
            f"expected a ClusterConfig, not a {type(config).__name__}; see"
            " ClusterConfig.from_yaml and from_dict"
        )


def check_plan(plan: object) -> None:
    if not isinstance(plan, Plan):
        raise ConfigError(f"expected a Plan, not a {type(plan).__name__}; see Plan.from_json")
