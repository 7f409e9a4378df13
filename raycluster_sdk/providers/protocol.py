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
        """The names of the cluster's counted nodes that exist; hosts are not listed."""

    async def observe(self, spec: NodeSpec, *, thorough: bool) -> NodeState:
        """Read a node's record and live facts; with `thorough`, also its files and its image."""

    async def versions(self, node: Node, source: VersionSource) -> Versions | None:
        """The versions of the `running` Ray, of the one `installed` on the node, or of the one in
        the wanted `image`. None if they cannot be told."""

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        """Take the cluster's lock on a node, call `acquired`, and keep it until cancelled.

        Raises `ClusterBusyError` at once if it is taken, and ends if it is lost. The lock must
        free itself when the calling process dies.
        """

    async def save(self, node: Node, record: Record) -> None:
        """Replace the node's record, atomically."""

    async def perform(self, node: Node, step: Step, context: StepContext) -> None:
        """Carry out a step. A user's command that fails raises `CommandError`; cancelling the
        call ends the command."""

    async def run(self, node: Node, command: Command) -> int:
        """Run a command with the node's environment, and return its exit status."""

    async def upload(self, node: Node, tree: Tree, target: str) -> None:
        """Copy a local file or the contents of a folder to the place where Ray runs."""

    async def download(self, node: Node, source: str, target: Path, *, into: bool) -> None:
        """Copy a file or the contents of a folder from there; a file `into` the target."""

    async def forward(self, node: Node, address: tuple[str, int], port: int) -> tuple[str, int]:
        """An address on this machine, at `port` unless 0, that leads to `address` as the node
        sees it. It lasts until `close`."""

    async def ray_api(self, head: Node) -> RayApi:
        """The API of the Ray whose dashboard is at `head.head.dashboard`."""
