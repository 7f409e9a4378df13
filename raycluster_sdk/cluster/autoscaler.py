"""Reading Ray's reports, asking the policy, and acting on its answer."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence

from raycluster_sdk.autoscale.inventory import WorkerInventory, groups_of, take_inventory
from raycluster_sdk.autoscale.moves import Move, Mover, check_decision
from raycluster_sdk.autoscale.packing import Shape, shape_of
from raycluster_sdk.autoscale.policy import default_policy
from raycluster_sdk.autoscale.sizes import Sizes
from raycluster_sdk.autoscale.view import Decision, GroupView, NodeView, Policy, View
from raycluster_sdk.cluster.access import Access
from raycluster_sdk.cluster.polling import Poller, check_interval, describe
from raycluster_sdk.concurrency import compute
from raycluster_sdk.errors import (
    ApplyError,
    ClusterBusyError,
    ConfigError,
    QueuedError,
    RayClusterError,
)
from raycluster_sdk.events import Scaled, UnmetDemand
from raycluster_sdk.model.ray_api import Load, RayApi, Resources
from raycluster_sdk.updater.decide.intent import Intent
from raycluster_sdk.updater.observe.ray import with_nodes

_log = logging.getLogger("raycluster_sdk")
_FIRST_PAUSE_POLLS = 5
# Ray reports every 5 s.
_SILENCE_S = 30


@contextlib.asynccontextmanager
async def autoscaling(
    access: Access, policy: Policy | None, interval: float
) -> AsyncIterator[None]:
    check_interval(interval)
    if policy is not None and not callable(policy):
        raise ConfigError(f"policy must be a function from a View to a Decision, not {policy!r}")
    layout = await access.session.layout(access.config, Intent())
    groups_of(layout)
    await access.head_with_dashboard()
    async with Autoscaler(access, policy or default_policy, interval, layout.head).running():
        yield


class Autoscaler(Poller):
    activity = "autoscaling"

    def __init__(self, access: Access, policy: Policy, interval: float, head: str) -> None:
        super().__init__(access, interval, head)
        self._policy = policy
        self._cluster = access.config.cluster_name
        self._mover = Mover(_FIRST_PAUSE_POLLS * interval)
        self._sizes = Sizes()
        self._inventory: WorkerInventory | None = None
        self._outdated = True
        self._cordoned: tuple[str, ...] = ()
        # The latest report's time by the head's clock, and when we first saw it by ours.
        self._report: float | None = None
        self._heard = time.monotonic()
        self._idle_since: dict[str, float] = {}
        self._unmet: set[Shape] = set()

    def forget(self) -> None:
        # Nobody saw what the workers did meanwhile.
        self._idle_since.clear()

    async def poll(self) -> None:
        if self.access.is_changing:
            self._outdated = True
            return
        api, inventory = await self.access.api(), self._inventory
        # A node may have mended during its pause.
        self._outdated |= bool(self._mover.nodes.just_ended())
        # Another client may have cordoned a node, or let it back.
        record = (await self.access.running_head()).state.record
        cordoned = record.roster.cordoned if record else ()
        self._outdated |= cordoned != self._cordoned
        self._cordoned = cordoned
        if inventory is None or self._outdated or inventory.config is not self.access.config:
            await self._recount(api)
        elif load := await self._next_report(api):
            if {node.node_id for node in await api.nodes()} != inventory.alive.keys():
                await self._recount(api)
            else:
                await self._act(inventory, await self._view(api, inventory, load))

    async def _recount(self, api: RayApi) -> None:
        self._outdated = True
        snapshot = await self.access.snapshot()
        if snapshot.layout.head in snapshot.unreachable:
            raise snapshot.unreachable[snapshot.layout.head]
        snapshot = await with_nodes(self.access.provider, snapshot)
        inventory = await compute(len(snapshot.specs), take_inventory, snapshot, self._inventory)
        if self.access.is_changing:
            return
        self._inventory = inventory
        for name in inventory.died:
            self._mover.nodes.add(name)
            self.notice(f"Ray has lost the worker {name}", name)
        for group in inventory.groups.values():
            self._sizes.learn(group.settings, (node.resources for node in group.running.values()))
        # The head's clock is not ours. Only the report after this one is sure to be newer.
        await self._next_report(api)
        self._outdated = False

    async def _next_report(self, api: RayApi) -> Load | None:
        load, now = await api.load(), time.monotonic()
        if load is not None and load.time != self._report:
            self._report, self._heard = load.time, now
            return load
        if now - self._heard > _SILENCE_S:
            self._idle_since.clear()
            self.notice(
                "autoscaling waits for Ray to report its demand. The head must run Ray's monitor:"
                " no --no-monitor, and no RAY_enable_autoscaler_v2"
            )
        return None

    async def _view(self, api: RayApi, inventory: WorkerInventory, load: Load) -> View:
        groups, now = inventory.groups.values(), time.monotonic()
        group_of = {node.node_id: group for group in groups for node in group.running.values()}
        used = {each: load.used[each].keys() for each in group_of if each in load.used}
        quiet = {each for each in used if used[each] <= {"object_store_memory"}}
        idle = {each for each in quiet if not used[each]}
        # An actor may hold no resources, and objects may be Ray's own. Listing work is slow, so
        # only ask where it matters.
        if any(len(group_of[each].running) > group_of[each].least for each in quiet):
            listed = await api.work()
            idle |= quiet & {work.node for work in listed if work.kind == "objects"}
            idle -= {work.node for work in listed if not work.internal}
        self._idle_since = {each: self._idle_since.get(each, now) for each in idle}
        in_demand = {name for shape in _shapes(load) for name in shape}
        return View(
            nodes=tuple(
                NodeView(
                    name=inventory.names.get(node_id, node_id),
                    group=group_of[node_id].name if node_id in group_of else None,
                    resources=dict(node.resources),
                    used=load.used.get(node_id, {}),
                    idle_s=now - self._idle_since[node_id] if node_id in idle else None,
                )
                for node_id, node in inventory.alive.items()
            ),
            groups={
                group.name: GroupView(
                    running=len(group.running),
                    max_workers=(ceiling := self._mover.ceiling(group)),
                    min_workers=min(group.least, ceiling),
                    resources=self._sizes.of(group.settings, in_demand),
                )
                for group in groups
            },
            pending=load.pending,
            placement_groups=load.placement_groups,
            requested=load.requested,
            idle_timeout_s=inventory.config.idle_timeout_minutes * 60,
            upscaling_speed=inventory.config.upscaling_speed,
        )

    async def _act(self, inventory: WorkerInventory, view: View) -> None:
        size = len(view.nodes) + sum(1 for _ in _shapes(view))
        try:
            answer: Decision = await compute(size, self._policy, view)
            decision = check_decision(answer, inventory.config.worker_groups.keys() | view.groups)
            self._report_unmet(view, decision.unmet)
            move = self._mover.next_move(inventory, view, decision)
        except Exception as error:
            _log.debug("the autoscaling policy failed", exc_info=True)
            self.notice(f"the autoscaling policy failed: {describe(error)}")
            return
        async with self.changing:
            if move and inventory.config is self.access.config and not self.access.is_changing:
                await self._make(move)

    async def _make(self, move: Move) -> None:
        group, before = move.group.name, len(move.group.running)
        after = before
        # After a wait for someone else's change, the decision would be about another cluster.
        count = move.count + move.group.cordoned
        intent = Intent(group=group, count=count, release=move.release, patient=False)
        try:
            async with self.access.changing() as operation:
                await operation.change(intent, "scale")
            after = move.count
        except ClusterBusyError as error:
            self.notice(f"autoscaling waits: {error}")
        except RayClusterError as error:
            # Giving up on a queued worker would cost it its place.
            failures = error.failed.values() if isinstance(error, ApplyError) else [error]
            if not all(isinstance(each, QueuedError) for each in failures):
                self._mover.blame(move, error)
            self.notice(f"autoscaling could not bring {group} to {move.count}: {error}")
            if isinstance(error, ApplyError):
                after = move.running_after(error.succeeded)
        finally:
            self._outdated = True
        if after != before:
            self.access.session.hub.emit(Scaled(self._cluster, self.head, group, before, after))

    def _report_unmet(self, view: View, unmet: Sequence[Resources]) -> None:
        """A shape is reported once for as long as Ray goes on asking for it."""
        shapes = dict.fromkeys(map(shape_of, unmet))
        if self._unmet:
            self._unmet &= {*shapes, *map(shape_of, _shapes(view))}
        if shapes.keys() - self._unmet:
            self._unmet.update(shapes)
            event = UnmetDemand(self._cluster, self.head, tuple(map(dict, shapes)))
            self.access.session.hub.emit(event)


def _shapes(demand: Load | View) -> Iterator[Resources]:
    yield from demand.pending
    yield from demand.requested
    for _, bundles in demand.placement_groups:
        yield from bundles
