"""What a running Ray is asked, and what it answers."""

from __future__ import annotations

import enum
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Literal, Protocol

import attrs

Resources = Mapping[str, float]


@attrs.frozen
class RayNode:
    node_id: str
    resources: Resources


@attrs.frozen
class Work:
    """A job, an actor or a task that is running. `node` is None where it is not known.

    A `RayApi` gives Ray's id of the node; plans and results give the node's name.
    """

    kind: Literal["job", "actor", "task", "objects"]
    id: str
    name: str
    node: str | None = None

    def __str__(self) -> str:
        name = f" ({self.name})" if self.name and self.name != self.id else ""
        return f"{self.kind} {self.id}{name}" + (f" on {self.node}" if self.node else "")


@attrs.frozen(kw_only=True)
class Load:
    """Ray's own report, a few seconds old. Each shape is what one task, actor or bundle needs."""

    # Tasks and actors that wait for resources.
    pending: tuple[Resources, ...] = ()
    # Placement groups that wait: their strategy and bundles.
    placement_groups: tuple[tuple[str, tuple[Resources, ...]], ...] = ()
    # From `request_resources`: a size to keep, whether it is used or not.
    requested: tuple[Resources, ...] = ()
    # What is in use, by Ray's node id.
    used: Mapping[str, Resources] = attrs.field(factory=dict)
    # When Ray made the report, by the head's clock.
    time: float = 0


class JobStatus(enum.StrEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    STOPPED = "STOPPED"

    @property
    def is_terminal(self) -> bool:
        return self not in (JobStatus.PENDING, JobStatus.RUNNING)


@attrs.frozen(kw_only=True)
class JobRequest:
    id: str
    entrypoint: str = attrs.field(repr=False)
    runtime_env: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    metadata: Mapping[str, str] = attrs.field(factory=dict)
    num_cpus: float | None = None
    num_gpus: float | None = None
    memory: int | None = None
    resources: Resources | None = None


@attrs.frozen(kw_only=True)
class JobInfo:
    id: str
    entrypoint: str = attrs.field(repr=False)
    status: JobStatus
    message: str = ""
    exit_code: int | None = None
    metadata: Mapping[str, str] = attrs.field(factory=dict)


class RayApi(Protocol):
    """One cluster's Ray. A call that gets no answer raises `UnreachableError`."""

    async def nodes(self, node_id: str | None = None) -> Sequence[RayNode]:
        """The nodes that are alive, or the one with this id if it is."""

    async def accepts_jobs(self, head_id: str) -> bool:
        """Whether the head with this node id is ready for a job."""

    async def work(self) -> Sequence[Work]:
        """The user's unfinished jobs, live actors and running tasks."""

    async def load(self) -> Load | None:
        """Demand and use, or None while Ray has no report."""

    async def has_package(self, name: str) -> bool:
        """Whether Ray holds this working directory; it then keeps it for some minutes."""

    async def put_package(self, name: str, archive: bytes) -> None:
        """Store a zipped working directory."""

    async def submit(self, request: JobRequest) -> None:
        """Start a job. A refusal, a taken id included, raises `JobError`."""

    async def job(self, job_id: str) -> JobInfo | None:
        """The submitted job with this id, if any."""

    async def jobs(self) -> Sequence[JobInfo]:
        """All submitted jobs, oldest first."""

    async def logs(self, job_id: str) -> str:
        """All that the job has printed. `JobError` if that is lost."""

    def tail(self, job_id: str) -> AsyncGenerator[str, None]:
        """The log from its start, as it grows. The end of the stream says nothing of the job."""

    async def stop(self, job_id: str) -> None:
        """Ask a job to stop."""
