"""Running a RayJob as KubeRay's operator does."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.cluster.cluster import Cluster
from raycluster_sdk.cluster.jobs import Job, JobResult
from raycluster_sdk.cluster.run_job import saw_creation, to_the_end
from raycluster_sdk.concurrency import deadline
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    CommandError,
    DeadlineError,
    JobError,
    RayClusterError,
    UnreachableError,
)
from raycluster_sdk.events import Listener
from raycluster_sdk.model.ray_api import JobStatus
from raycluster_sdk.providers.protocol import Provider

if TYPE_CHECKING:
    from raycluster_sdk.config.kuberay.job import JobSpec


@attrs.frozen
class RayJob:
    """A job with its cluster, from `load_job`.

    Attributes:
        config: The job's cluster. For keys that a manifest lacks, such as `auth`, make a copy with
            `attrs.evolve(job, config=...)`. With `clusterSelector` it only leads to that cluster,
            and must not be applied.
    """

    config: ClusterConfig
    _spec: JobSpec = attrs.field(repr=False)

    async def run(
        self,
        *,
        provider: Provider | None = None,
        on_event: Listener | None = None,
        progress: bool = False,
    ) -> JobResult:
        """Bring the cluster up, run the job to its end, and try again up to `backoffLimit` times.

        With `shutdownAfterJobFinishes`, a cluster that this call created is taken down however the
        call ends. One that was there before stays, and at most the job is stopped.

        Args:
            provider: A provider to use in place of the one that the config names.
            on_event: Called with each event of the cluster.
            progress: Show progress in the terminal or notebook.

        Returns:
            How the last attempt ended, with its log. A job that failed is a result, not an error.

        Raises:
            ApplyError: The cluster did not come up. See `Cluster.up` for its other errors.
            NotRunningError: The cluster of `clusterSelector` does not run.
            JobError: The last attempt could not be submitted.
            CommandError: The submitter of the last attempt failed.
            DeadlineError: An attempt outlasted `activeDeadlineSeconds`. Its job was stopped.
        """
        spec = self._spec
        async with Cluster(
            self.config, provider=provider, on_event=on_event, progress=progress
        ) as cluster:
            job_id = spec.job_id
            for number in range(2, spec.retries + 2):
                attempt = _Attempt(cluster, spec, job_id, is_last=False)
                result = await attempt.run()
                if result and not attempt.calls_for_another:
                    return result
                if spec.job_id and not attempt.created:
                    # The cluster stays, and remembers the id.
                    job_id = f"{spec.job_id}-{number}"
            result = await _Attempt(cluster, spec, job_id, is_last=True).run()
            assert result is not None
            return result


@attrs.define
class _Attempt:
    cluster: Cluster
    spec: JobSpec
    job_id: str | None
    is_last: bool
    created: bool = False
    calls_for_another: bool = False
    _job: Job | None = None

    async def run(self) -> JobResult | None:
        """None if the job could not be submitted, and another attempt is left."""
        events = self.cluster.events()
        creation = asyncio.create_task(saw_creation(events))

        async def clean_up() -> None:
            events.close()
            self.created = await creation
            if self.created and (self.spec.shutdown or self.calls_for_another):
                await self.cluster.down()
            elif self._job is not None:
                await self._job.stop()

        try:
            result = await self._until_the_end()
        except BaseException as error:
            try:
                await to_the_end(clean_up())
            except RayClusterError as trouble:
                error.add_note(f"Cleaning up failed too: {trouble}")
            raise
        try:
            await to_the_end(clean_up())
        except RayClusterError as trouble:
            if result is None:
                raise
            # Another attempt would not get a new cluster.
            self.calls_for_another = False
            return attrs.evolve(result, cleanup_error=trouble)
        return result

    async def _until_the_end(self) -> JobResult | None:
        cluster, spec = self.cluster, self.spec
        job_id = self.job_id or f"{spec.id_prefix}-{secrets.token_hex(3)}"

        def too_slow() -> DeadlineError:
            state = "had not ended" if self._job else "had not been submitted"
            return DeadlineError(
                f"the job {job_id} {state} at activeDeadlineSeconds ({spec.deadline_s} s)"
            )

        async with deadline(spec.deadline_s, too_slow), contextlib.AsyncExitStack() as stack:
            if not spec.selects_cluster:
                await cluster.up()
            if spec.autoscale:
                await stack.enter_async_context(cluster.autoscale())
            try:
                self._job = await cluster.submit(spec.entrypoint, job_id=job_id, **spec.arguments)
                result = await self._job.wait()
            except (JobError, CommandError):
                if self.is_last:
                    raise
                self.calls_for_another, self._job = True, None
                return None
        self.calls_for_another = result.status is JobStatus.FAILED and not self.is_last
        # The log may have gone with its node; the result then says how the job ended.
        with contextlib.suppress(JobError, UnreachableError):
            result = attrs.evolve(result, logs=await self._job.logs())
        return result
