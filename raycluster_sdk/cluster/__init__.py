"""`Cluster`, and using a running cluster: commands, jobs, status and autoscaling."""

from raycluster_sdk.cluster.cluster import Cluster as Cluster
