"""Following Ray's demand. The names here are for writing a policy for `Cluster.autoscale`."""

from raycluster_sdk.autoscale.policy import default_policy
from raycluster_sdk.autoscale.view import Decision, GroupView, NodeView, Policy, View

__all__ = ["Decision", "GroupView", "NodeView", "Policy", "View", "default_policy"]
