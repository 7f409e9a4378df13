"""`raycluster_sdk.kuberay` without `await`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from raycluster_sdk import kuberay
from raycluster_sdk.blocking.callbacks import Listening
from raycluster_sdk.blocking.docs import documented_like
from raycluster_sdk.cluster.jobs import JobResult
from raycluster_sdk.config.model import ClusterConfig, ProviderConfig
from raycluster_sdk.events import Listener
from raycluster_sdk.interrupts import interruptible
from raycluster_sdk.kuberay import Supply, export, export_yaml, load
from raycluster_sdk.providers.protocol import Provider

if TYPE_CHECKING:
    from raycluster_sdk.kuberay.job_spec import JobSpec

__all__ = ["RayJob", "export", "export_yaml", "load", "load_job"]


@interruptible
@documented_like(kuberay.RayJob)
@attrs.frozen
class RayJob:
    """A job with its cluster, from `load_job`.

    Attributes:
        config: The job's cluster, as in `raycluster_sdk.kuberay.RayJob`.
    """

    config: ClusterConfig
    _spec: JobSpec = attrs.field(repr=False)

    def run(
        self,
        *,
        provider: Provider | None = None,
        on_event: Listener | None = None,
        progress: bool = False,
    ) -> JobResult:
        """Bring the cluster up, run the job to its end, and try again up to `backoffLimit` times.

        With `shutdownAfterJobFinishes`, a cluster that this call created is taken down however the
        call ends. One that was there before stays, and at most the job is stopped.
        """
        listening, job = Listening(on_event), kuberay.RayJob(self.config, self._spec)
        return listening.wait(
            job.run(provider=provider, on_event=listening.listener, progress=progress)
        )


@documented_like(kuberay.load_job)
def load_job(
    path: str | os.PathLike[str],
    name: str | None = None,
    provider: ProviderConfig | Mapping[str, Any] | str | None = None,
    volumes: Mapping[str, Supply] | None = None,
    secrets: Mapping[str, Supply] | None = None,
    variables: Mapping[str, str | int | float] | None = None,
) -> RayJob:
    """Translate a RayJob. Nothing is started before `run` is called."""
    job = kuberay.load_job(path, name, provider, volumes, secrets, variables)
    return RayJob(job.config, job._spec)
