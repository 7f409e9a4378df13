"""The hosts, the callers and the jobs of one seed."""

import functools
import json
import random

from raycluster_sdk import ClusterConfig
from raycluster_sdk.concurrency import now
from raycluster_sdk.fake.ray import Scripted
from raycluster_sdk.fake.world import World
from tests.simulation.callers import Caller
from tests.simulation.rules import Rules

CLUSTER = "ours"
_SUPERVISION = (None, {"restart": True}, {"restart": True, "idle_minutes": 2})


class Site:
    """Three callers share one cluster. In a pool, a fourth has a cluster of its own."""

    def __init__(self, seed, kind):
        self.rng = rng = random.Random(f"{kind} {seed}")
        self.kind, self.world, self.rules = kind, World(), Rules(self)
        self.hosts = [f"h{number}" for number in range(rng.randint(5, 7))]
        self.off, self.full = set(), set()
        self.world.commands.append(Scripted("set up", seconds=rng.choice([0, 2, 15])))
        self.is_stormy = False
        self.story, self.tasks = [], []
        workers = rng.randint(1, 3)
        self.supervise = rng.choices(_SUPERVISION, [6, 1, 1])[0]
        lists = self._pool_lists() if kind == "pool" else self._listed_hosts(workers)
        self.callers = [
            Caller(self, name, hosts, self._config(CLUSTER, hosts, workers))
            for name, hosts in zip(("ann", "bob", "cy"), lists, strict=True)
        ]
        self.rivals = []
        if kind == "pool" and rng.random() < 0.4:
            hosts = rng.sample(self.hosts, rng.randint(2, 4))
            self.rivals = [Caller(self, "rival", hosts, self._config("theirs", hosts, 1))]
        self.log(f"supervise is {self.supervise}")
        for caller in self.everyone:
            self.log(f"{caller.name} lists {caller.hosts}; its clock is {caller.skew:.0f} s off")

    @property
    def everyone(self):
        return self.callers + self.rivals

    def log(self, line):
        self.story.append(f"{now():8.2f} {line}")

    def nodes(self, cluster=CLUSTER):
        """Each node of the cluster that has anything, with its host."""
        return [
            (host, node)
            for host in self.world.hosts.values()
            for node in host.nodes.values()
            if node.cluster == cluster and (node.record or node.ray)
        ]

    def heads(self, cluster=CLUSTER):
        return [(host, node) for host, node in self.nodes(cluster) if node.head]

    def switch_off(self, name):
        self.off.add(name)
        host = self.world.host(name)
        host.locks.clear()
        host.is_off = True
        for node in host.nodes.values():
            node.stop()
        for caller in self.everyone:
            caller.drop_link(name)

    def switch_on(self, name):
        self.off.discard(name)
        host = self.world.host(name)
        for node in host.nodes.values() if host.is_off else ():
            for service in node.services.values():
                service.reboot()
        host.is_off = False

    def _pool_lists(self):
        """Any two have a host in common."""
        rng, hosts = self.rng, self.hosts
        if (kind := rng.random()) < 0.4:
            return [hosts] * 3
        if kind < 0.6:
            # The same free hosts, in lists that begin differently by name.
            self.hosts += ["a0", "a1", "a2"]
            return [self.hosts, hosts[:-3], hosts[:-3]]
        return [hosts, *(rng.sample(hosts, rng.randint(4, len(hosts))) for _ in range(2))]

    def _listed_hosts(self, workers):
        """The last caller's config may have the head elsewhere."""
        hosts = self.hosts[: workers + 1]
        moved = self.rng.choice([hosts, hosts, hosts[::-1], [self.hosts[-1], *hosts[1:]]])
        return [hosts, hosts, moved]

    def _config(self, name, hosts, workers):
        keys = {"provider": {"type": "pool", "hosts": hosts}, "min_workers": workers}
        if self.kind == "listed":
            provider = {"type": "local", "head_ip": hosts[0], "worker_ips": hosts[1:]}
            keys = {"provider": provider, "min_workers": 1, "initial_count": workers}
        limits = {"lock_timeout_s": 3, "drain_timeout_s": 5}
        keys |= {"cluster_name": name, "setup_commands": ["set up"], "update": limits}
        if self.supervise and name == CLUSTER:
            keys["supervise"] = self.supervise
        return _load(json.dumps(keys))


@functools.lru_cache(1000)
def _load(text):
    return ClusterConfig.from_dict(json.loads(text))
