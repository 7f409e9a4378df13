"""A cluster for the length of one job."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from raycluster_sdk.cluster.cluster import Cluster, LocalPath
from raycluster_sdk.cluster.jobs import Job, JobResult, new_job_id
from raycluster_sdk.concurrency import check_timeout
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import JobError, NotRunningError, RayClusterError, UnreachableError
from raycluster_sdk.events import ApplyStarted, EventStream, Listener
from raycluster_sdk.interrupts import interruptible
from raycluster_sdk.model.plan import ActionKind
from raycluster_sdk.providers.protocol import Provider

T = TypeVar("T")


@interruptible
async def run_job(
    config: ClusterConfig,
    entrypoint: str | Sequence[str],
    *,
    working_dir: LocalPath | None = None,
    excludes: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    job_id: str | None = None,
    metadata: Mapping[str, str] | None = None,
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    memory: int | None = None,
    resources: Mapping[str, float] | None = None,
    submitter: str | None = None,
    timeout: float | None = None,
    keep: bool = False,
    provider: Provider | None = None,
    on_event: Listener | None = None,
    progress: bool = False,
) -> JobResult:
    """Bring the cluster up, run a job to its end, and return the result with its logs.

    A cluster that this call created is taken down however the call ends, unless `keep`. One that
    was there before stays; at `timeout`, or on cancellation, only the job is stopped.

    Args:
        config: The cluster to run the job on.
        entrypoint: A shell command, or a program and its exact arguments.
        working_dir: A local folder or archive to upload and run in, or a URI.
        excludes: Gitignore patterns for what to leave out of uploaded folders.
        env: Environment variables for the job, as exact text.
        runtime_env: Ray's runtime environment. Local files that it names are read or uploaded.
        job_id: The job's id. If the same job already has it, that job is waited for.
        metadata: Strings that Ray keeps with the job.
        num_cpus: CPUs to reserve for the entrypoint.
        num_gpus: GPUs to reserve for the entrypoint.
        memory: Bytes of memory to reserve for the entrypoint.
        resources: Custom resources to reserve for the entrypoint.
        submitter: A command of yours that submits the job, run on the head.
        timeout: The most seconds to wait for the job, counted from its submission.
        keep: Leave the cluster running even if this call created it.
        provider: A provider to use in place of the one that the config names.
        on_event: Called with each event of the cluster.
        progress: Show progress in the terminal or notebook.

    Returns:
        How the job ended, with its log. A job that failed is a result, not an error.

    Raises:
        ApplyError: The cluster did not come up. See `Cluster.up` for its other errors.
        JobError: The job could not be submitted.
        DeadlineError: The job had not ended at `timeout`.
    """
    # This loads the updater and PyYAML, which the library's import does without.
    from raycluster_sdk.cluster.submission import Submission, prepare

    check_timeout(timeout)
    cluster = Cluster(config, provider=provider, on_event=on_event, progress=progress)
    stay = Stay(cluster, take_down=not keep)
    given = Submission(
        entrypoint=entrypoint,
        working_dir=working_dir,
        excludes=excludes,
        env=env,
        runtime_env=runtime_env,
        job_id=new_job_id() if job_id is None else job_id,
        metadata=metadata,
        num_cpus=num_cpus,
        num_gpus=num_gpus,
        memory=memory,
        resources=resources,
        submitter=submitter,
    )
    # A job that can't be submitted must not start or change a cluster.
    await prepare(cluster.config, given)

    async def work() -> JobResult:
        await cluster.up()
        job = await stay.submit(**attrs.asdict(given, recurse=False))
        return await with_logs(job, await job.wait(timeout))

    async with cluster:
        result, trouble = await stay.around(work())
    # The result and the logs exist nowhere else by now, so the trouble is not raised.
    return attrs.evolve(result, cleanup_error=trouble)


@attrs.define
class Stay:
    """One job on a cluster, and the clean-up after it.

    Attributes:
        take_down: Whether a cluster that the work created goes. Otherwise the job is stopped.
        created: Whether the work created the cluster; known once it has ended.
    """

    cluster: Cluster
    take_down: bool
    created: bool = False
    job: Job | None = None
    # The id of a submission that was cut short, which Ray may have taken.
    _unanswered: str | None = None

    async def submit(self, entrypoint: str | Sequence[str], job_id: str, **arguments: Any) -> Job:
        # A job that has the id already may be someone else's.
        is_free = await self._find(job_id) is None
        try:
            self.job = await self.cluster.submit(entrypoint, job_id=job_id, **arguments)
        except asyncio.CancelledError:
            self._unanswered = job_id if is_free else None
            raise
        return self.job

    async def around(self, work: Coroutine[Any, Any, T]) -> tuple[T, RayClusterError | None]:
        """Clean up however the work ends. Returns its result, and why the clean-up fell short."""
        events = self.cluster.events()
        creation = asyncio.create_task(_saw_creation(events))

        async def clean_up() -> RayClusterError | None:
            events.close()
            self.created = await creation
            try:
                if self.created and self.take_down:
                    await self.cluster.down()
                elif job := self.job or (self._unanswered and await self._find(self._unanswered)):
                    await job.stop()
            except RayClusterError as trouble:
                return trouble
            return None

        try:
            result = await work
        except BaseException as error:
            if trouble := await _to_the_end(clean_up()):
                error.add_note(f"Cleaning up failed too: {trouble}")
            raise
        return result, await _to_the_end(clean_up())

    async def _find(self, job_id: str) -> Job | None:
        try:
            return await self.cluster.job(job_id)
        except JobError:
            return None


async def with_logs(job: Job, result: JobResult) -> JobResult:
    """The log may have gone with its node; the result then says how the job ended."""
    try:
        return attrs.evolve(result, logs=await job.logs())
    except (JobError, UnreachableError, NotRunningError):
        return result


async def _saw_creation(events: EventStream) -> bool:
    """The plan in this event was made under the lock, so two callers cannot both see a creation."""
    async for event in events:
        if isinstance(event, ApplyStarted):
            actions = event.plan.actions
            kinds = {each.node: each.kind for each in actions if each.kind != ActionKind.REMOVE}
            all_new = event.node in kinds and set(kinds.values()) == {ActionKind.CREATE}
            if all_new and not any(each.steps for each in actions if each.node not in kinds):
                events.close()
                return True
    return False


async def _to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """One cancellation waits for the work to finish; a second one cuts it short."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise
