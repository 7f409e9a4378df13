"""The HostSource protocol."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.model.lease import Forecast
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.machine import Machine


@runtime_checkable
class HostSource(Protocol):
    """Obtains machines and gives them back. `SourceProvider` does all the rest.

    The source must remember, outside this process, which machine belongs to which node of which
    cluster. Calls come concurrently, and one instance may serve several clusters. A subclass may
    leave out `forecast`.
    """

    async def machines(self, config: ClusterConfig) -> Mapping[str, Machine]:
        """List what a cluster has acquired and not released. This changes nothing.

        Args:
            config: The cluster's config.

        Returns:
            The machines by node name, also those that are pending. One that is gone may be left
            out, or listed as `lost` to say why.

        Raises:
            UnreachableError: The source cannot be asked.
        """

    async def acquire(self, specs: Sequence[NodeSpec], *, force: bool) -> None:
        """Ask for a machine for each node, without waiting for it to come.

        Once this returns, `machines` must list them all. The request must carry the cluster's and
        the node's name from its first moment, so that a caller who dies here leaks nothing.

        Args:
            specs: Nodes of one cluster that `machines` has just not listed. What each one asks
                for is in its `settings.machine`.
            force: The caller agrees to take over machines that others have abandoned.

        Raises:
            ConflictError: Too few are free. The call is tried again for as long as
                `update.acquire_timeout_s` allows, so it should keep none of them.
        """

    async def release(self, spec: NodeSpec) -> None:
        """Give a node's machine back, or withdraw its request. Safe to repeat.

        Once this returns, `machines` must no longer list the node.

        Args:
            spec: The node. Ray has been stopped there, if the machine could be reached. If that is
                `silent`, the user has said with `forget` that it is gone.
        """

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        """Hold the cluster's lock until the call is cancelled, or return if the lock is lost.

        The cluster may have no machine yet. The lock must free itself when its holder dies.

        Args:
            spec: The cluster's head.
            holder: Who is asking; shown to anyone who finds the lock taken.
            acquired: Called once the lock is held.

        Raises:
            ClusterBusyError: At once, if someone else holds the lock.
        """

    async def forecast(self, specs: Sequence[NodeSpec]) -> Forecast:
        """Tell a plan what would come of `acquire`. This changes nothing.

        Args:
            specs: Nodes of one cluster. One that has a machine will release it first.

        Returns:
            The shortages, and any notes for the plan.

        Raises:
            ConfigError: A request could never be met.
        """
        return Forecast()
