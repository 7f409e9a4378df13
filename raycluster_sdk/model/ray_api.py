"""What a running Ray is asked, and what it answers."""

from __future__ import annotations

import enum
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from typing import Any, Literal, Protocol

import attrs

from raycluster_sdk.model.serve import Application, ServeState

Resources = Mapping[str, float]


@attrs.frozen
class RayNode:
    """A node that Ray lists as alive.

    Attributes:
        node_id: Ray's id for it, which is new at each start.
        resources: Its total resources.
    """

    node_id: str
    resources: Resources


@attrs.frozen(kw_only=True)
class Deployment:
    """The replica counts of one Ray Serve deployment.

    Attributes:
        application: The Serve application that it belongs to.
        name: Its name within the application.
        running: The replicas that take requests.
        starting: The replicas that have a node, and are still loading.
        target: The number of replicas that Serve aims for.
    """

    application: str
    name: str
    running: int
    starting: int
    target: int


@attrs.frozen
class Work:
    """Something that lives on a cluster: a job, an actor, a task, objects or a Serve application.

    Attributes:
        kind: Which of those it is. The objects on one node count as one.
        id: Ray's id for it; for a submitted job, the submission id; for objects, their node's id;
            for an application, its name.
        name: The job's entrypoint, the actor's or task's name, or the objects' count and size.
        node: Where it runs, if that is known. A `RayApi` gives Ray's id of the node; plans and
            results give the node's name.
        job: The id of the job that owns an actor or a task.
        application: The Serve application that it is, or is a replica of.
        class_name: The class of an actor.
        internal: Whether it is one of Ray's own helpers, such as a Serve proxy. Plans and results
            leave these out.
        deployments: For Serve's controller, its deployments; None if it gave no answer.
        driver: Whether it is a job that a program began with `ray.init`, and nobody submitted.
        detached: Whether it is an actor that outlives the job that made it.
        assumed: Whether it stands for what the node may have, since Ray has too much to list.
    """

    kind: Literal["job", "actor", "task", "objects", "application"]
    id: str
    name: str
    node: str | None = None
    job: str | None = attrs.field(default=None, kw_only=True)
    application: str | None = attrs.field(default=None, kw_only=True)
    class_name: str | None = attrs.field(default=None, kw_only=True)
    internal: bool = attrs.field(default=False, kw_only=True, repr=False)
    deployments: tuple[Deployment, ...] | None = attrs.field(default=(), kw_only=True, repr=False)
    driver: bool = attrs.field(default=False, kw_only=True, repr=False)
    detached: bool = attrs.field(default=False, kw_only=True, repr=False)
    assumed: bool = attrs.field(default=False, kw_only=True, repr=False)

    def __str__(self) -> str:
        if self.kind == "application":
            return f"Serve application {self.id}"
        name = f" ({self.name})" if self.name and self.name != self.id else ""
        is_many = self.kind == "objects" or self.assumed
        what = self.name or "objects" if is_many else f"{self.kind} {self.id}{name}"
        return what + (f" on {self.node}" if self.node else "")


@attrs.frozen(kw_only=True)
class Load:
    """Ray's own report of demand and use, which is a few seconds old.

    Attributes:
        pending: What each task or actor that waits for resources needs.
        placement_groups: The strategy and the bundles of each placement group that waits.
        requested: The bundles of `request_resources`: a size to keep, whether it is used or not.
        used: What is in use, by Ray's node id.
        time: When Ray made the report, by the head's clock.
    """

    pending: tuple[Resources, ...] = ()
    placement_groups: tuple[tuple[str, tuple[Resources, ...]], ...] = ()
    requested: tuple[Resources, ...] = ()
    used: Mapping[str, Resources] = attrs.field(factory=dict)
    time: float = 0


class JobStatus(enum.StrEnum):
    """How far a job has come, in Ray's words.

    Attributes:
        PENDING: It waits for resources or for its runtime environment.
        RUNNING: Its entrypoint runs.
        SUCCEEDED: Its entrypoint has ended with status 0.
        FAILED: It has ended in any other way, or could not start.
        STOPPED: Someone has stopped it.
    """

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    STOPPED = "STOPPED"

    @property
    def is_terminal(self) -> bool:
        """Whether the job has ended."""
        return self not in (JobStatus.PENDING, JobStatus.RUNNING)


