"""The translation between KubeRay's manifests and a `ClusterConfig`. It runs nothing."""
