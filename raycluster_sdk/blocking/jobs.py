"""Jobs without `await`."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Any

from raycluster_sdk.blocking.bridge import iterate, wait
from raycluster_sdk.blocking.callbacks import Listening
from raycluster_sdk.blocking.docs import documented_like
from raycluster_sdk.cluster import jobs
from raycluster_sdk.cluster import run_job as async_run_job
from raycluster_sdk.cluster.cluster import LocalPath
from raycluster_sdk.cluster.jobs import JobResult
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.events import Listener
from raycluster_sdk.interrupts import Quietly, interruptible
from raycluster_sdk.model.ray_api import JobStatus
from raycluster_sdk.providers.protocol import Provider


@interruptible
@documented_like(jobs.Job)
class Job:
    """A job on a cluster, from `Cluster.submit`, `Cluster.job` or `Cluster.jobs`.

    It uses that `Cluster`'s connections. Each method rides out a lost connection for up to 60 s
    and then raises `UnreachableError`. It raises `RayApiError` if the dashboard refuses the token
    or keeps failing, and `NotRunningError` if the cluster is down.
    """

    def __init__(self, job: jobs.Job, owner: object) -> None:
        self._job = job
        # A cluster that is collected disconnects.
        self._owner = owner

    @property
    def id(self) -> str:
        """The id under which the job was submitted."""
        return self._job.id

    @property
    def entrypoint(self) -> str:
        """The shell command that the job runs."""
        return self._job.entrypoint

    @property
    def metadata(self) -> Mapping[str, str]:
        """The metadata that was submitted with the job."""
        return self._job.metadata

    def status(self) -> JobStatus:
        """Ask Ray how the job is doing."""
        return wait(self._job.status())

    def wait(self, timeout: float | None = None) -> JobResult:
        """Wait until the job has ended, however it ends."""
        return wait(self._job.wait(timeout))

    def logs(self, tail: int | None = None) -> str:
        """Read what the job has printed so far, on both streams."""
        return wait(self._job.logs(tail))

    def follow(self) -> Generator[str, None, None]:
        """Read the log from its start until the job has ended, without holding it in memory."""
        with Quietly():
            yield from iterate(self._job.follow())

    def stop(self) -> JobResult:
        """Stop the job, and wait until it has ended. A job that has ended is left as it is."""
        return wait(self._job.stop())

    def __repr__(self) -> str:
        return repr(self._job)

    def __str__(self) -> str:
        return str(self._job)

    def _repr_html_(self) -> str:
        return self._job._repr_html_()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        self._job._repr_pretty_(printer, cycle)


@interruptible
@documented_like(async_run_job.run_job)
def run_job(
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
    was there before stays; at `timeout`, or on an interrupt, only the job is stopped.
    """
    listening = Listening(on_event)
    return listening.wait(
        async_run_job.run_job(
            config,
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
            timeout=timeout,
            keep=keep,
            provider=provider,
            on_event=listening.listener,
            progress=progress,
        )
    )