@attrs.frozen(kw_only=True)
class JobRequest:
    """A job to submit.

    Attributes:
        id: Its submission id.
        entrypoint: Its shell code.
        runtime_env: Ray's runtime environment, with all local files already uploaded.
        metadata: Strings to keep with the job.
        num_cpus: The CPUs to reserve for the entrypoint.
        num_gpus: The GPUs to reserve for it.
        memory: The bytes of memory to reserve for it.
        resources: The custom resources to reserve for it.
    """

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
    """What Ray knows of a submitted job. Its texts may hold secrets.

    Attributes:
        id: Its submission id.
        entrypoint: Its shell code.
        status: How far it has come.
        message: Ray's account of that status.
        exit_code: The entrypoint's exit status, once it has one.
        metadata: The strings that were submitted with it.
        env: The `env_vars` of its runtime environment, so that any client can hide its secrets.
        started: When it was submitted, in milliseconds since 1970.
        read_log: Given None or a number of last lines, yields the log as it is now, in pieces.
            Without it, `RayApi.logs` is read whole.
    """

    id: str
    entrypoint: str = attrs.field(repr=False)
    status: JobStatus
    message: str = ""
    exit_code: int | None = None
    metadata: Mapping[str, str] = attrs.field(factory=dict)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    started: int = attrs.field(default=0, eq=False, repr=False)
    read_log: Callable[[int | None], AsyncGenerator[str, None]] | None = attrs.field(
        default=None, eq=False, repr=False
    )


class RayApi(Protocol):
    """One cluster's Ray. A call that gets no answer raises `UnreachableError`."""

    async def nodes(self, node_id: str | None = None) -> Sequence[RayNode]:
        """The nodes that are alive, or the one with this `node_id` if it is."""

    async def accepts_jobs(self, head_id: str) -> bool:
        """Whether the head whose node id is `head_id` is ready for a job."""

    async def work(self, node_id: str | None = None) -> Sequence[Work]:
        """The unfinished jobs, live actors and running tasks, and the objects on each node.

        With a `node_id`, only what is on that node, for which it may take longer to be sure.
        """

    async def placement_groups(self) -> Sequence[Collection[str]]:
        """For each placement group that has been placed, the ids of its nodes."""

    async def metrics_ports(self) -> Mapping[str, int]:
        """The port on which each node exports its metrics, by the node's id."""

    async def load(self) -> Load | None:
        """Demand and use, or None while Ray has no report."""

    async def applications(self) -> Sequence[Application]:
        """Serve's applications. This is quick on a cluster that does not use Serve."""

    async def serve(self) -> ServeState:
        """Serve's applications, capacity and port. The first call may take some seconds."""

    async def deploy(self, document: Mapping[str, Any]) -> None:
        """Have Serve begin to run `document`, its whole config. A refusal raises `ServeError`."""

    async def set_capacity(self, percent: float | None) -> None:
        """Have Serve aim for this `percent` of its declared applications' replicas."""

    async def has_package(self, name: str) -> bool:
        """Whether Ray holds the working directory `name`; it then keeps it for some minutes."""

    async def put_package(self, name: str, archive: bytes) -> None:
        """Store `archive`, a zipped working directory, under `name`."""

    async def submit(self, request: JobRequest) -> None:
        """Start the job of `request`. A refusal, a taken id included, raises `JobError`."""

    async def job(self, job_id: str) -> JobInfo | None:
        """The submitted job with this `job_id`, if any."""

    async def jobs(self) -> Sequence[JobInfo]:
        """All submitted jobs, oldest first."""

    async def logs(self, job_id: str) -> str:
        """All that the job `job_id` has printed. `JobError` if that is lost."""

    def tail(self, job_id: str) -> AsyncGenerator[str, None]:
        """The log of `job_id` from its start, as it grows. Its end says nothing of the job."""

    async def stop(self, job_id: str) -> None:
        """Ask the job `job_id` to stop."""
