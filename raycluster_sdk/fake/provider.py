"""A provider whose hosts are a model in memory, with faults on request."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.rules import MACHINE_PROVIDERS
from raycluster_sdk.fake.controls import FakeControls
from raycluster_sdk.fake.driver import FakeDriver
from raycluster_sdk.fake.machines import Request
from raycluster_sdk.fake.pool import FakePoolHost
from raycluster_sdk.fake.world import World
from raycluster_sdk.model.lease import Forecast
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node.driver import NodeDriver
from raycluster_sdk.node.machine import Machine
from raycluster_sdk.providers.pool.provider import Pool
from raycluster_sdk.providers.protocol import Provider


class FakeProvider(FakeControls, Provider):
    """A provider whose nodes are a model in memory, for testing programs that use this library.

    Several `Cluster` objects may share one instance, as clients share real hosts.

    Commands of the config succeed unless scripted; `run` and jobs must be scripted. Where a method
    takes `cluster`, it may be left out while only one cluster has a node of that name.

    Given a config whose type is `pool`, `slurm` or `custom`, its nodes acquire and release
    machines, which come at once unless `queue` says otherwise. Clusters share a pool's hosts, and
    a listed host's ports, by the same rules as real ones.

    Args:
        resources: What each node has unless its settings say otherwise; by default, 4 CPUs.

    Attributes:
        calls: Every call so far, as `(cluster, node, step)`.
    """

    def __init__(self, *, resources: Mapping[str, float] | None = None) -> None:
        super().__init__(World(resources))
        self._pool = self._new_pool()
        self._users = 0

    async def open(self) -> None:
        self._users += 1
        for node in self._world.nodes():
            for service in node.services.values():
                service.resume()

    async def close(self) -> None:
        """The hosts stay, as real ones do. What the caller remembers of a pool goes."""
        self._users = max(0, self._users - 1)
        if self._users == 0:
            self._pool = self._new_pool()

    def driver(self, node: Node) -> NodeDriver:
        if (lease := node.state.lease) and lease.runs_as not in ("", node.name):
            node = attrs.evolve(node, spec=attrs.evolve(node.spec, name=lease.runs_as))
        return FakeDriver(node, self._world, self._faults)

    async def machines(self, config: ClusterConfig) -> Mapping[str, Machine]:
        cluster, queue = config.cluster_name, self._world.queue
        if _uses_pool(config):
            return queue.with_fates(cluster, await self._pool.machines(config))
        if config.provider.type in MACHINE_PROVIDERS:
            made = queue.made_for(cluster, as_jobs=config.provider.type == "slurm")
            return queue.with_fates(cluster, made)
        if config.provider.head_ip is not None:
            return {}
        found = (each.name for each in self._world.nodes(cluster) if each.record or each.container)
        return dict.fromkeys((HEAD, *found), Machine(id="engine", is_engine=True))

    async def acquire(self, specs: Sequence[NodeSpec], *, force: bool) -> None:
        config, queue = specs[0].config, self._world.queue
        granted, failure = [], None
        for spec in specs:
            try:
                await self._faults.begin(spec, None, Step.ACQUIRE)
                granted.append(spec)
            except Exception as error:
                failure = error
        claimed: Mapping[str, Machine] = {}
        if granted and _uses_pool(config):
            await self._pool.acquire(granted, force=force)
            claimed = await self._pool.machines(config)
        for spec in granted:
            queue.count += 1
            host = claimed[spec.name].id if spec.name in claimed else f"machine-{queue.count}"
            queue.requests[spec.cluster, spec.name] = Request(host)
        if failure:
            raise failure

    async def release(self, spec: NodeSpec) -> None:
        await self._faults.begin(spec, None, Step.RELEASE)
        if _uses_pool(spec.config):
            await self._pool.release(spec)
        elif request := self._world.queue.requests.get((spec.cluster, spec.name)):
            for model in self._world.host(request.host).take(spec.cluster, spec.name):
                model.require(model.ray is None, "its machine was released while Ray ran")
        self._world.queue.requests.pop((spec.cluster, spec.name), None)

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        if _uses_pool(spec.config):
            await self._pool.hold(spec, holder, acquired)
        else:
            world = self._world
            host = world.host_at(spec.login) if spec.login else world.host("(the source)")
            await self._faults.hold(spec, host, holder, acquired)

    async def forecast(self, specs: Sequence[NodeSpec]) -> Forecast:
        return await self._pool.forecast(specs) if _uses_pool(specs[0].config) else Forecast()

    def _new_pool(self) -> Pool:
        return Pool(lambda login, _: FakePoolHost(self._world.host_at(login), login, self._faults))


def _uses_pool(config: ClusterConfig) -> bool:
    return config.provider.type == "pool"
