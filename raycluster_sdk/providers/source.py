"""The HostSource protocol."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.model.lease import Forecast, Lease
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.runners.protocol import CommandRunner


@attrs.frozen(kw_only=True)
class Machine(Lease):
    """A machine that a node holds, waits for, or has lost.

    Attributes:
        id: What the source calls the machine or the request, such as a host's name or `job 12`.
            It is shown to people, and tells one machine from another.
        pending: Why the machine has not come yet; empty once it has.
        lost: Why the machine is gone; empty while it is there. It is still released.
        outdated: Why the machine is not what the config asks for. `up` moves the node.
        expiring: Why the machine is about to be taken away. `up` and `watch` move a worker.
        seconds_left: How long the node may keep the machine; None if there is no limit.
        blocked: Why a pending machine will never come as it was asked for. `up` does not wait.
        host: Where to log in, as `[user@]host[:port]` with the config's `auth`, or as a `Login`.
            A machine that is neither pending nor lost needs it.
        connect: Makes the way to run commands there, in place of SSH. It is called once for each
            `id`, and the provider closes what it returns.
        measure: Tells what Ray may use, where that is less than the whole machine: any of `CPU`,
            `GPU`, `memory` in bytes with the object store included, and a bound on
            `object_store_memory`.
        disposable: Releasing ends all that runs there, so `down` releases it even if it does not
            answer.
    """

    host: str | Login | None = None
    connect: Callable[[], CommandRunner] | None = attrs.field(default=None, eq=False, repr=False)
    measure: Callable[[CommandRunner], Awaitable[Mapping[str, float]]] | None = attrs.field(
        default=None, eq=False, repr=False
    )
    disposable: bool = False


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
            spec: The node. Ray has been stopped there, if the machine could be reached.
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
