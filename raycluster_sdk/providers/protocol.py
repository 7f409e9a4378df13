"""The Provider protocol."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.model.ray_api import RayApi
from raycluster_sdk.model.requests import Command, StepContext, VersionSource
from raycluster_sdk.model.steps import Step

if TYPE_CHECKING:
    from raycluster_sdk.model.record import Record, Versions
    from raycluster_sdk.model.spec import NodeSpec
    from raycluster_sdk.model.state import Node, NodeState
    from raycluster_sdk.model.tree import Tree


@runtime_checkable
class Provider(Protocol):
    """Looks at nodes and acts on them, one at a time. It decides nothing.

    Calls come concurrently, and one instance may serve several clusters. A node that does not
    answer raises `UnreachableError`.
    """

    async def open(self) -> None:
        """Get ready for use. Each user of the provider calls this once, and later `close`."""

    async def close(self) -> None:
        """Disconnect when the last user leaves. Nodes keep running; `open` may follow."""

    async def discover(self, config: ClusterConfig) -> Sequence[str]:
        """Find the cluster's counted nodes. This changes nothing.

        Args:
            config: The cluster's config.

        Returns:
            The names of those that exist. Listed hosts are not among them.

        Raises:
            UnreachableError: What keeps the nodes does not answer.
        """

    async def observe(self, spec: NodeSpec, *, thorough: bool) -> NodeState:
        """Read a node's record and its live facts. This changes nothing.

        Args:
            spec: The node, which need not exist.
            thorough: Also look at its mounted files and its image.

        Returns:
            The node's state; `NodeState()` if it has nothing of the cluster's.

        Raises:
            UnreachableError: The node does not answer.
            FormatError: Its record comes from a later release.
        """

    async def versions(self, node: Node, source: VersionSource) -> Versions | None:
        """Tell a node's versions of Ray and Python.

        Args:
            node: The node.
            source: The `running` Ray, the one `installed` on the node, or the one in the wanted
                `image`.

        Returns:
            The versions, or None if they cannot be told.
        """

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        """Hold the cluster's lock until the call is cancelled, or end if the lock is lost.

        The lock must free itself when the calling process dies.

        Args:
            spec: The node that keeps the lock, which need not exist yet.
            holder: Who is asking; shown to anyone who finds the lock taken.
            acquired: Called once the lock is held.

        Raises:
            ClusterBusyError: At once, if someone else holds the lock.
        """

    async def save(self, node: Node, record: Record) -> None:
        """Replace a node's record, atomically.

        Args:
            node: The node.
            record: What `observe` is to return from now on.
        """

    async def perform(self, node: Node, step: Step, context: StepContext) -> None:
        """Carry out one step, which must be safe to repeat. Cancelling ends its command.

        Args:
            node: The node, as it was last observed.
            step: What to do.
            context: The step's details, and where its output goes.

        Raises:
            CommandError: A user's command failed.
        """

    async def run(self, node: Node, command: Command) -> int:
        """Run a command with the node's environment.

        Args:
            node: The node.
            command: The text, where it runs, and where its output goes.

        Returns:
            Its exit status.

        Raises:
            NotRunningError: The place where it should run is not there.
        """

    async def upload(self, node: Node, tree: Tree, target: str) -> None:
        """Copy a local file, or a folder's contents, to the place where Ray runs.

        Args:
            node: The node.
            tree: The local file or folder, as it was scanned.
            target: The path on the node.

        Raises:
            CommandError: The node cannot write the target.
        """

    async def download(self, node: Node, source: str, target: Path, *, into: bool) -> None:
        """Copy a file, or a folder's contents, from the place where Ray runs.

        Args:
            node: The node.
            source: The path on the node.
            target: The path on this machine.
            into: Put a file into the target, as into a folder.

        Raises:
            CommandError: The node cannot read the source.
        """

    async def forward(self, node: Node, address: tuple[str, int], port: int) -> tuple[str, int]:
        """Open a way from this machine to an address of a node. It lasts until `close`.

        Args:
            node: The node.
            address: The host and the port, as the node sees them.
            port: The port to listen on here; 0 for any.

        Returns:
            The host and the port to connect to.

        Raises:
            ConflictError: Something else listens at `port`.
        """

    async def ray_api(self, head: Node) -> RayApi:
        """Get a client for a running Ray.

        Args:
            head: The head, whose dashboard is at `head.head.dashboard`.

        Returns:
            The API for nodes, demand and jobs.
        """
