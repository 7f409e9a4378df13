"""The provider whose hosts come from a `HostSource`."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import attrs

from raycluster_sdk.concurrency import Latest, gather
from raycluster_sdk.config.hosts import Login, login_to
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import CommandError, ConfigError, NotRunningError, UnreachableError
from raycluster_sdk.model.ray_api import RayApi
from raycluster_sdk.model.record import Record, Versions
from raycluster_sdk.model.requests import Command, StepContext, VersionSource
from raycluster_sdk.model.spec import NodeSpec, Settings
from raycluster_sdk.model.state import Node, NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.model.tree import Tree
from raycluster_sdk.providers.local import LocalProvider
from raycluster_sdk.providers.real import RealProvider, node_key
from raycluster_sdk.providers.source import HostSource, Machine
from raycluster_sdk.runners.protocol import CommandRunner

T = TypeVar("T")
# How old a list of machines may be: for one that works, and for one that is awaited.
_SETTLED_S, _AWAITED_S = 30, 0.5
_NONE = Machine()
_FLAGS = {"CPU": "num-cpus", "GPU": "num-gpus", "memory": "memory"}
# Ray's own share of the memory for its object store, and the least and the most that it takes.
_STORE_SHARE, _SMALLEST_STORE, _LARGEST_STORE = 0.3, 75 * 2**20, 200 * 10**9


class ByCluster(Generic[T]):
    """The latest answer for each cluster, for as long as it is asked with the same config."""

    def __init__(self, ask: Callable[[ClusterConfig], Awaitable[T]]) -> None:
        self._ask = ask
        self._known: dict[str, tuple[ClusterConfig, Latest[T]]] = {}

    def of(self, config: ClusterConfig) -> Latest[T]:
        known = self._known.get(config.cluster_name)
        if known is None or (known[0] is not config and known[0] != config):
            known = config, Latest(lambda: self._ask(config))
        self._known[config.cluster_name] = config, known[1]
        return known[1]


class SourceProvider(LocalProvider):
    """Runs counted nodes on the machines that a `HostSource` obtains.

    On a machine, all works as on a listed host. Give it to `Cluster` with a config whose
    `provider.type` is `custom`, or return it from an entry point.

    Args:
        source: What obtains the machines.

    Raises:
        ConfigError: The source lacks a method of `HostSource`.
    """

    def __init__(self, source: HostSource) -> None:
        methods = ("machines", "acquire", "release", "hold", "forecast")
        if lacking := [name for name in methods if not callable(getattr(source, name, None))]:
            raise ConfigError(
                f"{type(source).__name__} is no HostSource, as it lacks {', '.join(lacking)}; only"
                " a subclass of HostSource may leave out forecast"
            )
        self._source = source
        super().__init__()

    def _reset(self) -> None:
        super()._reset()
        self._listing = ByCluster(self._source.machines).of
        # By node: the runner that `Machine.connect` made, and the id of that machine.
        self._links: dict[Hashable, tuple[str, CommandRunner]] = {}
        # By cluster and node: when a request for it last failed, and why.
        self._refusals: dict[tuple[str, str], tuple[float, Exception]] = {}
        self._resources.push_async_callback(_close_all, self._links)

    async def discover(self, config: ClusterConfig) -> Sequence[str]:
        # The look at the head that follows gets the same error, and reports it as the head's.
        with contextlib.suppress(UnreachableError):
            return sorted(await self._listing(config).get())
        return ()

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        await self._source.hold(spec, holder, acquired)

    async def observe(self, spec: NodeSpec, *, thorough: bool) -> NodeState:
        if spec.acquiring:
            return NodeState(forecast=await self._source.forecast(spec.acquiring))
        machine = await self._machine(spec)
        if not machine.usable:
            return NodeState(lease=machine)
        try:
            state = await super().observe(await self._place(spec, machine), thorough=thorough)
        except (UnreachableError, CommandError) as error:
            now = (await self._listing(spec.config).get()).get(spec.name, _NONE)
            if not now.usable:
                return NodeState(lease=now)
            if now.id != machine.id:
                return await self.observe(spec, thorough=thorough)
            if spec.leaving and now.disposable:
                return NodeState(lease=attrs.evolve(now, lost=str(error)))
            raise
        # The source may well put several nodes on one machine.
        return attrs.evolve(state, lease=machine, identity="")

    async def versions(self, node: Node, source: VersionSource) -> Versions | None:
        if node.state.lacks_machine:
            return None
        return await super().versions(await self._placed(node), source)

    async def save(self, node: Node, record: Record) -> None:
        # Without a machine it waits, as each write is of the whole.
        if not node.state.lacks_machine:
            await super().save(await self._placed(node), record)

    async def perform(self, node: Node, step: Step, context: StepContext) -> None:
        spec = node.spec
        if step is Step.ACQUIRE:
            await self._acquire(spec, context)
        elif step is Step.RELEASE:
            await self._release(spec)
        elif step is Step.RESOLVE:
            await super().perform(node, step, context)
        elif not (node.state.lacks_machine and step in (Step.STOP, Step.REMOVE)):
            node = await self._placed(node)
            if context.head is not None:
                context = attrs.evolve(context, head=await self._placed(context.head))
            if step is Step.START and (measure := (await self._machine(spec)).measure):
                settings = _within(spec.settings, await measure(self._runner(node.spec)))
                node = attrs.evolve(node, spec=attrs.evolve(node.spec, settings=settings))
            await super().perform(node, step, context)

    async def run(self, node: Node, command: Command) -> int:
        return await super().run(await self._placed(node), command)

    async def upload(self, node: Node, tree: Tree, target: str) -> None:
        await super().upload(await self._placed(node), tree, target)

    async def download(self, node: Node, source: str, target: Path, *, into: bool) -> None:
        await super().download(await self._placed(node), source, target, into=into)

    async def forward(self, node: Node, address: tuple[str, int], port: int) -> tuple[str, int]:
        return await super().forward(await self._placed(node), address, port)

    async def ray_api(self, head: Node) -> RayApi:
        return await super().ray_api(await self._placed(head))

    async def _acquire(self, spec: NodeSpec, context: StepContext) -> None:
        """The first of the nodes that ask together asks for all, and the rest share the outcome."""
        listing, arrived = self._listing(spec.config), time.monotonic()
        async with self._turns[spec.cluster, Step.ACQUIRE]:
            held = await listing.get(_AWAITED_S)
            if spec.name in held:
                return
            refusal = self._refusals.pop((spec.cluster, spec.name), None)
            if refusal and refusal[0] > arrived - _AWAITED_S:
                raise refusal[1]
            asking = [each for each in context.together or (spec,) if each.name not in held]
            try:
                try:
                    await self._source.acquire(asking, force=context.force)
                finally:
                    listing.expire()
            except Exception as error:
                held = await listing.get()
                for each in asking:
                    if each.name not in held and each.name != spec.name:
                        self._refusals[spec.cluster, each.name] = time.monotonic(), error
                if spec.name not in held:
                    raise

    async def _release(self, spec: NodeSpec) -> None:
        machine = await self._machine(spec)
        if machine.host is not None:
            key = node_key(_on(spec, machine))
            for forward in self._forwards.pop(key, {}).values():
                await forward.tunnel.close()
            if key in self._links:
                await self._links.pop(key)[1].close()
        try:
            await self._source.release(spec)
        finally:
            self._listing(spec.config).expire()

    async def _machine(self, spec: NodeSpec) -> Machine:
        listing = self._listing(spec.config)
        machine = (await listing.get(_SETTLED_S)).get(spec.name, _NONE)
        return machine if machine.usable else (await listing.get(_AWAITED_S)).get(spec.name, _NONE)

    async def _placed(self, node: Node) -> Node:
        """The node as the driver takes it. The list is only renewed if it is not the one seen."""
        lease = node.state.lease
        machine = (await self._listing(node.spec.config).get(math.inf)).get(node.name, _NONE)
        if not (machine.usable and lease and lease.id == machine.id):
            machine = await self._machine(node.spec)
        if machine.pending:
            raise NotRunningError(f"{node.name} is still pending ({machine.pending})")
        if not machine.usable:
            cause = f": {machine.lost}" if machine.lost else ""
            raise NotRunningError(f"{node.name} has no machine{cause}; call up()")
        return attrs.evolve(node, spec=await self._place(node.spec, machine))

    async def _place(self, spec: NodeSpec, machine: Machine) -> NodeSpec:
        spec = _on(spec, machine)
        key = node_key(spec)
        old = self._links.get(key)
        if machine.connect and (old is None or old[0] != machine.id):
            self._links[key] = machine.id, (runner := machine.connect())
            for forward in self._forwards.get(key, {}).values():
                forward.tunnel.runner = runner
            if old is not None:
                await old[1].close()
        return spec

    def _another(self, spec: NodeSpec) -> RealProvider | None:
        # A runner from `Machine.connect` is the source's code, and the only way to that machine.
        return None if node_key(spec) in self._links else super()._another(spec)

    def _runner(self, spec: NodeSpec) -> CommandRunner:
        link = self._links.get(node_key(spec))
        return link[1] if link else super()._runner(spec)


def _on(spec: NodeSpec, machine: Machine) -> NodeSpec:
    host = machine.host
    if host is None:
        raise ConfigError(f"the source lists {machine.id} for {spec.name}, but gives no host")
    login = host if isinstance(host, Login) else login_to(spec.config, host)
    direct = login.direct and machine.connect is None
    return attrs.evolve(spec, login=attrs.evolve(login, name=spec.name, direct=direct))


def _within(settings: Settings, share: Mapping[str, float]) -> Settings:
    """Settings that give Ray this share of the machine, as far as they do not say otherwise."""
    amounts = {name: int(share[name]) for name in _FLAGS if name in share}
    params = {}
    if "memory" in amounts:
        most = min(_LARGEST_STORE, share.get("object_store_memory", _LARGEST_STORE))
        store = int(max(_SMALLEST_STORE, min(amounts["memory"] * _STORE_SHARE, most)))
        with contextlib.suppress(KeyError, ValueError):
            store = int(float(str(settings.start_params["object-store-memory"])))
        params["object-store-memory"] = store
        amounts["memory"] = max(amounts["memory"] - store, 1)
    params |= {_FLAGS[name]: amount for name, amount in amounts.items()}
    # Flags do not reach a user's own start command, whereas `resources` do.
    forced = {name: float(n) for name, n in amounts.items()} if settings.start_commands else {}
    return attrs.evolve(
        settings,
        start_params={**params, **settings.start_params},
        resources={**forced, **settings.resources},
    )


async def _close_all(links: Mapping[Hashable, tuple[str, CommandRunner]]) -> None:
    await gather(*(runner.close() for _, runner in links.values()))
