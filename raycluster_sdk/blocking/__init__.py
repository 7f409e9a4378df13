"""`Cluster`, `Job` and the functions without `await`, for scripts, threads and notebooks."""

from raycluster_sdk.blocking import kuberay
from raycluster_sdk.blocking.cluster import Cluster
from raycluster_sdk.blocking.events import EventStream
from raycluster_sdk.blocking.finding import find_clusters
from raycluster_sdk.blocking.jobs import Job, run_job

__all__ = ["Cluster", "EventStream", "Job", "find_clusters", "kuberay", "run_job"]
