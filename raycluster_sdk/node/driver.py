"""The NodeDriver protocol."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from raycluster_sdk.model.door import Door
    from raycluster_sdk.model.facts import HostFacts, RayInstall, StorageFault, StoredRecord, Target
    from raycluster_sdk.model.kept import Notes
    from raycluster_sdk.model.kept_jobs import LogFile, Traces
    from raycluster_sdk.model.memory import Writes
    from raycluster_sdk.model.plan import Deletion
    from raycluster_sdk.model.python_env import Unresolved
    from raycluster_sdk.model.ray_api import RayApi
    from raycluster_sdk.model.record import Record, Versions
    from raycluster_sdk.model.requests import Command, VersionSource, Where
    from raycluster_sdk.model.state import NodeState
    from raycluster_sdk.model.tree import MountState, Tree
    from raycluster_sdk.node.steps import NodeStep, Reporter

Result = TypeVar("Result")


class NodeDriver(Protocol):
    """Answers questions about one node, and acts on it. It decides nothing.

    It is made for the node as it was last observed, and holds no state of its own. Questions
    change nothing. Any call raises `UnreachableError` if the node does not answer, and
    `NotRunningError` if it has no machine.
    """

    async def observe(self, *, with_files: bool = False) -> NodeState:
        """Read the node's record and its live facts.

        Args:
            with_files: Also look at its mounted files and its image.

        Returns:
            Its state, which is not `present` if it has nothing of the cluster's.

        Raises:
            FormatError: Its record comes from a later release.
        """

    async def preview_files(self) -> Mapping[str, MountState] | None:
        """Tell what a sync of the mounts would do.

        Returns:
            Each mount's state with its `changes`, by target; None if the files are out of reach.
        """

    async def volume_sizes(self) -> Mapping[str, int]:
        """Measure the node's volumes, which is slow.

        Returns:
            The bytes in each, by name, as far as they can be told.
        """

    async def versions(self, source: VersionSource) -> Versions | None:
        """Tell the versions of Ray and Python.

        Args:
            source: The `running` Ray, the one `installed` on the node, or the one in the wanted
                `image`.

        Returns:
            The versions, or None if they cannot be told.
        """

    async def host_facts(self, *, in_image: bool = False) -> HostFacts:
        """Look at the tools, room and limits in the node's running container, or else on its host.

        Args:
            in_image: Look into a short-lived container of the wanted image instead.

        Returns:
            What was found.

        Raises:
            NotRunningError: The image has yet to be fetched.
            ConfigError: The image is nowhere to be had.
        """

    async def ray_install(self, *, in_image: bool = False) -> RayInstall:
        """Look for Ray as the generated start command would.

        Args:
            in_image: Look into a short-lived container of the wanted image instead.

        Returns:
            What was found.

        Raises:
            CommandError: `activate` failed.
        """

    async def dial(self, targets: Collection[Target], seconds: float) -> Mapping[Target, str]:
        """Open a TCP connection from the node to each target, and close it again.

        Args:
            targets: Addresses and ports.
            seconds: How long to wait for an answer.

        Returns:
            For each target `open`, `silent`, or the system's error.
        """

    def listen(
        self, targets: Collection[Target]
    ) -> AbstractAsyncContextManager[Collection[Target]]:
        """Hold ports of the node open, so that others can dial them.

        Args:
            targets: Its addresses and ports.

        Returns:
            A context manager that gives those which it holds.
        """

    def mark_storage(
        self, mark: str, *, in_image: bool = False, keep_folder: bool = False
    ) -> AbstractAsyncContextManager[StorageFault | None]:
        """Write in the folder of `shared_storage`, as Ray's user, for others to find.

        Args:
            mark: A new name, for a folder that is there while the block runs.
            in_image: Write from a short-lived container of the wanted image.
            keep_folder: Leave the shared folder itself, if it had to be made.

        Returns:
            A context manager that gives what went wrong, if anything.
        """

    async def find_mark(self, mark: str, *, in_image: bool = False) -> StorageFault | None:
        """Wait for another node's mark in the folder of `shared_storage`, and write in it.

        Args:
            mark: What that node's `mark_storage` was given.
            in_image: Look from a short-lived container of the wanted image.

        Returns:
            What went wrong, if anything.
        """

    async def stored_records(self) -> Sequence[StoredRecord]:
        """Read what the login's user keeps on the node's host or, if it has none, its engine.

        Returns:
            The records of all nodes of all clusters.
        """

    async def resolve(self, wanted: Unresolved) -> Sequence[str]:
        """Pin packages for the node. This needs no machine.

        Args:
            wanted: The requirements, and where packages come from.

        Returns:
            Every package, as `name==version` or `name @ url`.

        Raises:
            ConfigError: The requirements cannot be met.
        """

    async def save(self, record: Record) -> None:
        """Replace the node's record, atomically.

        Args:
            record: What `observe` is to return from now on.
        """

    async def perform(
        self,
        step: NodeStep[Result],
        reporter: Reporter,
        *,
        before: Record | None = None,
        after: Record | None = None,
    ) -> Result:
        """Carry out one step. Cancelling ends its command.

        Args:
            step: What to do, with its arguments.
            reporter: Takes its output and progress.
            before: A record to save before anything is changed.
            after: A record to save once the step has succeeded.

        Returns:
            The step's own result.

        Raises:
            CommandError: A user's command failed.
        """

    async def hold(self, holder: str, acquired: Callable[[], None]) -> None:
        """Hold the lock that the node's supervisor heeds, until the call is cancelled.

        Args:
            holder: Who is asking.
            acquired: Called once the lock is held.

        Raises:
            ClusterBusyError: At once, if the supervisor holds it.
        """

    async def renew_stamps(self) -> None:
        """Note the times of mounted files that were only touched, so that looks stay quick."""

    async def kept_notes(self) -> Notes:
        """Read what the node's host remembers of kept things, also once the node has gone.

        Returns:
            The notes of all the cluster's nodes in that home; none without a host.

        Raises:
            FormatError: They come from a later release.
        """

    async def note_kept(self, notes: Notes) -> None:
        """Add to what the node's host remembers.

        Args:
            notes: What `kept_notes` is to include from now on.
        """

    async def delete_kept(self, notes: Notes) -> Sequence[Deletion]:
        """Delete all that the node's host or engine keeps of a cluster that is down.

        Args:
            notes: What `kept_notes` has returned.

        Returns:
            The volumes and the files that were deleted.
        """

    async def recall(self, names: Collection[str]) -> Mapping[str, bytes]:
        """Read files of the node's memory, which lies on its host or else in its container.

        Args:
            names: The files, such as that of the cluster's history.

        Returns:
            The content of those that exist.
        """

    async def remember(self, writes: Writes) -> None:
        """Change files of the node's memory. Only its user can read them, and they go with it.

        Args:
            writes: What to replace, delete and add to.
        """

    async def forget(self) -> None:
        """Delete the memory on a host that has no node, such as a login node."""

    async def note_environment(self) -> None:
        """Note the wanted environment as the node's own, as setting it up or starting it does."""

    async def job_traces(self, job: str = "", *, earlier: bool = False) -> Traces:
        """Read what Ray's log folders on the node say of jobs, whether or not Ray runs.

        Args:
            job: The id of the only job of interest.
            earlier: Leave out the folder of Ray's latest start.

        Returns:
            The states that jobs have been in, and their logs' files.
        """

    async def job_logs(self, logs: Sequence[LogFile]) -> Sequence[bytes | None]:
        """Read the ends of jobs' logs, as much as is kept of one.

        Args:
            logs: From `job_traces`.

        Returns:
            The end of each, or None if it has gone.
        """

    async def run(self, command: Command) -> int:
        """Run a command with the node's environment.

        Args:
            command: The text, where it runs, and where its output goes.

        Returns:
            Its exit status.

        Raises:
            NotRunningError: The place where it should run is not there.
        """

    async def upload(self, tree: Tree, target: str, where: Where = "auto") -> None:
        """Copy a local file, or a folder's contents, to the node.

        Args:
            tree: The local file or folder, as it was scanned.
            target: The path on the node.
            where: `auto` is where Ray runs; `host` and `container` choose one of them.

        Raises:
            CommandError: The node cannot write the target.
        """

    async def download(
        self, source: str, target: Path, where: Where = "auto", *, into: bool = False
    ) -> None:
        """Copy a file, or a folder's contents, from the node.

        Args:
            source: The path on the node.
            target: The path on this machine.
            where: As for `upload`.
            into: Put a file into the target, as into a folder.

        Raises:
            CommandError: The node cannot read the source.
        """

    async def forward(self, address: Target, port: int = 0) -> Target:
        """Open a way from this machine to the node. It lasts until the provider is closed.

        Args:
            address: The host and the port, as the node sees them.
            port: The port to listen on here; 0 for any.

        Returns:
            The host and the port to connect to.

        Raises:
            ConflictError: Something else listens at `port`.
        """

    def door(self) -> Door:
        """Give the front door of the host on which this node is or was a head.

        Returns:
            What looks at the door and changes it, whether or not there is one.
        """

    async def ray_api(self) -> RayApi:
        """Get a client for the Ray whose head this node is.

        Returns:
            The API for nodes, demand and jobs.
        """
