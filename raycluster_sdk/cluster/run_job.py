"""A cluster for the length of one job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from raycluster_sdk.cluster.cluster import Cluster, LocalPath
from raycluster_sdk.cluster.jobs import JobResult, new_job_id
from raycluster_sdk.concurrency import check_timeout
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.events import Listener
from raycluster_sdk.interrupts import interruptible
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

    Calls may share a cluster, also from different processes. If `run_job` made it, the last one
    takes it down however that call ends, unless someone else's work runs there. A cluster that
    `up` or `keep` asked for stays. At `timeout`, or on cancellation, the job is stopped.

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
        keep: Leave the cluster running even if `run_job` made it.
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
    from raycluster_sdk.cluster.stay import Stay
    from raycluster_sdk.cluster.submission import Submission, prepare

    check_timeout(timeout)
    cluster = Cluster(config, provider=provider, on_event=on_event, progress=progress)
    job_id = new_job_id() if job_id is None else job_id
    given = Submission(
        entrypoint=entrypoint,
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
    # A job that can't be submitted must not start or change a cluster.
    await prepare(cluster.config, given)
    stay = Stay(cluster, job_id, keep=keep)

    async def work() -> JobResult:
        await stay.up()
        await stay.submit(
            **attrs.asdict(given, recurse=False, filter=attrs.filters.exclude("job_id"))
        )
        return await stay.with_logs(await stay.wait(timeout))

    async with cluster:
        result, trouble = await stay.around(work())
    # The result and the logs exist nowhere else by now, so the trouble is not raised.
    return attrs.evolve(result, cleanup_error=trouble, kept=stay.kept)
