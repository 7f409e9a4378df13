"""A rack's hosts as a pool."""

from raycluster_sdk import ClusterConfig

CLAIM = "/var/tmp/raycluster-pool/claim"


def pool_config(rack, workers=1, order=None, **keys):
    data = rack.config_dict(workers=(), min_workers=workers, **keys)
    hosts = [rack[index].ip for index in order or range(len(rack))]
    return ClusterConfig.from_dict({**data, "provider": {"type": "pool", "hosts": hosts}})


def pool_files(rack):
    """The claims and notes on the hosts."""
    return [str(file) for host in rack for file in host.path(CLAIM).parent.glob("*")]


def heads(rack):
    """The hosts that run a GCS."""
    return [x.ip for x in rack if any("gcs/gcs_server " in line for line in x.processes().values())]


def claimed(rack):
    return [host.ip for host in rack if host.path(CLAIM).exists()]
