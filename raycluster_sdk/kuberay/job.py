"""Running a RayJob as KubeRay's operator does."""

from __future__ import annotations

import contextlib
import itertools
import secrets
from typing import TYPE_CHECKING

import attrs

from raycluster_sdk.cluster.cluster import Cluster
from raycluster_sdk.cluster.jobs import JobResult
from raycluster_sdk.concurrency import deadline
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import (
    CommandError,
    DeadlineError,
    JobError,
)
from raycluster_sdk.events import Listener
from raycluster_sdk.interrupts import interruptible
from raycluster_sdk.model.ray_api import JobStatus
from raycluster_sdk.providers.protocol import Provider

if TYPE_CHECKING:
    from raycluster_sdk.cluster.stay import Stay
    from raycluster_sdk.kuberay.job_spec import JobSpec


@interruptible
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

        With `shutdownAfterJobFinishes`, the cluster is taken down as by `run_job`, however the
        call ends. One that `up` made stays, and at most the job is stopped.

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
        # The machinery is loaded on use, to keep the library's import quick.
        from raycluster_sdk.cluster.stay import Stay

        spec = self._spec
        async with Cluster(
            self.config, provider=provider, on_event=on_event, progress=progress
        ) as cluster:
            job_id = spec.job_id
            for number in itertools.count(2):
                name = job_id or f"{spec.id_prefix}-{secrets.token_hex(3)}"
                stay, is_last = (
                    Stay(cluster, name, keep=not spec.shutdown),
                    number > spec.retries + 1,
                )
                result, trouble = await stay.around(_attempt(stay, spec, name, is_last))
                # After a failed clean-up, another attempt would not get a new cluster.
                if result and (trouble or is_last or result.status is not JobStatus.FAILED):
                    break
                if trouble:
                    raise trouble
                if spec.job_id and not stay.took_down:
                    # The cluster stays, and remembers the id.
                    job_id = f"{spec.job_id}-{number}"
        assert result is not None
        return attrs.evolve(result, cleanup_error=trouble, kept=stay.kept)


async def _attempt(stay: Stay, spec: JobSpec, job_id: str, is_last: bool) -> JobResult | None:
    """None if the job could not be submitted, and another attempt is left."""

    def too_slow() -> DeadlineError:
        state = "had not ended" if stay.job else "had not been submitted"
        return DeadlineError(
            f"the job {job_id} {state} at activeDeadlineSeconds ({spec.deadline_s} s)"
        )

    async with deadline(spec.deadline_s, too_slow), contextlib.AsyncExitStack() as stack:
        if not spec.selects_cluster:
            await stay.up()
        if spec.autoscale:
            await stack.enter_async_context(stay.cluster.autoscale())
        try:
            await stay.submit(spec.entrypoint, **spec.arguments)
            result = await stay.wait()
        except (JobError, CommandError):
            if is_last:
                raise
            stay.keep, stay.job = False, None
            return None
    # The next attempt gets a new cluster.
    stay.keep &= result.status is not JobStatus.FAILED or is_last
    return await stay.with_logs(result)
