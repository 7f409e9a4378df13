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
from raycluster_sdk.errors import JobError, RayClusterError
from raycluster_sdk.events import ApplyStarted, Event, Listener
from raycluster_sdk.model.plan import ActionKind
from raycluster_sdk.providers.protocol import Provider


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
    """
    cluster = Cluster(config, provider=provider, on_event=on_event, progress=progress)
    created = False
    job: Job | None = None

    def note_creation(event: Event) -> None:
        # This plan was made under the lock, so two callers cannot both take the credit.
        nonlocal created
        if isinstance(event, ApplyStarted):
            plan = event.plan
            kinds = {
                each.node: each.kind for each in plan.actions if each.kind != ActionKind.REMOVE
            }
            all_new = event.node in kinds and set(kinds.values()) == {ActionKind.CREATE}
            created |= all_new and not any(
                each.steps for each in plan.actions if each.node not in kinds
            )

    async def clean_up() -> None:
        if created and not keep:
            await cluster.down()
        elif job is not None:
            await job.stop()

    cluster._access.session.hub.add(note_creation)
    async with cluster:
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
            with contextlib.suppress(JobError):
                result = attrs.evolve(result, logs=await job.logs())
        except BaseException as error:
            try:
                await _to_the_end(clean_up())
            except RayClusterError as trouble:
                error.add_note(f"Cleaning up failed too: {trouble}")
            raise
        try:
            await _to_the_end(clean_up())
        except RayClusterError as trouble:
            # The result and the logs exist nowhere else by now.
            return attrs.evolve(result, cleanup_error=trouble)
    return result


async def _to_the_end(work: Coroutine[Any, Any, None]) -> None:
    """One cancellation waits for the work to finish; a second one cuts it short."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with contextlib.suppress(RayClusterError):
            await task
        raise
