"""`Cluster`, `Job` and `run_job` without `await`, for scripts, threads and notebooks."""

from raycluster_sdk.blocking.cluster import Cluster
from raycluster_sdk.blocking.events import EventStream
from raycluster_sdk.blocking.jobs import Job, run_job

__all__ = ["Cluster", "EventStream", "Job", "run_job"]
