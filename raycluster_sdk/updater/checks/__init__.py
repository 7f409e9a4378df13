"""Checks of hosts and of the network between them, for `Cluster.check` and for an apply."""
