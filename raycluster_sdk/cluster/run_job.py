"""A cluster for the length of one job."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.cluster.cluster import Cluster, LocalPath
from raycluster_sdk.cluster.jobs import Job, JobResult
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import JobError, RayClusterError, UnreachableError
from raycluster_sdk.events import ApplyStarted, EventStream, Listener
from raycluster_sdk.interrupts import interruptible
from raycluster_sdk.model.plan import ActionKind
from raycluster_sdk.providers.protocol import Provider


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
    cluster = Cluster(config, provider=provider, on_event=on_event, progress=progress)
    job: Job | None = None

    async def clean_up() -> None:
        events.close()
        if await created and not keep:
            await cluster.down()
        elif job is not None:
            await job.stop()

    async with cluster:
        events = cluster.events()
        created = asyncio.create_task(saw_creation(events))
        try:
            await cluster.up()
            job = await cluster.submit(
                entrypoint,
                working_dir=working_dir,
                excludes=excludes,
                env=env,
                runtime_env=runtime_env,
                job_id=job_id,
                metadata=metadata,
                num_cpus=num_cpus,
                num_gpus=num_gpus,
                memory=memory,
                resources=resources,
                submitter=submitter,
            )
            result = await job.wait(timeout)
            # The log may have gone with its node; the result then says how the job ended.
            with contextlib.suppress(JobError, UnreachableError):
                result = attrs.evolve(result, logs=await job.logs())
        except BaseException as error:
            try:
                await to_the_end(clean_up())
            except RayClusterError as trouble:
                error.add_note(f"Cleaning up failed too: {trouble}")
            raise
        try:
            await to_the_end(clean_up())
        except RayClusterError as trouble:
            # The result and the logs exist nowhere else by now.
            return attrs.evolve(result, cleanup_error=trouble)
    return result


async def saw_creation(events: EventStream) -> bool:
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


async def to_the_end(work: Coroutine[Any, Any, None]) -> None:
    """One cancellation waits for the work to finish; a second one cuts it short."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with contextlib.suppress(RayClusterError):
            await task
        raise
