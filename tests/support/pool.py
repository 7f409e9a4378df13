"""A rack's hosts as a pool."""

from raycluster_sdk import ClusterConfig

CLAIM = "/var/tmp/raycluster-pool/claim"


def pool_config(rack, workers=1, order=None, **keys):
    data = rack.config_dict(workers=(), min_workers=workers, **keys)
    hosts = [rack[index].ip for index in order or range(len(rack))]
    return ClusterConfig.from_dict({**data, "provider": {"type": "pool", "hosts": hosts}})


def claimed(rack):
    return [host.ip for host in rack if host.path(CLAIM).exists()]
